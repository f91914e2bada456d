"""This module exposes Inductor's registries, and runs its pipeline up to the point where it would write C++."""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor import config, ir, lowering
from torch._inductor.compile_fx import compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch.fx import GraphModule

from opcarve.common.torch_private.decompositions import Decompositions


class _Lowered(BaseException):
    """This carries the lowered graph out. It is no Exception, so that Inductor neither wraps it nor reports it."""

    def __init__(self, graph: GraphLowering) -> None:
        self.graph = graph


def _stop(graph: GraphLowering) -> None:
    raise _Lowered(graph)


def decompositions() -> Decompositions:
    """Return the decompositions that Inductor applies before it lowers."""
    return select_decomp_table()


def lowered_operators() -> set[Any]:
    """Return the operators with a lowering of their own. A fallback is registered as a lowering too."""
    return set(lowering.lowerings) - set(lowering.fallbacks)


def fallbacks_of(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Lower a graph, and return the operators that were left to ATen."""
    uncached = config.patch(force_disable_caches=True, compile_threads=1)
    try:
        with torch.no_grad(), uncached, patch.object(GraphLowering, "compile_to_module", _stop):
            compile_fx(module, inputs)
    except _Lowered as lowered:
        return [kernel.op_overload for kernel in lowered.graph.operations if isinstance(kernel, ir.FallbackKernel)]
    return []  # A graph with nothing to compute is never compiled.
