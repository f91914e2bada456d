"""Comparing a finished build with transformers' `generate`: its tokenizer, its filters, and its replies."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.generate import Generator
from opcarve.tasks.generate.chat import Conversation
from opcarve.tasks.generate.context_length import boundaries_of
from opcarve.tasks.generate.reference import NEW_TOKENS, Reference, Reply, allowed_error, logits_difference
from opcarve.tasks.recipe import Comparison, exact_comparison
from opcarve.tasks.shared.engine.eager import Row
from opcarve.tasks.shared.engine.entries import DecoderEntries
from opcarve.tasks.shared.measures import kl_divergence
from opcarve.tasks.shared.texts import QUESTION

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
_TOKENS_PER_OPTION = 3
_FORBIDDEN = -1e30
"""With `remove_invalid_values`, transformers gives a forbidden token the lowest float and not -inf."""
_TIE_SHARE = 1 / 20
"""Two logits are tied if they are nearer than this share of a logit's allowed error."""
_TOKENS_PAST_CHUNK = 40
_BEAM_PROMPTS = 2
_SCORE_TOLERANCE = 1e-3
_DEFAULT_COMPARED_LENGTH = 2048
"""A default context window is compared with transformers up to here, and past each boundary."""
_MAX_RECURRENT_PROMPT = 512
"""A model that keeps only a recurrent state has no positions, so nothing new happens at the end of its window."""


def compare_text(network: Generator, tokenizer: Any, prompts: Mapping[str, str | Conversation]) -> Iterator[Comparison]:
    """Compare the tokens of texts and conversations, and the text of seeded tokens."""
    for label, prompt in prompts.items():
        if isinstance(prompt, str):
            actual = network.tokenize(prompt)
            expected = tokenizer(prompt, verbose=False)["input_ids"]
        else:
            actual = network.tokenize(prompt.messages, prompt.variables)
            expected = prompt.reference_tokens(tokenizer)
        is_equal = expected is None or actual == expected  # transformers fails on some that we take.
        yield exact_comparison(label, is_equal, "the tokens differ")
    seeded = np.random.default_rng(0).integers(len(tokenizer), size=200).tolist()
    tokens = [*seeded, *tokenizer("Well , is n't it ? It 's so .")["input_ids"]]
    is_equal = network.detokenize(tokens) == tokenizer.decode(tokens, skip_special_tokens=True)
    yield exact_comparison("seeded tokens", is_equal, "their text differs")


def _filters_agree(actual: Array, expected: Array) -> bool:
    """Return whether two rows of filtered logits agree.

    They may differ by a shift of all logits, and in tokens so near a filter's threshold that rounding decides.
    """
    actual_kept, expected_kept = actual > _FORBIDDEN, expected > _FORBIDDEN
    both_kept = actual_kept & expected_kept
    if not both_kept.any():
        return bool((actual_kept == expected_kept).all())
    actual = actual - actual[both_kept].max()
    expected = expected - expected[both_kept].max()
    disputed = np.concatenate([actual[actual_kept & ~expected_kept], expected[expected_kept & ~actual_kept]])
    is_at_threshold = np.abs(disputed - expected[both_kept].min()) <= 1e-3
    return bool(is_at_threshold.all() and np.allclose(actual[both_kept], expected[both_kept], rtol=1e-4, atol=1e-3))


def _compare_filters(network: Generator, label: str, reply: Reply) -> Comparison:
    """Filter the reference's own logits with the build's C, so that this is exact at every precision."""
    for step, (logits, expected) in enumerate(zip(reply.logits.numpy(), reply.filtered_logits.numpy(), strict=True)):
        actual = network.filtered_logits(logits, reply.prompt, reply.tokens[:step], **reply.options)
        if not _filters_agree(actual, expected):
            return Comparison(label=label, difference=f"the filtered logits of token {step + 1} differ", exact=True)
    return Comparison(label=label, difference=None, exact=True)


def compare_options(network: Generator, reference: Reference, prompt: Sequence[int]) -> Iterator[Comparison]:
    """Compare the filtered logits under the model's own sampling settings, and under each option of a caller's."""
    cases = dict(_OPTIONS)
    if reference.model.generation_config.temperature != 0:
        cases = {"the model's own sampling": {"do_sample": True}, **cases}
    replies = reference.replies(
        [{"prompt": prompt, "count": _TOKENS_PER_OPTION, **options} for options in cases.values()]
    )
    for label, reply in zip(cases, replies, strict=True):
        yield _compare_filters(network, label, reply)


def _compare_logits(network: Generator, label: str, reply: Reply, token_difference: str | None = None) -> Comparison:
    """Compare the logits under teacher forcing, so that one token that differs does not spoil the rest."""
    steps = range(len(reply.tokens))
    prefixes = [[*reply.decoder_prefix, *reply.tokens[:step]] for step in steps]
    actual = np.stack([network.next_logits(reply.prompt, prefix) for prefix in prefixes])
    return Comparison(
        label=label,
        difference=token_difference or logits_difference(actual, reply.logits),
        figure=kl_divergence(actual, reply.logits.numpy()),
        weight=len(steps),
    )


