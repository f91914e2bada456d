"""A finished build that generates, held against transformers' `generate`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.generate import Generator
from opcarve.tasks.generate.chat import Conversation
from opcarve.tasks.generate.context_length import switches_of
from opcarve.tasks.generate.reference import NEW_TOKENS, Reference, Reply
from opcarve.tasks.recipe import Comparison
from opcarve.tasks.shared.measures import kl_divergence
from opcarve.tasks.shared.texts import TEXTS

log = logging.getLogger(__name__)

_UNFILTERED = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_OPTIONS: dict[str, Mapping[str, Any]] = {
    "a temperature and top_k": _UNFILTERED | {"temperature": 1.5, "top_k": 5},
    "top_p": _UNFILTERED | {"temperature": 2.0, "top_p": 0.6},
    "min_p": _UNFILTERED | {"temperature": 2.0, "min_p": 0.2},
    "repetition_penalty": {"repetition_penalty": 1.3, "no_repeat_ngram_size": 0},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
}
"""Each filter that a caller can ask for, at a setting where it has something to do."""
_FILTERED_TOKENS = 3
_FORBIDDEN = -1e30
"""With `remove_invalid_values`, transformers gives a forbidden token the lowest float and not -inf."""
_FAR_FOR_A_STATE = 512
"""A model that keeps only a recurrent state has no positions, so its context has no far end of its own."""


def compare_text(network: Generator, tokenizer: Any, prompts: Mapping[str, str | Conversation]) -> Iterator[Comparison]:
    for label, prompt in prompts.items():
        if isinstance(prompt, str):
            actual, expected = network.tokenize(prompt), tokenizer(prompt, verbose=False)["input_ids"]
        else:
            actual, expected = network.tokenize(prompt.messages, prompt.variables), prompt.reference_tokens(tokenizer)
        is_equal = expected is None or actual == expected  # transformers fails on some that we take.
        yield Comparison(label=label, difference=None if is_equal else "the tokens differ", exact=True)
    seeded = np.random.default_rng(0).integers(len(tokenizer), size=200).tolist()
    tokens = [*seeded, *tokenizer("Well , is n't it ? It 's so .")["input_ids"]]
    is_equal = network.detokenize(tokens) == tokenizer.decode(tokens, skip_special_tokens=True)
    yield Comparison(label="seeded tokens", difference=None if is_equal else "their text differs", exact=True)


def _filters_agree(actual: Array, expected: Array) -> bool:
    """Up to a shift of all scores, and to tokens so near a filter's threshold that rounding decides on them."""
    ours, theirs = actual > _FORBIDDEN, expected > _FORBIDDEN
    if not (both := ours & theirs).any():
        return bool((ours == theirs).all())
    actual = actual - actual[both].max()
    expected = expected - expected[both].max()
    disputed = np.concatenate([actual[ours & ~theirs], expected[theirs & ~ours]])
    is_at_threshold = np.abs(disputed - expected[both].min()) <= 1e-3
    return bool(is_at_threshold.all() and np.allclose(actual[both], expected[both], rtol=1e-4, atol=1e-3))


def _compare_filters(network: Generator, label: str, reply: Reply) -> Comparison:
    """Both sides filter the reference's own logits, so this is exact at every precision."""
    for place, (logits, scores) in enumerate(zip(reply.logits.numpy(), reply.scores.numpy(), strict=True)):
        actual = network.filtered_logits(logits, reply.prompt, reply.tokens[:place], **reply.options)
        if not _filters_agree(actual, scores):
            return Comparison(label=label, difference=f"the filtered logits of token {place + 1} differ", exact=True)
    return Comparison(label=label, difference=None, exact=True)


def compare_options(network: Generator, reference: Reference, prompt: Sequence[int]) -> Iterator[Comparison]:
    own = reference.model.generation_config
    defaults = {"the model's own sampling": {"do_sample": True}} if own.temperature != 0 else {}
    for label, options in {**defaults, **_OPTIONS}.items():
        yield _compare_filters(network, label, reference.reply(prompt, count=_FILTERED_TOKENS, **options))


def _compare_logits(network: Generator, label: str, reply: Reply, difference: str | None = None) -> Comparison:
    """The build is fed the reference's reply, so one token that differs does not spoil the comparison of the rest."""
    places = range(len(reply.tokens))
    actual = np.stack([network.next_logits(reply.prompt, [*reply.said, *reply.tokens[:place]]) for place in places])
    return Comparison(
        label=label,
        difference=difference or next(filter(None, map(reply.logit_difference, places, actual)), None),
        figure=kl_divergence(actual, reply.logits.numpy()),
        weight=len(places),
    )


def _token_difference(network: Generator, reply: Reply) -> str | None:
    """Tokens may differ only from where rounding decides between two."""
    actual = list(network.generate_tokens(reply.prompt, **reply.options))
    for place, (token, expected) in enumerate(zip(actual, reply.tokens, strict=False)):
        if token != expected:
            gap = float(reply.scores[place, expected] - reply.scores[place, token])
            if gap <= reply.allowed_error(place) / 20:
                return None
            return f"the reply is {network.detokenize(actual)!r}, not {network.detokenize(reply.tokens)!r}"
    return None if actual == reply.tokens else "the reply ends elsewhere"


def _compare_reply(network: Generator, label: str, reply: Reply) -> Iterator[Comparison]:
    yield _compare_filters(network, label, reply)
    yield _compare_logits(network, label, reply, _token_difference(network, reply))


def compare_replies(network: Generator, reference: Reference, prompts: Mapping[str, list[int]]) -> Iterator[Comparison]:
    """Greedy replies, and after the last one a second turn, which starts from what the KV cache holds."""
    for label, prompt in prompts.items():
        reply = reference.reply(prompt)
        yield from _compare_reply(network, label, reply)
    following = reference.tokenizer(TEXTS[5], add_special_tokens=False)["input_ids"]
    second_turn = reference.fitted([*reply.prompt, *reply.tokens, *following])
    yield from _compare_reply(network, "a second turn", reference.reply(second_turn))


def compare_far(network: Generator, reference: Reference, has_positions: bool) -> Iterator[Comparison]:
    """Replies that cross each switch, and one that ends at the last position.

    Each prompt continues the one before, so the build computes every position only once.
    """
    context = reference.context if has_positions else min(reference.context, _FAR_FOR_A_STATE)
    chunk = network.settings["decoder"]["chunk"]
    switches = switches_of(reference.model.config) | ({chunk + 40} if chunk > 1 else set())
    last = max(context - NEW_TOKENS, context // 2)
    lengths = {f"a reply past {switch:,} tokens": max(switch - NEW_TOKENS // 2, 1) for switch in sorted(switches)}
    lengths = {label: length for label, length in lengths.items() if length < last} | {"the context's far end": last}
    text = reference.long_text(context)
    for label, length in lengths.items():
        log.info("comparing %s", label)
        if reference.model.config.is_encoder_decoder:
            source = text if length == last else text[:length]
            reply = reference.reply(source, said=text[: length - 1], min_new_tokens=NEW_TOKENS)
        else:
            reply = reference.reply(text[:length], min_new_tokens=NEW_TOKENS)
        yield _compare_logits(network, label, reply)
