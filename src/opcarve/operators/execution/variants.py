"""Serves a model whose first graph holds for only a part of its ranges, by exporting again when a call needs that."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opcarve.capture.export.other_sizes import capture_at, eager_refusal
from opcarve.capture.export.size_one import wrong_at_size_one
from opcarve.capture.model import Captured
from opcarve.errors import InputError
from opcarve.native.frontend.axes import declare_axes, lengths_in
from opcarve.native.frontend.domain import Domain, domain_of
from opcarve.native.frontend.points import points_in
from opcarve.native.frontend.served_ranges import multiples_served
from opcarve.operators.execution.arguments import MAX_REMEMBERED_SHAPES
from opcarve.operators.execution.compiled import Compiled
from opcarve.operators.execution.traced_sizes import TracedSizes
from opcarve.operators.execution.verification import OriginalModule
from opcarve.reference.sizes import lengths_text
from opcarve.runtime.locks import ForkSafeLock

log = logging.getLogger(__name__)

_MAX_LATER_VARIANTS = 16
"""Besides the first graph, this many of the newest are kept."""


class _Coverage(NamedTuple):
    """The coverage says at which sizes in its ranges a program holds."""

    domain: Domain
    served_sizes: NDArray[np.int64]
    """It has a row for each symbolic size, and a column for each combination that is served."""
    is_complete: bool


def _coverage(captured: Captured) -> _Coverage:
    axes = declare_axes(captured, captured.program)
    domain = domain_of(captured, captured.program, axes)
    sizes = points_in(sorted({axis.size for axis in axes}, key=lambda size: size.slot)).sizes
    holds = np.ones(sizes.shape[1], bool)
    for condition in domain.conditions:
        holds &= condition.at(sizes)
    return _Coverage(domain, sizes[:, holds], bool(holds.all()))


def needs_variants(captured: Captured) -> bool:
    """Return whether the module may take sizes in its ranges at which the program does not hold."""
    if captured.module is None or not captured.ranges:
        return False
    try:
        coverage = _coverage(captured)
    except InputError:  # Only torch can evaluate one of its guards.
        return True
    followers = captured.linked[1:]
    independent_axes = [axis for axis in coverage.domain.axes if axis.name.rpartition(":")[0] not in followers]
    tracing_tied_some = len({axis.size for axis in independent_axes}) < len(independent_axes)
    return tracing_tied_some or not coverage.is_complete or bool(wrong_at_size_one(captured, or_untried=True))


def _remedy(captured: Captured, lengths: dict[str, int]) -> str:
    """Return what to do about sizes that eager refuses, which names the multiple that they need if there is one."""
    with suppress(InputError):
        domain, served_sizes, _ = _coverage(captured)
        multiples = replace(domain, conditions=multiples_served(domain.axes, served_sizes))
        if unmet := multiples.unmet(lengths):
            return f"it needs {unmet.text}, so {unmet.remedy}"
    return "resize the inputs"


class Variants:
    """Call it as `Compiled` is called. Its `plan` is the first graph's, and state passes from graph to graph."""

    def __init__(self, captured: Captured, original: OriginalModule, compile: Callable[[Captured], Compiled]) -> None:
        self._captured = captured
        self._original = original
        self._compile = compile
        self._current = compile(captured)
        """This graph ran last, and so holds the state."""
        self.arguments = self._current.arguments
        self.plan = self._current.plan
        self._graphs = [(TracedSizes(captured, or_untried=True), self._current)]
        self._by_shapes: dict[Any, Compiled] = {}
        self._lock = ForkSafeLock()

    def reset(self) -> None:
        """Put the buffers that the model changes back to their first values."""
        with self._lock:
            self._current.reset()

    def _export_at(self, lengths: dict[str, int]) -> Captured:
        try:
            return capture_at(self._captured, lengths)
        except InputError as error:
            if refusal := eager_refusal(self._captured, lengths):
                raise InputError(
                    f"the model fails in eager PyTorch at {lengths_text(lengths)}: {refusal}; "
                    f"{_remedy(self._captured, lengths)}"
                ) from error
            raise

    def _add_graph(self, leaves: list[Any]) -> Compiled:
        """Export and compile the original module at the sizes of these inputs."""
        all_lengths = lengths_in(dict(zip(self.arguments.names, leaves, strict=True)))
        lengths = {f"{name}:{axis}": all_lengths[f"{name}:{axis}"] for name, axis in self._captured.ranges}
        log.info("exporting again for %s", lengths_text(lengths))
        with self._original.restored():
            variant = self._export_at(lengths)
            sizes = TracedSizes(variant, or_untried=True)
            graph = self._compile(variant)
        if graph.state.keys() != self._current.state.keys():
            raise InputError(
                f"at {lengths_text(lengths)} the model changes other buffers than at the examples' sizes; "
                "use opcarve.build, whose variants share them all"
            )
        first, *later = self._graphs
        self._graphs = [first, (sizes, graph), *later[: _MAX_LATER_VARIANTS - 1]]
        self._by_shapes = {}
        return graph

    def graph_for(self, leaves: list[Any]) -> Compiled:
        """Return the graph that serves these inputs, after handing it the model's present state."""
        shapes = tuple(getattr(leaf, "shape", None) for leaf in leaves)
        with self._lock:
            graph = self._by_shapes.get(shapes)
            if graph is None:
                fitting = (candidate for sizes, candidate in self._graphs if sizes.refusal(leaves) is None)
                graph = next(fitting, None) or self._add_graph(leaves)
                if len(self._by_shapes) < MAX_REMEMBERED_SHAPES:
                    self._by_shapes[shapes] = graph
            if graph is not self._current and graph.state:
                graph.verify_on_copies(leaves)  # The comparison starts from the first state, so it cannot wait.
                graph.state = self._current.state
            self._current = graph
            return graph

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = self.arguments.leaves(args, kwargs)
        with self._lock:
            graph = self.graph_for(leaves)
            graph.arguments.has_seen_accelerator = self.arguments.has_seen_accelerator
            if graph.state:  # No other thread may hand the state on while this call changes it.
                return graph.call_checked(leaves)
        return graph.call_checked(leaves)
