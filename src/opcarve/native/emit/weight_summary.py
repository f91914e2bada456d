"""Each weight's format, bytes and share of the error, as the user is shown them."""

from opcarve.common.records.weights import WeightInfo
from opcarve.native.ir import dtypes
from opcarve.native.ir.weights import Weights


def describe_weights(weights: Weights) -> tuple[WeightInfo, ...]:
    """The largest first."""
    total_harm = sum(weight.estimated_error for weight in weights)
    described = (
        WeightInfo(
            name=weight.name,
            format=weight.format.name if weight.format else dtypes.name_of(weight.tensor.dtype),
            elements=weight.tensor.numel(),
            bytes=weight.bytes_as(weight.format),
            error_share=weight.estimated_error / total_harm if total_harm else 0.0,
            note=weight.note,
        )
        for weight in weights
    )
    return tuple(sorted(described, key=lambda each: -each.bytes))
