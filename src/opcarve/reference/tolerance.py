"""This module says how near to eager's a result must come. `common/compare.py` holds the rule for one element."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Graph, GraphModule, Node

from opcarve.capture.graph.calls import bodies, is_random, written_nodes
from opcarve.common.compare import (
    RTOL,
    Difference,
    as_array,
    compare,
    differing,
    dtype_name,
    in_chunks,
    typical_magnitude,
)
from opcarve.common.torch_private.graphs import pytree

ROUNDING_FACTOR = 4
"""A result is right if it is at most this many times as far from float64's as eager's own is."""
_MAGNITUDE_ELEMENTS = 100_000
"""About this many elements of a large output are read to find its typical magnitude."""
_SMALLEST_NORM = 1e-300


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """This record holds the tolerance that the user asked for. None stands for the default."""

    rtol: float | None = None
    atol: float | None = None
    error_bound: float | None = None
    """For quantised weights, a bound on an output's relative error as a whole, in place of one on every element."""


@dataclass(frozen=True, kw_only=True)
class ElementTolerance:
    """This is the tolerance of one output: an element may be off by `atol + rtol * |expected|`."""

    rtol: float
    atol: float

    def compare(self, actual: Any, expected: Any) -> Difference:
        return compare(actual, expected, rtol=self.rtol, atol=self.atol)

    def units(self, actual: Any, expected: Any) -> NDArray[np.float64]:
        """Return the elements' errors as multiples of what is allowed. A wrong integer, NaN or infinity gives inf."""
        actual, expected = as_array(actual).ravel(), as_array(expected).ravel()
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            allowed = self.atol + self.rtol * np.abs(expected.astype(wide))
            multiples = np.abs(np.subtract(actual, expected, dtype=wide)) / allowed
        return np.where(differing(actual, expected), np.where(np.isnan(multiples), np.inf, multiples), 0.0)


def default_tolerance(values: Sequence[Any], rtol: float | None = None) -> ElementTolerance:
    """Return an output's tolerance from its values on all samples, as one small result says little of its terms."""
    dtype = dtype_name(values[0] if torch.is_tensor(values[0]) else as_array(values[0]))
    if dtype not in RTOL:
        return ElementTolerance(rtol=0, atol=0)
    arrays = (as_array(value).ravel() for value in values)
    # An odd stride does not fall into step with rows, whose lengths are mostly even.
    pooled = np.concatenate([array[:: (array.size // _MAGNITUDE_ELEMENTS) | 1] for array in arrays])
    rtol = RTOL[dtype] if rtol is None else rtol
    return ElementTolerance(rtol=rtol, atol=rtol * typical_magnitude(pooled))


def _largest_first(errors: list[NDArray[np.float64]]) -> NDArray[np.float64]:
    return np.sort(np.concatenate(errors))[::-1]


def times_as_far(
    actual: Sequence[Any], baseline: Sequence[Any], exact: Sequence[Any], tolerance: ElementTolerance
) -> float:
    """Return how many times as far from `exact` the values of `actual` are as those of `baseline`, on the same samples.

    Rounding falls on other elements in the two, so errors are compared by rank: the largest two of `actual` with the
    largest of `baseline`, the next two with its second largest, and so on. One outlier of the baseline thus excuses two
    elements and no more. Errors within the tolerance need no excuse, and a wrong NaN, infinity or integer gives none.
    """
    errors, excuses = [], []
    for actual_value, baseline_value, exact_value in zip(actual, baseline, exact, strict=True):
        actual_errors = tolerance.units(actual_value, exact_value)
        baseline_errors = tolerance.units(baseline_value, exact_value)
        is_baseline_wrong = np.isinf(baseline_errors)
        is_wrong_alike = is_baseline_wrong & (tolerance.units(actual_value, baseline_value) <= 1)
        errors.append(actual_errors[(actual_errors > 1) & ~is_wrong_alike])
        excuses.append(np.where(is_baseline_wrong, 0.0, baseline_errors))
    ranked_errors = _largest_first(errors)
    ranked_excuses = _largest_first(excuses)[np.arange(ranked_errors.size) // 2]
    with np.errstate(divide="ignore"):
        return float((ranked_errors / ranked_excuses).max(initial=0.0))


def relative_error(actual: Any, expected: Any) -> float:
    """Return the norm of the difference over the norm of the expected value, or for integers the share that differ."""
    actual, expected = as_array(actual), as_array(expected)
    if expected.dtype.kind == "c":
        return relative_error(np.stack([actual.real, actual.imag]), np.stack([expected.real, expected.imag]))
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    # A mask's lowest float would dwarf everything else.
    limit = np.finfo(expected.dtype).max / 4
    extraordinary = ~(np.abs(expected) < limit)
    if compare(actual[extraordinary], expected[extraordinary]).problem:
        return np.inf
    difference = norm = 0.0
    for _, actual_part, expected_part in in_chunks(actual, expected):
        ordinary = np.abs(expected_part) < limit
        reference = expected_part[ordinary].astype(np.float64)
        difference = math.hypot(difference, np.linalg.norm(actual_part[ordinary] - reference))
        norm = math.hypot(norm, np.linalg.norm(reference))
    return difference / max(norm, _SMALLEST_NORM) if math.isfinite(difference) else np.inf


def _nested_nodes(body: GraphModule) -> Iterator[Node]:
    for module in body.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def _rtol_of_call(node: Node) -> float:
    """Return the tolerance of the coarsest arithmetic in a call, which is infinite if it draws random numbers."""
    nodes = [node, *(nested for body in bodies(node) for nested in _nested_nodes(body))]
    if any(map(is_random, nodes)):
        return math.inf
    values = pytree.tree_leaves([member.meta.get("val") for member in nodes])
    return max((RTOL.get(dtype_name(value), 0) for value in values if isinstance(value, torch.Tensor)), default=0)


def rtol_by_node(graph: Graph) -> dict[Node, float]:
    """Return every node's tolerance: that of the coarsest step that led to it, whatever it was cast to afterwards."""
    rtols: dict[Node, float] = {}
    for node in graph.nodes:
        rtols[node] = max([_rtol_of_call(node), *(rtols[operand] for operand in node.all_input_nodes)])
        pending = written_nodes(node)
        while pending:  # What is written through a view reaches the tensor behind it.
            written = pending.pop()
            rtols[written] = max(rtols[written], rtols[node])
            if getattr(written.target, "is_view", False):
                pending.append(written.all_input_nodes[0])
    return rtols
