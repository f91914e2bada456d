"""What the variants of an entry must agree on, since callers see one signature."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from opcarve.capture.graph.signature import user_outputs
from opcarve.capture.model import Captured

_NUMBER_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool, int: int, float: float, bool: bool}


def _traced_results(captured: Captured) -> list[Any]:
    outputs = user_outputs(captured.program)
    return [output.meta.get("val") if isinstance(output, Node) else output for output in outputs]


def _kind(result: Any) -> object:
    """Return a tensor's dtype, a number's Python type, or any other result itself."""
    return result.dtype if isinstance(result, torch.Tensor) else _NUMBER_TYPES.get(type(result), result)


def mismatch(first: Captured, variant: Captured) -> str | None:
    """Say how a variant's results differ from the first export's. Only their shapes and their numbers may."""
    if first.program.call_spec.out_spec != variant.program.call_spec.out_spec:
        return "the model returns another structure there than for the examples"
    if list(map(_kind, _traced_results(first))) != list(map(_kind, _traced_results(variant))):
        return "the model returns other types there than for the examples"
    return None


def _is_one_constant(numbers: Sequence[Any]) -> bool:
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    return all(isinstance(number, int | float) for number in numbers) and len(set(map(repr, numbers))) == 1


def varying_results(variants: Sequence[Captured]) -> set[int]:
    """Return the positions of the results that are numbers, but not the same constant in every variant."""
    by_position = zip(*map(_traced_results, variants), strict=True)
    return {
        position
        for position, results in enumerate(by_position)
        if type(results[0]) in _NUMBER_TYPES and not _is_one_constant(results)
    }
