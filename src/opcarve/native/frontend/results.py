"""What the variants of an entry must agree on, since callers see one signature."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from opcarve.capture.graph.signature import user_outputs
from opcarve.capture.model import Captured

_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool, int: int, float: float, bool: bool}


def _results(captured: Captured) -> list[Any]:
    return [each.meta.get("val") if isinstance(each, Node) else each for each in user_outputs(captured.program)]


def _kind(result: Any) -> object:
    return result.dtype if isinstance(result, torch.Tensor) else _NUMBERS.get(type(result), result)


def mismatch(first: Captured, other: Captured) -> str | None:
    """Shapes and numbers may differ, and nothing else."""
    if first.program.call_spec.out_spec != other.program.call_spec.out_spec:
        return "the model returns another structure there than for the examples"
    if list(map(_kind, _results(first))) != list(map(_kind, _results(other))):
        return "the model returns other types there than for the examples"
    return None


def varying_results(variants: Sequence[Captured]) -> set[int]:
    """The places of the results that are numbers, and not one constant in all variants."""
    return {
        place
        for place, results in enumerate(zip(*map(_results, variants), strict=True))
        if type(results[0]) in _NUMBERS
        and not (all(isinstance(each, int | float) for each in results) and len(set(map(repr, results))) == 1)
    }
