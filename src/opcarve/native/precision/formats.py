"""Where a weight's format is chosen.

1. `choose_formats` gives each weight the first format of the precision that suits it. `kernels/formats/__init__.py`
   lists those.
2. In a quantised build, `calibration.py` measures the model and may revise that choice.
3. `settle_formats` keeps the int8 weights of a model that arrived quantised, and adapts formats to the target.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opcarve.common.records.weights import WeightInfo
from opcarve.common.torch_private.programs import storage_of
from opcarve.native.ir import dtypes
from opcarve.native.ir.program import Program
from opcarve.native.ir.weights import Format, Weight, Weights
from opcarve.native.kernels.formats import EXACT
from opcarve.native.kernels.formats.filters import exact_int8_filters
from opcarve.native.kernels.formats.narrow_groups import NarrowGroups
from opcarve.native.passes.int8_products import input_of
from opcarve.native.passes.pipeline import Recognised
from opcarve.native.passes.quantised_tensors import QuantisedTensors


@dataclass(frozen=True)
class FormatChoice:
    """A FormatChoice holds a build whose weights all have their first format, and the formats that were offered."""

    build: Recognised
    offered: Sequence[Format]


def first_format(weight: Weight, offered: Sequence[Format]) -> Format | None:
    """Return the first of `offered`, or else of the exact formats, that suits a weight and meets no obstacle.

    An obstacle to an earlier format is left in the weight's `note`.
    """
    candidates = EXACT if weight.is_exact else (NarrowGroups(), *offered, *EXACT)
    for candidate in candidates:
        if candidate.suits(weight):
            if not (obstacle := candidate.obstacle(weight)):
                return candidate
            weight.note = obstacle
    return None


def choose_formats(build: Recognised) -> FormatChoice:
    """Give every weight the first format of the build's precision that suits it."""
    backend, arithmetic = build.backend, build.arithmetic
    offered = [backend.offered_format(candidate) for candidate in arithmetic.rules.formats]
    for weight in build.weights:
        weight.allows_winograd = arithmetic.winograd and backend.transforms_weights
        weight.allows_rotation &= backend.transforms_weights
        weight.format = first_format(weight, offered)
    return FormatChoice(build, offered)


def _keep_int8_weights(programs: Sequence[Program], weights: Weights) -> None:
    """Let a weight that arrived in int8 stay so, with its own scales, if all that it multiplies is quantised."""
    analyses = [QuantisedTensors(program) for program in programs if program.dequantised]
    if not analyses:
        return
    scales_of = {storage_of(tensor): scales for program in programs for tensor, scales in program.dequantised.items()}
    for weight in weights:
        scales = scales_of.get(storage_of(weight.tensor))
        inputs = [input_of(step) for step in weight.readers]
        if scales is None or not all(any(tensors.qparams(x) for tensors in analyses) for x in inputs):
            continue
        if filters := exact_int8_filters(weight, scales):
            weight.format, weight.estimated_error, weight.note = filters, 0.0, None


def settle_formats(build: Recognised) -> None:
    """Make the last changes to the formats, which need no measurement."""
    _keep_int8_weights(build.programs, build.weights)
    for weight in build.weights:
        if weight.format:
            weight.format.settle(weight)
            weight.format = build.backend.stored_format(weight.format, weight)


def describe_weights(weights: Weights) -> tuple[WeightInfo, ...]:
    """Return each weight's format, bytes and share of the estimated error, for the user. The largest comes first."""
    total_error = sum(weight.estimated_error for weight in weights)
    described = (
        WeightInfo(
            name=weight.name,
            format=weight.format.name if weight.format else dtypes.name_of(weight.tensor.dtype),
            elements=weight.tensor.numel(),
            bytes=weight.bytes_as(weight.format),
            error_share=weight.estimated_error / total_error if total_error else 0.0,
            note=weight.note,
        )
        for weight in weights
    )
    return tuple(sorted(described, key=lambda info: -info.bytes))
