"""What `rank` must know to score as sentence-transformers' CrossEncoder does, and how it is verified."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from opcarve.errors import InputError, cause_of
from opcarve.runtime.tasks.batches import Text
from opcarve.runtime.tasks.classify import Classifier
from opcarve.runtime.tasks.pair_template import render_pair
from opcarve.tasks.classify.text_references import CrossEncoderReference
from opcarve.tasks.recipe import Comparison
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.measures import label_agreement
from opcarve.tasks.shared.text_encoder import compare_tokens, compare_values
from opcarve.tasks.shared.texts import QUESTION, SENTENCE

Pair = tuple[str, str]

_FILLERS = ("0", "1 2 3 4")
"""sentence-transformers finds a template's ending as the last tokens that these two contents have in common."""


class TemplateError(InputError):
    """A chat template through which a CrossEncoder cannot score a pair."""


def _ending(template: Mapping[str, Any], tokenizer: Any) -> list[int]:
    texts = [render_pair(template, (filler, filler)) for filler in _FILLERS]
    first, second = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    from_the_end = zip(reversed(first), reversed(second), strict=False)
    count = len(list(takewhile(lambda tokens: tokens[0] == tokens[1], from_the_end)))
    return list(first[-count:]) if 0 < count < min(len(first), len(second)) else []


def template_settings(checkpoint: Checkpoint, reference: CrossEncoderReference) -> dict[str, Any]:
    """Return what `TemplateBatcher` adds to a batcher's settings, which is nothing if the reference has no template."""
    if not reference.applies_template:
        return {}
    tokenizer = checkpoint.tokenizer
    try:
        template = {
            "source": tokenizer.get_chat_template(),
            "special_tokens": {
                name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)
            },
            "has_parts": reference.gives_parts,
        }
        # Our sandbox goes first, because it ends a template that runs away and transformers' does not.
        ending = _ending(template, tokenizer)
        reference.model_inputs((QUESTION, SENTENCE))
    except (InputError, ValueError) as error:
        cause = cause_of(error.__cause__ or error).partition(". ")[0]
        raise TemplateError(f"a chat template that takes no query and document ({cause})") from error
    return {"template": template | {"ending": ending}}


def as_pairs(texts: Mapping[str, Text], reference: CrossEncoderReference, max_length: int) -> dict[str, Pair]:
    """Return the pairs, and each single text as a question's document, without any that the build is too short for."""
    pairs = {label: (QUESTION, text) if isinstance(text, str) else text for label, text in texts.items()}
    if reference.limit <= max_length:
        return pairs
    return {
        label: pair for label, pair in pairs.items() if len(reference.model_inputs(pair)["input_ids"][0]) <= max_length
    }


def compare_ranking(
    network: Classifier, reference: CrossEncoderReference, pairs: Mapping[str, Pair], is_measured: bool
) -> Iterator[Comparison]:
    """Compare `rank` with the reference. If `is_measured`, its scores count towards a quantised build's bound."""
    pairs = {f"ranking {label}": pair for label, pair in pairs.items()}
    yield from compare_tokens(network.rank_batcher, pairs, reference.model_inputs)
    labels_by_query = defaultdict(list)
    for label, (query, _) in pairs.items():
        labels_by_query[query].append(label)
    for query, labels in labels_by_query.items():
        for result in network.rank(query, [pairs[label][1] for label in labels]):
            label = labels[result["index"]]
            actual, expected = np.array([result["score"]]), np.array([reference.answer(pairs[label])[0]["score"]])
            comparison = compare_values(label, actual, expected, label_agreement(actual, expected))
            yield comparison if is_measured else replace(comparison, figure=None)
