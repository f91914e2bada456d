"""Real calls of the entries, on which a build is calibrated and verified."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from torch import Tensor

from opcarve.native.lowering.paged_cache import PAGE_TOKENS
from opcarve.tasks.shared.engine.eager import MIN_PAGES, Row
from opcarve.tasks.shared.engine.entries import DecoderEntries

_MAX_PAGES = 6
_MAX_POOL_BYTES = 32 << 20
"""Prompts share a call while their tokens fit in so many pages and bytes, since every call has pools of its own."""
MAX_CALLS = 16
_ROWS_PER_LOGITS = 4
"""One row in so many has its logits computed."""

Calls = list[dict[str, Tensor]]


def _groups(decoder: DecoderEntries, prompts: Sequence[Sequence[int]], sources: Sequence[Tensor]) -> Iterator[range]:
    """Yield the numbers of the prompts that share each call."""
    start = rows = pages = 0
    max_pages = max(MIN_PAGES, min(_MAX_PAGES, _MAX_POOL_BYTES // sum(decoder.page_bytes.values())))
    for number, prompt in enumerate(prompts):
        needed_pages = math.ceil(len(prompt) / PAGE_TOKENS)
        has_room = rows + len(prompt) <= decoder.max_rows and pages + needed_pages <= max_pages
        # A recurrent state is as large as many pages, and every call keeps a pool of them.
        has_slot = not decoder.decode.states.slot_floats or number - start < MIN_PAGES
        if rows and not (has_room and has_slot and decoder.is_batched and not sources):
            yield range(start, number)
            start, rows, pages = number, 0, 0
        rows += len(prompt)
        pages += needed_pages
    yield range(start, len(prompts))


def _cloned(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in inputs.items()}


def entry_samples(
    decoder: DecoderEntries,
    prompts: Sequence[Sequence[int]],
    sources: Sequence[Tensor] = (),
    max_calls: int = MAX_CALLS,
) -> dict[str, Calls]:
    """Return calls that prefill the decoder's prompts, and calls that encode their sources if they have any."""
    if not prompts:
        return {}
    prompts = [prompt[: decoder.max_rows if decoder.max_chunk > 1 else PAGE_TOKENS] for prompt in prompts]
    encode_calls: Calls = []
    decode_calls: Calls = []
    for group in islice(_groups(decoder, prompts, sources), max_calls):
        own_sources = sources[group.start : group.stop]
        sequences = decoder.sequences([len(prompts[number]) for number in group], own_sources)
        encode_calls += [_cloned(sequences.encode_inputs(0, source)) for source in own_sources]
        rows = [Row(place, *step) for place, number in enumerate(group) for step in enumerate(prompts[number])]
        if decoder.max_chunk > 1:
            inputs = sequences.decode_inputs(rows, range(len(rows) - 1, -1, -_ROWS_PER_LOGITS))
            for name in inputs.keys() & {"full_pool", "window_pool"}:  # They are empty, and so need no memory yet.
                inputs[name] = inputs[name].new_zeros(()).expand_as(inputs[name])
            decode_calls.append(inputs)
            continue
        for position in range(max(row.position for row in rows) + 1):
            step = [row for row in rows if row.position == position]
            inputs = sequences.decode_inputs(step, range(len(step)))
            if position % _ROWS_PER_LOGITS == 0:
                decode_calls.append(_cloned(inputs))
            decoder.decode(**inputs)
    return {"encode": encode_calls, "decode": decode_calls}
