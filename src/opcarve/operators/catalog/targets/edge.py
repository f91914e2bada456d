"""Declares the core ATen set, and the part of it that ExecuTorch's runtime has kernels for."""

from functools import cache

import torch

from opcarve.common.torch_private.decompositions import core_decompositions
from opcarve.common.torch_private.graphs import schema
from opcarve.operators.catalog.declared import DeclaredSupport
from opcarve.operators.catalog.overloads import overload_named

_EXECUTORCH_CONTROL_FLOW = ("higher_order::cond", "higher_order::map_impl", "higher_order::scan")


def is_core(op: str) -> bool:
    """Return whether a core program may hold the operator. Control flow may; the calls inside get verdicts too."""
    overload = overload_named(op)
    return op.startswith("higher_order::") or (overload is not None and torch.Tag.core in overload.tags)


@cache
def core_aten_support() -> DeclaredSupport:
    """Return the support of a backend that has exactly the core ATen set."""
    return DeclaredSupport(is_core, core_decompositions(), "outside the core ATen set: {}")


@cache
def executorch_support() -> DeclaredSupport:
    """Return the support of ExecuTorch: what passes the verifier of `to_edge` and has a kernel in the runtime."""
    from opcarve.operators.vendors.executorch.programs import decompositions, kernels, out_variant, passes_verifier

    registered = kernels()

    @cache
    def has(op: str) -> bool:
        if op in _EXECUTORCH_CONTROL_FLOW:
            return True
        overload = overload_named(op)
        if overload is not None and overload.is_view and overload not in decompositions():
            name, dot, overload_name = op.partition(".")
            overload = overload_named(f"{name}_copy{dot}{overload_name}")
        if overload is None or schema(overload).is_mutable:
            return False
        is_primitive = op in registered
        return passes_verifier(overload) and (is_primitive or out_variant(overload) in registered)

    return DeclaredSupport(has, decompositions(), "no core ATen kernel in the runtime for {}")
