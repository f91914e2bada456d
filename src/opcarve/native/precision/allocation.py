"""Choose each weight's format for the least harm, within a precision or a size."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opcarve.errors import InputError
from opcarve.native.arithmetic import Arithmetic, first_suiting
from opcarve.native.emit.weights import bytes_besides
from opcarve.native.frontend.lower import Lowered
from opcarve.native.ir.weights import ByElement, Format, Weight, Weights
from opcarve.native.kernels.formats import BLOCKS, EXACT, PRECISIONS
from opcarve.native.kernels.formats.filters import Int8Filters
from opcarve.native.kernels.formats.int8 import Int8Panels
from opcarve.native.memory.arena import aligned
from opcarve.native.precision.bfloat16 import multiply_in_bfloat16
from opcarve.native.precision.convolutions import Calibration
from opcarve.native.precision.equalisation import equalise
from opcarve.native.precision.sensitivity import Sensitivity, measure_sensitivity
from opcarve.reference.samples import Sample

_JUDGED_COLUMNS = 48
"""A format's error is estimated from about this many of a weight's columns."""


@dataclass(frozen=True)
class _Option:
    bytes: int
    estimated_error: float
    format: Format | None


def _harm(weight: Weight, stored_as: Format | None, sensitivity: Sensitivity) -> float:
    if stored_as is None or stored_as.exact or weight.importance is None:
        return 0.0
    some = replace(weight, tensor=weight.tensor[:, :: max(1, weight.columns // _JUDGED_COLUMNS)])
    variances = (stored_as.rounded(some).float() - some.tensor.float()).flatten(2).square().mean((0, 1))
    of_rows = sensitivity.row_harm[weight] if isinstance(stored_as, Int8Panels) else 0.0
    return float(variances @ weight.importance) + of_rows


def _option(weight: Weight, stored_as: Format | None, sensitivity: Sensitivity) -> _Option:
    return _Option(aligned(weight.bytes_as(stored_as)), _harm(weight, stored_as, sensitivity), stored_as)


def _ladder(weight: Weight, formats: Sequence[Format | None], sensitivity: Sensitivity) -> list[_Option]:
    """The formats from the smallest up, less those that are larger than another and no better."""
    ladder: list[_Option] = []
    for option in sorted(
        (_option(weight, each, sensitivity) for each in formats), key=lambda o: (o.bytes, o.estimated_error)
    ):
        if not ladder or option.estimated_error < ladder[-1].estimated_error:
            ladder.append(option)
    return ladder


def _spend(ladders: Mapping[Weight, list[_Option]], spare: float) -> None:
    """Start each weight on its first rung, and take the steps that save the most harm a byte while bytes last."""
    steps: list[tuple[float, int, Weight, int]] = []
    order = itertools.count()

    def stand(weight: Weight, rung: int) -> None:
        here, *above = ladders[weight][rung:]
        weight.format = here.format
        if above:
            gain = (here.estimated_error - above[0].estimated_error) / (above[0].bytes - here.bytes)
            heapq.heappush(steps, (-gain, next(order), weight, rung + 1))

    for weight in ladders:
        stand(weight, 0)
    while steps:
        *_, weight, rung = heapq.heappop(steps)
        if (cost := ladders[weight][rung].bytes - ladders[weight][rung - 1].bytes) <= spare:
            spare -= cost
            stand(weight, rung)


@dataclass(frozen=True, kw_only=True)
class Allocator:
    """Revises the first choice of formats once it has measured the model. It also leaves each weight's harm."""

    entries: Mapping[str, Lowered]
    arithmetic: Arithmetic
    samples: Sequence[Sample]
    calibrates: bool
    """Whether the samples show the ranges of real inputs, which a task's own made-up ones do not."""

    def __call__(self, weights: Weights) -> None:
        precision = PRECISIONS[self.arithmetic.precision]
        constant_uses = [each for lowered in self.entries.values() for each in lowered.constant_uses]
        # Verification could not give the model the same rounded numbers as these would hold.
        opaque = {each.step.weight for each in constant_uses if each.step and not each.is_plain_matrix}
        for weight in weights:
            if weight in opaque:
                by_element = [each for each in precision.formats if isinstance(each, ByElement)]
                weight.format = first_suiting(weight, by_element, self.arithmetic)
        quantisable = [each for each in weights if each not in opaque and BLOCKS[4].takes(each)]

        calibration = Calibration(self.entries, self.samples if precision.calibrates and self.calibrates else ())
        sensitivity = measure_sensitivity(self.entries, self.samples, calibration.watched, calibration.patched)
        calibrated = calibration.apply(sensitivity, self.arithmetic.error_allowance)
        for weight in weights:
            weight.importance = None if weight in calibrated else sensitivity.importance.get(weight)
        equalise(quantisable)
        if self.arithmetic.max_weights is not None:
            self._within(self.arithmetic.max_weights, weights, quantisable, sensitivity)
        elif precision.bits:
            ladders = {weight: _ladder(weight, list(BLOCKS.values()), sensitivity) for weight in quantisable}
            allowed = sum(weight.tensor.numel() for weight in ladders) * precision.bits / 8
            _spend(ladders, allowed - sum(ladder[0].bytes for ladder in ladders.values()))
        elif precision.fallback_format and sum(_harm(each, each.format, sensitivity) for each in weights) > 1:
            for weight in quantisable:
                weight.format = precision.fallback_format
        if self.arithmetic.precision == "bfloat16" and self.arithmetic.has_bfloat16:
            multiply_in_bfloat16(self.entries, weights)
        for weight in weights:
            weight.estimated_error = calibrated.get(weight, 0.0) + _harm(weight, weight.format, sensitivity)

    def _within(self, limit: int, weights: Weights, quantisable: list[Weight], sensitivity: Sensitivity) -> None:
        """No weight gets more bits than `--precision` would give it, except that int4 may reach 8."""
        precision, ladders = PRECISIONS[self.arithmetic.precision], {}
        for weight in weights:
            formats: list[Format | None] = list(BLOCKS.values()) if weight in quantisable else []
            if not formats or not (precision.bits or precision.fallback_format):
                formats += [each for each in self.arithmetic.halves if each.takes(weight)]
            if not formats or not precision.formats:
                plain = (each for each in EXACT if isinstance(each, ByElement) and each.takes(weight))
                formats.append(next(plain, None))
            if isinstance(weight.format, Int8Filters):  # Its images are already rounded.
                formats = [weight.format]
            ladders[weight] = _ladder(weight, formats, sensitivity)
            weight.format = ladders[weight][0].format
        programs = [lowered.program for lowered in self.entries.values()]
        least = bytes_besides(programs, weights, self.arithmetic) + sum(each[0].bytes for each in ladders.values())
        if least > limit:
            raise over_budget(limit, least, weights)
        _spend(ladders, limit - least)


def over_budget(limit: int, least: int, weights: Weights) -> InputError:
    sizes = {weight: weight.bytes_as(weight.format) for weight in weights}
    largest = ", ".join(f"{each.name} ({sizes[each]:,})" for each in sorted(sizes, key=lambda each: -sizes[each])[:4])
    return InputError(
        f"--max-weights is {limit:,} bytes, and the least that these weights take is {least:,}; "
        + (f"give that or more, or shrink the largest: {largest}" if largest else "give that or more")
    )


def allocator_for(
    entries: Mapping[str, Lowered], arithmetic: Arithmetic, samples: Sequence[Sample], *, calibrates: bool = True
) -> Allocator | None:
    """None in full precision, where there is nothing to measure."""
    allocator = Allocator(entries=entries, arithmetic=arithmetic, samples=samples, calibrates=calibrates)
    return allocator if arithmetic.is_quantised else None
