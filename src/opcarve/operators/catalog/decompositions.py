"""Finds how torch can express one operator through others."""

from opcarve.common.records.census import Operator
from opcarve.common.records.explain import Decomposition
from opcarve.common.torch_private.decompositions import core_decompositions, every_decomposition, is_composite
from opcarve.common.torch_private.dispatcher import function_source
from opcarve.operators.catalog.declared import DeclaredSupport
from opcarve.operators.catalog.overloads import overload_named
from opcarve.operators.catalog.samples import default_call


def decomposition_of(name: str, registered: Operator) -> Decomposition | None:
    """Return the kind, the source and the direct parts of the operator's decomposition, or None if it has none."""
    op = overload_named(name)
    if op is None:
        return None
    function = core_decompositions().get(op) or every_decomposition().get(op)
    if function is None and not is_composite(op):
        return None
    # To a target that has every other operator, this one decomposes by exactly one step.
    one_step = DeclaredSupport(
        has=lambda part: part != name,
        decompositions={op: function} if function else {},
        missing_reason="{}",
        functionalises=False,
        exports=False,
    )
    call = default_call(op)
    verdict = one_step.call_verdict(call) if call else one_step.operator_verdict(name)
    parts = verdict.into if verdict.ok else ()
    for kernel in registered.kernels:
        if kernel.active and kernel.key == "CompositeImplicitAutograd":
            return Decomposition("composite", kernel.source, parts)
    source = function_source(function) if function else None
    return Decomposition("core" if op in core_decompositions() else "optional", source, parts)
