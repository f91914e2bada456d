"""The operators that Inductor has a lowering or a decomposition for."""

from functools import cache

from opcarve.capture.graph.calls import op_name
from opcarve.common.torch_private import inductor_lowering
from opcarve.operators.catalog.declared import Declared


@cache
def inductor() -> Declared:
    decompositions = inductor_lowering.decompositions()
    names = frozenset(map(op_name, inductor_lowering.lowered_operators()))
    return Declared(names.__contains__, decompositions, "{}", exports=False)
