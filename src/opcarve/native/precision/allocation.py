"""Shares out a budget of bits or bytes among the weights, for the least estimated error."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opcarve.errors import InputError
from opcarve.native.arithmetic import Arithmetic
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.program import Computation, Program
from opcarve.native.ir.steps import WeightedStep
from opcarve.native.ir.weights import Format, Weight, Weights
from opcarve.native.kernels.formats import BLOCKS, EXACT, UNROTATED_BLOCKS
from opcarve.native.kernels.formats.halves import halves_of
from opcarve.native.memory.arena import aligned, byte_count
from opcarve.native.memory.plan import WEIGHTS_HEADER_BYTES
from opcarve.native.passes.pipeline import Recognised
from opcarve.native.precision.sensitivity import Sensitivity

_LARGEST_NAMED = 4
"""How many weights a refusal names."""
_LARGE_MODEL_BITS = 4.5
_EXTRA_BYTES = 24_000_000
"""A large model suffers less from rounding, and its speed is that of reading its weights. So the budget is at most
`_LARGE_MODEL_BITS` an element and this many bytes, which first binds at about 400 million elements."""


@dataclass(frozen=True)
class _Option:
    """An _Option is one way to store a weight."""

    bytes: int
    error: float
    format: Format | None


def _options(weight: Weight, formats: Sequence[Format | None], sensitivity: Sensitivity) -> list[_Option]:
    """Return the ways to store a weight from the smallest up, without those that are larger and no better."""
    options = [
        _Option(aligned(weight.bytes_as(stored_as)), sensitivity.error_of(weight, stored_as), stored_as)
        for stored_as in formats
    ]
    useful: list[_Option] = []
    for option in sorted(options, key=lambda option: (option.bytes, option.error)):
        if not useful or option.error < useful[-1].error:
            useful.append(option)
    return useful


def _least_bytes(options_of: Mapping[Weight, list[_Option]]) -> int:
    return sum(options[0].bytes for options in options_of.values())


def _spend(options_of: Mapping[Weight, list[_Option]], spare_bytes: float) -> None:
    """Start each weight on its smallest option, then greedily take the upgrades that save the most error per byte."""
    upgrades: list[tuple[float, int, Weight, int]] = []
    tie_breaker = itertools.count()

    def choose(weight: Weight, rank: int) -> None:
        chosen, *larger = options_of[weight][rank:]
        weight.format = chosen.format
        if larger:
            gain = (chosen.error - larger[0].error) / (larger[0].bytes - chosen.bytes)
            heapq.heappush(upgrades, (-gain, next(tie_breaker), weight, rank + 1))

    for weight in options_of:
        choose(weight, 0)
    while upgrades:
        _, _, weight, rank = heapq.heappop(upgrades)
        cost = options_of[weight][rank].bytes - options_of[weight][rank - 1].bytes
        if cost <= spare_bytes:
            spare_bytes -= cost
            choose(weight, rank)


def _block_formats(weight: Weight) -> list[Format | None]:
    """Return the formats in blocks for a weight. If one keeps its codes, more bits would only round them again."""
    for unrotated in UNROTATED_BLOCKS:
        if unrotated.keeps_codes_of(weight):
            return [*(blocks for bits, blocks in BLOCKS.items() if bits < unrotated.bits), unrotated]
    return list(BLOCKS.values())


def allocate_bits(mean_bits: float, weights: Sequence[Weight], sensitivity: Sensitivity) -> None:
    """Give each weight a block format, so that together they take at most `mean_bits` for an element."""
    options_of = {weight: _options(weight, _block_formats(weight), sensitivity) for weight in weights}
    elements = sum(weight.tensor.numel() for weight in weights)
    budget = min(elements * mean_bits / 8, elements * _LARGE_MODEL_BITS / 8 + _EXTRA_BYTES)
    _spend(options_of, budget - _least_bytes(options_of))


def _formats_within_precision(weight: Weight, fits_blocks: bool, arithmetic: Arithmetic) -> list[Format | None]:
    """Return the formats that `--max-weights` may choose from.

    No weight gets more bits than `--precision` would give it, except that int4 may reach 8.
    """
    if weight.format and weight.format.reads_codes:  # Its inputs are already quantised.
        return [weight.format]
    rules = arithmetic.rules
    is_integer_precision = bool(rules.mean_bits or rules.fallback_format)
    is_full_precision = not rules.formats
    formats: list[Format | None] = _block_formats(weight) if fits_blocks else []
    if arithmetic.constant_dtype and not (formats and is_integer_precision):
        formats += [halves for halves in halves_of(arithmetic.constant_dtype) if halves.takes(weight)]
    if not formats or is_full_precision:
        formats.append(next((exact for exact in EXACT if exact.is_elementwise and exact.takes(weight)), None))
    return formats


def _buffers_besides_weights(program: Program) -> set[Buffer]:
    """Return the buffers that a program needs, not counting what its typed steps read as their weights."""
    needed = {step.out for step in program.computations if step.out.role != "temporary" or step.out.pinned}
    for step in reversed(program.steps):
        if not isinstance(step, Computation) or step.out in needed:
            as_weight = step.weight_operand if isinstance(step, WeightedStep) and step.weight else None
            needed.update(buffer for buffer in step.reads() if buffer is not as_weight)
    return needed


def _bytes_besides_weights(build: Recognised, max_stored_zeros: int) -> int:
    """Return an upper bound on the rest of the weights file: its header, the state and the plain constants."""
    total = WEIGHTS_HEADER_BYTES
    for buffer in {buffer for program in build.programs for buffer in _buffers_besides_weights(program)}:
        if buffer.data is None:
            continue
        if buffer.role == "state" and byte_count(buffer) > max_stored_zeros and not buffer.data().any():
            continue
        if buffer.known is not None and (stored := build.constants.of(buffer.known)):
            total += aligned(stored.extra_bytes(buffer.known))
        else:
            total += aligned(byte_count(buffer))
    return total


def allocate_bytes(
    limit: int, build: Recognised, block_candidates: Sequence[Weight], sensitivity: Sensitivity, max_stored_zeros: int
) -> None:
    """Choose every weight's format so that the weights file has at most `limit` bytes, or raise InputError."""
    options_of = {}
    for weight in build.weights:
        formats = _formats_within_precision(weight, weight in block_candidates, build.arithmetic)
        options_of[weight] = _options(weight, formats, sensitivity)
        weight.format = options_of[weight][0].format
    least = _bytes_besides_weights(build, max_stored_zeros) + _least_bytes(options_of)
    if least > limit:
        raise over_budget(limit, least, build.weights)
    _spend(options_of, limit - least)


def over_budget(limit: int, least: int, weights: Weights) -> InputError:
    """Return the refusal of a `--max-weights` below `least`, which names the largest weights."""
    sizes = {weight: weight.bytes_as(weight.format) for weight in weights}
    largest = sorted(sizes, key=lambda weight: -sizes[weight])[:_LARGEST_NAMED]
    remedy = "give that or more"
    if largest:
        remedy += ", or shrink the largest: " + ", ".join(f"{weight.name} ({sizes[weight]:,})" for weight in largest)
    return InputError(f"--max-weights is {limit:,} bytes, and the least that these weights take is {least:,}; {remedy}")
