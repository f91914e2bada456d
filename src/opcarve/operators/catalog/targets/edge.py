"""The core ATen set, and the part of it that ExecuTorch's runtime has kernels for."""

from functools import cache

import torch

from opcarve.common.torch_private.decompositions import core_decompositions
from opcarve.common.torch_private.graphs import schema
from opcarve.operators.catalog.declared import Declared
from opcarve.operators.catalog.overloads import overload_named


def is_core(op: str) -> bool:
    """Control flow is allowed in a core program; the calls inside it are judged on their own."""
    found = overload_named(op)
    return op.startswith("higher_order::") or (found is not None and torch.Tag.core in found.tags)


@cache
def core_aten() -> Declared:
    return Declared(is_core, core_decompositions(), "outside the core ATen set: {}")


@cache
def executorch() -> Declared:
    from opcarve.operators.vendors.executorch.programs import decompositions, kernels, out_variant, passes_verifier

    registered = kernels()

    @cache
    def has(op: str) -> bool:
        if op in ("higher_order::cond", "higher_order::map_impl", "higher_order::scan"):
            return True
        name, dot, overload = op.partition(".")
        found = overload_named(op)
        if found is not None and found.is_view and found not in decompositions():
            found = overload_named(f"{name}_copy{dot}{overload}")
        if found is None or schema(found).is_mutable:
            return False
        is_primitive = op in registered
        return passes_verifier(found) and (is_primitive or out_variant(found) in registered)

    return Declared(has, decompositions(), "no core ATen kernel in the runtime for {}")
