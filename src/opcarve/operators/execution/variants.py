"""A compiled model whose first graph serves only a part of its ranges. It is exported again when a call needs that."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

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
from opcarve.operators.execution.arguments import TracedSizes
from opcarve.operators.execution.compiled import Compiled
from opcarve.operators.execution.verification import OriginalModule
from opcarve.reference.sizes import lengths_text
from opcarve.runtime.locks import ForkSafeLock

log = logging.getLogger(__name__)

_KEPT = 16
"""Of the graphs beside the first, those that were made last."""
_REMEMBERED = 4096


def _served(captured: Captured) -> tuple[Domain, NDArray[np.int64], bool]:
    """The program's domain, the sizes in the ranges that it has, and whether those are all."""
    axes = declare_axes(captured, captured.program)
    domain = domain_of(captured, captured.program, axes)
    sizes = points_in(sorted({axis.size for axis in axes}, key=lambda size: size.slot)).sizes
    holds = np.ones(sizes.shape[1], bool)
    for condition in domain.conditions:
        holds &= condition.at(sizes)
    return domain, sizes[:, holds], bool(holds.all())


def needs_variants(captured: Captured) -> bool:
    """Whether the module may take sizes in its ranges at which the program does not hold."""
    if captured.module is None or not captured.ranges:
        return False
    try:
        domain, _, is_whole = _served(captured)
    except InputError:  # Only torch can evaluate one of its guards.
        return True
    independent = [axis for axis in domain.axes if axis.name.rpartition(":")[0] not in captured.linked[1:]]
    are_tied = len({axis.size for axis in independent}) < len(independent)
    return are_tied or not is_whole or bool(wrong_at_size_one(captured, or_untried=True))


def _remedy(captured: Captured, lengths: dict[str, int]) -> str:
    """For sizes that eager refuses."""
    with suppress(InputError):
        domain, served, _ = _served(captured)
        if unmet := replace(domain, conditions=multiples_served(domain.axes, served)).unmet(lengths):
            return f"it needs {unmet.text}, so {unmet.remedy}"
    return "resize the inputs"


class Variants:
    """Called as `Compiled` is. Its `plan` is the first graph's, and any state passes from each graph to the next."""

    def __init__(self, captured: Captured, original: OriginalModule, compile: Callable[[Captured], Compiled]) -> None:
        self._captured, self._original, self._compile = captured, original, compile
        self._latest = compile(captured)
        self._lock = ForkSafeLock()
        self.arguments, self.plan = self._latest.arguments, self._latest.plan
        self._graphs = [(TracedSizes(captured, or_untried=True), self._latest)]
        self._by_shapes: dict[Any, Compiled] = {}

    def reset(self) -> None:
        with self._lock:
            self._latest.reset()

    def _new_graph(self, leaves: list[Any]) -> Compiled:
        every = lengths_in(dict(zip(self.arguments.names, leaves, strict=True)))
        lengths = {f"{name}:{axis}": every[f"{name}:{axis}"] for name, axis in self._captured.ranges}
        log.info("exporting again for %s", lengths_text(lengths))
        with self._original.restored():
            try:
                variant = capture_at(self._captured, lengths)
            except InputError as error:
                if refusal := eager_refusal(self._captured, lengths):
                    raise InputError(
                        f"the model fails in eager PyTorch at {lengths_text(lengths)}: {refusal}; "
                        f"{_remedy(self._captured, lengths)}"
                    ) from error
                raise
            sizes, graph = TracedSizes(variant, or_untried=True), self._compile(variant)
        if graph.state.keys() != self._latest.state.keys():
            raise InputError(
                f"at {lengths_text(lengths)} the model changes other buffers than at the examples' sizes; "
                "use opcarve.build, whose variants share them all"
            )
        self._graphs = [self._graphs[0], (sizes, graph), *self._graphs[1:_KEPT]]
        self._by_shapes = {}
        return graph

    def graph_for(self, leaves: list[Any]) -> Compiled:
        """It has the model's present state."""
        shapes = tuple(getattr(leaf, "shape", None) for leaf in leaves)
        with self._lock:
            if (graph := self._by_shapes.get(shapes)) is None:
                fitting = (graph for sizes, graph in self._graphs if sizes.refusal(leaves) is None)
                graph = next(fitting, None) or self._new_graph(leaves)
                if len(self._by_shapes) < _REMEMBERED:
                    self._by_shapes[shapes] = graph
            if graph is not self._latest and graph.state:
                graph.verify_on_copies(leaves)
                graph.state = self._latest.state
            self._latest = graph
            return graph

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = self.arguments.leaves(args, kwargs)
        with self._lock:
            graph = self.graph_for(leaves)
            graph.arguments.has_seen_accelerator = self.arguments.has_seen_accelerator
            if graph.state:
                return graph.call_checked(leaves)
        return graph.call_checked(leaves)
