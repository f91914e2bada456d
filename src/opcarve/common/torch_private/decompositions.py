"""This module exposes torch's decomposition tables, and traces one call through them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _is_preservable_cia_op, _special_op_to_preserve_cia
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import exported_program
from torch.export._trace import _ignore_backend_decomps
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from opcarve.common.torch_private.graphs import OpOverload, aliased_arguments
from opcarve.common.torch_private.tracing import exporting

Decompositions = Mapping[Any, Callable[..., Any]]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@cache
def core_decompositions() -> Decompositions:
    """Return the table that decomposes a program to the Core ATen operators."""
    return torch.export.default_decompositions().materialize()


def every_decomposition() -> Decompositions:
    """Return all the decompositions that torch has, some of them down to `prims`."""
    return decomposition_table


def further_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """Return every decomposition that torch has for an ATen operator that returns new tensors."""
    return {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, OpOverload) and op.namespace == "aten" and not aliased_arguments(op)
    }


def is_dispatched(op: OpOverload) -> bool:
    """Return whether the dispatcher has an operator. Some exist only in TorchScript's interpreter."""
    return torch._C._dispatch_has_kernel(op.name())


def is_composite(op: OpOverload) -> bool:
    """Return whether an operator is defined by other operators on every backend."""
    return _COMPOSITE in op.py_kernels or (is_dispatched(op) and op.has_kernel_for_dispatch_key(_COMPOSITE))


@cache
def fake_mode() -> FakeTensorMode:
    """Return the process's mode for making fake tensors outside any trace."""
    return FakeTensorMode(shape_env=ShapeEnv())


def trace(function: Callable[..., Any], fakes: Sequence[Any], decompositions: Decompositions) -> GraphModule:
    """Return the graph that a function becomes on fake values, whose symbolic sizes stay symbolic."""
    mode = detect_fake_mode(fakes) or fake_mode()
    with torch.no_grad(), mode, enable_python_dispatcher(), ExitStack() as stack:
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        return make_fx(function, decomposition_table=decompositions)(*fakes)


def functionalised(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function as export traces it, with a new tensor in place of every write to an old one."""
    return dispatch_functionalize(function, FunctionalTensorMode(export=True, _allow_token_discovery=True))


def can_stay_whole(op: OpOverload) -> bool:
    """Return whether export leaves a composite operator as it is, unless a table of decompositions has it."""
    return bool(_is_preservable_cia_op(op))


def split_as_export_does(decompositions: Decompositions) -> tuple[Decompositions, Decompositions]:
    """Split a table into its overrides of composite operators, less those that change nothing, and the rest."""
    overrides, rest = exported_program._split_decomp_table_to_cia_and_python_decomp(dict(decompositions))
    changing = {op: function for op, function in overrides.items() if not _is_own_kernel(op, function)}
    # Export also leaves whole an ATen operator that is composite only in Python, whatever the table says.
    return changing | dict.fromkeys(filter(_is_composite_only_in_python, overrides), _special_op_to_preserve_cia), rest


def _is_own_kernel(op: Any, function: Callable[..., Any]) -> bool:
    return function is op.py_kernels.get(_COMPOSITE) or getattr(function, "keywords", {}).get("kernel") is op


def _is_composite_only_in_python(op: Any) -> bool:
    return op.namespace == "aten" and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


@contextmanager
def overriding_composites(overrides: Decompositions) -> Iterator[None]:
    """Decompose composite operators as export does, which also keeps them from choosing oneDNN's kernels."""
    with exporting, _ignore_backend_decomps(), exported_program._override_composite_implicit_decomp(overrides):
        yield