def _token_difference(network: Generator, reply: Reply) -> str | None:
    """Describe how the build's own reply differs, or return None. It may go its own way after a tie."""
    actual = list(network.generate_tokens(reply.prompt, **reply.options))
    for step, (token, expected) in enumerate(zip(actual, reply.tokens, strict=False)):
        if token != expected:
            gap = float(reply.filtered_logits[step, expected] - reply.filtered_logits[step, token])
            if gap <= _TIE_SHARE * allowed_error(reply.logits[step]):
                return None
            return f"the reply is {network.detokenize(actual)!r}, not {network.detokenize(reply.tokens)!r}"
    return None if actual == reply.tokens else "the reply ends elsewhere"


def _compare_reply(network: Generator, label: str, reply: Reply) -> Iterator[Comparison]:
    yield _compare_filters(network, label, reply)
    yield _compare_logits(network, label, reply, _token_difference(network, reply))


def compare_replies(network: Generator, reference: Reference, prompts: Mapping[str, list[int]]) -> Iterator[Comparison]:
    """Compare greedy replies, and after the last one a second turn, which starts from what the KV cache holds."""
    # The reference goes first throughout, since a large model and its build may not fit in memory together.
    replies = dict(zip(prompts, reference.replies([{"prompt": prompt} for prompt in prompts.values()]), strict=True))
    *_, last = replies.values()
    question = reference.tokenizer(QUESTION, add_special_tokens=False)["input_ids"]
    replies["a second turn"] = reference.reply(reference.leave_room_for_reply([*last.prompt, *last.tokens, *question]))
    for label, reply in replies.items():
        yield from _compare_reply(network, label, reply)


def compare_beams(network: Generator, reference: Reference, prompts: Mapping[str, list[int]]) -> Iterator[Comparison]:
    """If the model ships with beams, compare its best one. Rounding may put another of the same score first."""
    if network.settings["defaults"]["num_beams"] == 1:
        return
    for label, prompt in islice(prompts.items(), _BEAM_PROMPTS):
        tokens, score, options = reference.best_beam(prompt)
        actual = network.reply(prompt, **options)
        difference = None
        if not math.isclose(actual.score, score, rel_tol=_SCORE_TOLERANCE, abs_tol=_SCORE_TOLERANCE):
            difference = f"the best beam is {network.detokenize(actual.tokens)!r}, not {network.detokenize(tokens)!r}"
        yield Comparison(label=f"{label}, with beams", difference=difference)


def compare_batch(network: Generator, prompts: Mapping[str, list[int]]) -> Iterator[Comparison]:
    """Compare replies that are computed together with each alone from an empty cache. They must have the same bits."""
    options = {"max_new_tokens": 2, "num_beams": 1, "num_return_sequences": 1, "do_sample": False, "logprobs": 1}
    together = network.replies(list(prompts.values()), **options)
    for (label, prompt), reply in zip(prompts.items(), together, strict=True):
        network.reset()
        yield exact_comparison(label, network.reply(prompt, **options) == reply, "the reply changes in a batch")


def _compare_last_position(network: Generator, decoder: DecoderEntries) -> Comparison:
    """Compare a step at the last position with that of the entry in eager PyTorch, over a cache of seeded numbers."""
    row = Row(sequence=0, position=decoder.context_length - 1, token=decoder.vocabulary_size // 2)
    inputs = decoder.seeded_sequences([decoder.context_length]).decode_inputs([row], [0])
    actual = network.entries["decode"].run({name: value.clone() for name, value in inputs.items()})["logits"]
    return Comparison(
        label="the last position", difference=logits_difference(actual, decoder.decode(**inputs)["logits"])
    )


def compare_long_prompts(
    network: Generator, reference: Reference, decoder: DecoderEntries, *, to_the_end: bool
) -> Iterator[Comparison]:
    """Compare replies that cross each boundary, such as a sliding window's, and a long one.

    With `to_the_end` that ends at the last position. Each prompt continues the one before, so that little is computed
    twice.
    """
    boundaries = boundaries_of(decoder)
    if decoder.max_chunk > 1:  # A prefill of this length takes two steps.
        boundaries.add(decoder.max_chunk + _TOKENS_PAST_CHUNK)
    context_length = reference.context_length
    if not decoder.decode.layout.page_elements:
        context_length = min(context_length, _MAX_RECURRENT_PROMPT)
    elif not to_the_end and not decoder.source:
        crossed = [boundary + 2 * NEW_TOKENS for boundary in boundaries if boundary < context_length]
        context_length = min(context_length, max([_DEFAULT_COMPARED_LENGTH, *crossed]))
        if context_length < reference.context_length:
            yield _compare_last_position(network, decoder)
    longest = max(context_length - NEW_TOKENS, context_length // 2)
    lengths = {}
    for boundary in sorted(boundaries):
        length = max(boundary - NEW_TOKENS // 2, 1)
        if length < longest:
            lengths[f"a reply past {boundary:,} tokens"] = length
    is_whole = context_length == reference.context_length
    lengths["the end of the context window" if is_whole else f"a reply up to {context_length:,} tokens"] = longest

    tokens = reference.long_prompt(context_length)
    log.info("comparing %s", ", ".join(lengths))
    requests: list[dict[str, Any]] = []
    for length in lengths.values():
        if reference.model.config.is_encoder_decoder:
            source = tokens if length == longest else tokens[:length]
            requests.append({"prompt": source, "decoder_prefix": tokens[: length - 1], "min_new_tokens": NEW_TOKENS})
        else:
            requests.append({"prompt": tokens[:length], "min_new_tokens": NEW_TOKENS})
    for label, reply in zip(lengths, reference.replies(requests), strict=True):
        yield _compare_logits(network, label, reply)
