"""How near to eager's an answer must come. `compare.py` holds the rule for one element."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx import Graph, GraphModule, Node

from opcarve.capture.graph.calls import bodies, is_random, written_nodes
from opcarve.common.compare import RTOL, Difference, as_array, compare, dtype_name, typical_magnitude
from opcarve.common.torch_private.graphs import pytree

ROUNDING_FACTOR = 4
"""An answer is right if it is at most this many times as far from float64's as eager's own is."""


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """What the user asked for. None is the default."""

    rtol: float | None = None
    atol: float | None = None
    error_bound: float | None = None
    """For narrow weights: a bound on each output's relative error as a whole, in place of one on each element."""


@dataclass(frozen=True, kw_only=True)
class ElementTolerance:
    """The tolerance of one output: an element may be off by `atol + rtol * |expected|`."""

    rtol: float
    atol: float

    def compare(self, actual: Any, expected: Any) -> Difference:
        return compare(actual, expected, rtol=self.rtol, atol=self.atol)

    def units(self, actual: Any, expected: Any) -> NDArray[np.float64]:
        """Each element's error as a multiple of what is allowed; infinite for a wrong integer, NaN or infinity."""
        got, want = as_array(actual).ravel(), as_array(expected).ravel()
        wide = np.complex128 if want.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            share = np.abs(np.subtract(got, want, dtype=wide)) / (self.atol + self.rtol * np.abs(want.astype(wide)))
        same = (got == want) | ((got != got) & (want != want))
        return np.where(same, 0.0, np.where(np.isnan(share), np.inf, share))


def default_tolerance(values: Sequence[Any], rtol: float | None = None) -> ElementTolerance:
    """From an output's values on all samples: one small result alone says little of how large its terms were."""
    dtype = dtype_name(values[0] if torch.is_tensor(values[0]) else as_array(values[0]))
    if dtype not in RTOL:
        return ElementTolerance(rtol=0, atol=0)
    arrays = (as_array(value).ravel() for value in values)
    # An odd stride does not fall into step with rows, whose lengths are mostly even.
    pooled = np.concatenate([array[:: (array.size // 100_000) | 1] for array in arrays])
    rtol = RTOL[dtype] if rtol is None else rtol
    return ElementTolerance(rtol=rtol, atol=rtol * typical_magnitude(pooled))


def times_as_far(actual: Sequence[Any], baseline: Sequence[Any], exact: Sequence[Any], band: ElementTolerance) -> float:
    """How many times as far from `exact` the values of `actual` are as those of `baseline`, on the same samples.

    Rounding falls on other elements in each, so errors are compared by rank: the largest two of `actual` with the
    largest of `baseline`, the next two with its second largest, and so on. One outlier of the baseline thus excuses two
    elements and no more. Errors within `band` need no excuse, and a wrong NaN, infinity or integer gives none.
    """
    ours, theirs = [], []
    for got, base, want in zip(actual, baseline, exact, strict=True):
        own, allowed = band.units(got, want), band.units(base, want)
        is_shared = np.isinf(allowed) & (band.units(got, base) <= 1)
        ours.append(own[(own > 1) & ~is_shared])
        theirs.append(np.where(np.isinf(allowed), 0.0, allowed))
    errors, excuses = np.sort(np.concatenate(ours))[::-1], np.sort(np.concatenate(theirs))[::-1]
    with np.errstate(divide="ignore"):
        return float((errors / excuses[np.arange(errors.size) // 2]).max(initial=0.0))


def relative_error(actual: Any, expected: Any) -> float:
    """The length of the difference over the length of eager's result; for integers, the share that differ."""
    got, want = as_array(actual), as_array(expected)
    if want.dtype.kind == "c":
        return relative_error(np.stack([got.real, got.imag]), np.stack([want.real, want.imag]))
    if want.dtype.kind != "f":
        return float(np.mean(got != want)) if want.size else 0.0
    # A mask's lowest float would dwarf everything else.
    ordinary = np.abs(want) < np.finfo(want.dtype).max / 4
    if compare(got[~ordinary], want[~ordinary]).problem or not np.isfinite(got[ordinary]).all():
        return np.inf
    reference = want[ordinary].astype(np.float64)
    difference = float(np.linalg.norm(got[ordinary] - reference))
    return difference and difference / max(float(np.linalg.norm(reference)), 1e-300)


def _inner_nodes(module: GraphModule) -> Iterator[Node]:
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.nodes


def _own_rtol(node: Node) -> float:
    """The tolerance of the coarsest arithmetic in a call; infinite for one that draws random numbers."""
    nodes = [node, *(inner for body in bodies(node) for inner in _inner_nodes(body))]
    if any(map(is_random, nodes)):
        return math.inf
    values = pytree.tree_leaves([each.meta.get("val") for each in nodes])
    return max((RTOL.get(dtype_name(value), 0) for value in values if isinstance(value, torch.Tensor)), default=0)


def rtol_by_node(graph: Graph) -> dict[Node, float]:
    """A value is no more precise than the coarsest step that led to it, whatever it was cast to afterwards."""
    found: dict[Node, float] = {}
    for node in graph.nodes:
        found[node] = max([_own_rtol(node), *(found[source] for source in node.all_input_nodes)])
        written = written_nodes(node)
        while written:  # What is written through a view reaches the tensor behind it.
            target = written.pop()
            found[target] = max(found[target], found[node])
            if getattr(target.target, "is_view", False):
                written.append(target.all_input_nodes[0])
    return found
