"""Declares the operators that Inductor has a lowering or a decomposition for."""

from functools import cache

from opcarve.capture.graph.calls import op_name
from opcarve.common.torch_private import inductor_lowering
from opcarve.operators.catalog.declared import DeclaredSupport


@cache
def inductor_support() -> DeclaredSupport:
    """Return Inductor's support. The reason of a refusal is just the operators, which are left to a fallback."""
    decompositions = inductor_lowering.decompositions()
    lowered = frozenset(map(op_name, inductor_lowering.lowered_operators()))
    return DeclaredSupport(lowered.__contains__, decompositions, "{}", exports=False)
