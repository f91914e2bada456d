"""This module reads what torch's two ONNX exporters have registered."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import GraphModule
from torch.jit._trace import _get_trace_graph

from opcarve.common.torch_private.decompositions import Decompositions
from opcarve.common.torch_private.torchscript import nodes_in

_LEGACY = "torch.onnx._internal.torchscript_exporter"
_LEGACY_OPSETS = range(7, 21)


@cache
def _library() -> Any:
    return import_module("torch.onnx._internal._lazy_import").onnxscript_apis.get_torchlib_ops()


@contextmanager
def parsing_once() -> Iterator[None]:
    """Reuse the default exporter's library of functions, whose parsing is otherwise most of a small export."""
    from torch.onnx._internal.exporter import _registration

    with patch.object(_registration, "onnxscript_apis", SimpleNamespace(get_torchlib_ops=_library)):
        yield


@cache
def _registry(opset: int) -> Any:
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with parsing_once():
        return ONNXRegistry.from_torchlib(opset_version=opset)


def exporter_functions(opset: int) -> dict[Any, list[Callable[..., Any]]]:
    """Return the default exporter's functions, by operator or Python function."""
    return {
        overloads[0].fx_target: [
            getattr(overload.onnx_function, "func", overload.onnx_function) for overload in overloads
        ]
        for overloads in _registry(opset).functions.values()
    }


def complex_operators(opset: int) -> list[Any]:
    """Return the operators for which the default exporter has a function on complex tensors."""
    functions = _registry(opset).functions.values()
    return [overloads[0].fx_target for overloads in functions if any(overload.is_complex for overload in overloads)]


def exporter_decompositions(opset: int) -> Decompositions:
    """Return the decompositions that the default exporter applies to operators that it has no function for."""
    from torch.onnx._internal.exporter._decomp import create_onnx_friendly_decomposition_table

    return create_onnx_friendly_decomposition_table(set(exporter_functions(opset)))


def translate(module: GraphModule, opset: int) -> None:
    """Give each node of a decomposed graph to the default exporter's function for it. It raises where one refuses."""
    import onnx_ir
    from torch.onnx._internal.exporter import _core, _fx_passes

    _fx_passes.insert_type_promotion_nodes(module)
    _fx_passes.remove_assertion_nodes(module)
    model = onnx_ir.Model(onnx_ir.Graph([], [], nodes=[]), ir_version=10)
    _core._translate_fx_graph(
        module.graph, model, graph_like=model.graph, owned_graphs={}, lower="at_conversion", registry=_registry(opset)
    )


@cache
def _legacy_registry() -> Any:
    for opset in _LEGACY_OPSETS:  # Each module registers its opset's functions as it is imported.
        import_module(f"{_LEGACY}.symbolic_opset{opset}")
    return import_module(f"{_LEGACY}.registration").registry


def legacy_names() -> set[str]:
    """Return the operators that the legacy exporter has a symbolic function for, in any opset."""
    return set(_legacy_registry().all_functions())


def legacy_function(name: str, opset: int) -> Callable[..., Any] | None:
    """Return the symbolic function that the legacy exporter would call for `aten::name`, or None."""
    group = _legacy_registry().get_function_group(name)
    return group.get(opset) if group else None


def traced_nodes(module: torch.nn.Module, tensors: tuple[torch.Tensor, ...]) -> list[tuple[str, str]]:
    """Return the name and source range of every node that the legacy exporter would get, with aliases resolved."""
    if isinstance(module, torch.jit.ScriptModule):
        graph = module.inlined_graph
    else:
        graph, _ = _get_trace_graph(module, tensors, strict=False)
        torch._C._jit_pass_inline(graph)
    torch._C._jit_pass_dce(graph)
    return [(node.kind(), node.sourceRange()) for node in nodes_in(graph)]
