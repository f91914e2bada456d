"""What torch's two ONNX exporters have registered."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from opcarve.torch_private.decompositions import Decompositions

_LEGACY = "torch.onnx._internal.torchscript_exporter"


@cache
def _library() -> Any:
    return import_module("torch.onnx._internal._lazy_import").onnxscript_apis.get_torchlib_ops()


@contextmanager
def parsing_once() -> Iterator[None]:
    """The default exporter parses its library of functions anew for each model, which is most of a small export."""
    from torch.onnx._internal.exporter import _registration

    with patch.object(_registration, "onnxscript_apis", SimpleNamespace(get_torchlib_ops=_library)):
        yield


@cache
def _registry(opset: int) -> Any:
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with parsing_once():
        return ONNXRegistry.from_torchlib(opset_version=opset)


def exporter_functions(opset: int) -> dict[Any, list[Callable[..., Any]]]:
    """The default exporter's functions, by operator or Python function."""
    return {
        found[0].fx_target: [getattr(each.onnx_function, "func", each.onnx_function) for each in found]
        for found in _registry(opset).functions.values()
    }


def complex_operators(opset: int) -> list[Any]:
    """Those for which the default exporter has a function on complex tensors."""
    functions = _registry(opset).functions.values()
    return [found[0].fx_target for found in functions if any(each.is_complex for each in found)]


def exporter_decompositions(opset: int) -> Decompositions:
    from torch.onnx._internal.exporter._decomp import create_onnx_friendly_decomposition_table

    return create_onnx_friendly_decomposition_table(set(exporter_functions(opset)))


@cache
def _legacy_registry() -> Any:
    for opset in range(7, 21):  # Each module registers its opset's functions as it is imported.
        import_module(f"{_LEGACY}.symbolic_opset{opset}")
    return import_module(f"{_LEGACY}.registration").registry


def legacy_names() -> set[str]:
    return set(_legacy_registry().all_functions())


def legacy_function(name: str, opset: int) -> Callable[..., Any] | None:
    """The symbolic function that the legacy exporter would call for `aten::name`."""
    group = _legacy_registry().get_function_group(name)
    return group.get(opset) if group else None
