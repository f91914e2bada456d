"""How torch can express one operator through others."""

from opcarve.common.records.census import Operator
from opcarve.common.records.explain import Decomposition
from opcarve.common.torch_private.decompositions import core_decompositions, every_decomposition, is_composite
from opcarve.common.torch_private.dispatcher import function_source
from opcarve.operators.catalog.declared import Declared, plain_call
from opcarve.operators.catalog.overloads import overload_named


def decomposition_of(name: str, registered: Operator) -> Decomposition | None:
    op = overload_named(name)
    if op is None:
        return None
    function = core_decompositions().get(op) or every_decomposition().get(op)
    if function is None and not is_composite(op):
        return None
    # To a target that has every other operator, this one decomposes by exactly one step.
    one_step = Declared(
        lambda other: other != name, {op: function} if function else {}, "{}", functional=False, exports=False
    )
    plain = plain_call(op)
    verdict = one_step.of_call(plain) if plain else one_step.of_operator(name)
    into = verdict.into if verdict.ok else ()
    for kernel in registered.kernels:
        if kernel.active and kernel.key == "CompositeImplicitAutograd":
            return Decomposition("composite", kernel.source, into)
    source = function_source(function) if function else None
    return Decomposition("core" if op in core_decompositions() else "optional", source, into)
