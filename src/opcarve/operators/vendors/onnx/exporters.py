"""Wraps torch's two ONNX exporters, and ONNX's own checker."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import onnx
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opcarve.capture.eager.model import EagerModel
from opcarve.capture.graph.calls import op_name
from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.sizes import Ranges
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.onnx_registries import parsing_once
from opcarve.errors import OpcarveError
from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET
from opcarve.operators.vendors.reasons import reason_for

_SIZE_METHODS = {"aten::sym_size.int": "size", "aten::sym_numel": "numel"}


def export(program: ExportedProgram, path: Path, opset: int = DEFAULT_OPSET) -> None:
    """Write the default exporter's model. Weights past protobuf's limit go in a file beside it."""
    with parsing_once():
        converted = torch.onnx.export(program, (), opset_version=opset, verbose=False)
    assert converted is not None
    # The exporter only logs it when its version converter gives up.
    written = converted.model.opset_imports.get("")
    if written != opset:
        raise OpcarveError(f"the exporter cannot reach opset {opset}, and writes opset {written} instead")
    converted.save(path)


def export_once(program: ExportedProgram, folder: Path, opset: int) -> Path:
    """Export the one program that the folder belongs to. A repeat gives the same file or the same refusal."""
    path = folder / f"opset{opset}.onnx"
    outcome = folder / f"opset{opset}.outcome"  # It holds the refusal, and is empty after a success.
    if not outcome.exists():
        try:
            export(program, path, opset)
        except Exception as error:
            outcome.write_text(reason_for(error), encoding="utf-8")
            raise
        outcome.touch()
    if refusal := outcome.read_text(encoding="utf-8"):
        raise OpcarveError(refusal)
    return path


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _taking_traced_sizes(op: Any) -> Callable[..., Any]:
    """Return the operator as torch's public function, which unlike `torch.ops` takes a traced size, a tensor."""
    name = op.overloadpacket.__name__

    def call(*args: Any, **kwargs: Any) -> Any:
        for owner in (torch, torch.Tensor):
            with suppress(AttributeError, TypeError):
                return getattr(owner, name)(*args, **kwargs)
        return op(*args, **kwargs)

    return call


def _traceable(program: ExportedProgram) -> torch.nn.Module:
    """Return the program without what torch.export added, which the exporter would not meet in the model itself."""
    module: Any = program.module(check_guards=False)
    module.validate_inputs = False
    for node in list(module.graph.nodes):
        op = op_name(node.target) if node.op == "call_function" else ""
        if op == "aten::lift_fresh_copy":
            node.target = torch.ops.aten.clone.default
        elif op in _SIZE_METHODS:
            node.op, node.target = "call_method", _SIZE_METHODS[op]
        elif op.startswith(("aten::_assert_", "aten::sym_constrain_range")):
            module.graph.erase_node(node)
        elif op.startswith("aten::") and any(map(_is_size, node.all_input_nodes)):
            node.target = _taking_traced_sizes(node.target)
    module.recompile()
    return cast(torch.nn.Module, module)


class _Positional(torch.nn.Module):
    """This wraps a model as the legacy exporter wants it, to take tensors by position and return only tensors."""

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.module = module
        self.leaves, self.structure = pytree.tree_flatten((tuple(args), kwargs))

    def train(self, mode: bool = True) -> "_Positional":
        """Leave the model as it was captured. The exporter switches modes, which an exported program refuses."""
        return self

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = pytree.tree_leaves(self.module(*args, **kwargs))
        return tuple(torch.as_tensor(result) for result in results if isinstance(result, torch.Tensor | int | float))


def export_legacy(
    program: ExportedProgram,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    path: Path,
    opset: int = DEFAULT_OPSET,
    module: torch.nn.Module | None = None,
) -> None:
    """Write the TorchScript exporter's model, tracing `module` where there is one and the program otherwise."""
    wrapper = _Positional(_traceable(program) if module is None else module, args, kwargs)
    examples = {
        node: leaf
        for node, leaf in zip(user_inputs(program), wrapper.leaves, strict=True)
        if isinstance(leaf, torch.Tensor)
    }
    dynamic = {
        node.name: {axis: str(size) for axis, size in enumerate(node.meta["val"].shape) if not isinstance(size, int)}
        for node in examples
    }
    _write_legacy(wrapper, tuple(examples.values()), dynamic, path, opset)


def legacy_form(
    module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[torch.nn.Module, tuple[Any, ...]]:
    """Return a module and its arguments as the TorchScript exporter takes them. It does not trace a scripted one."""
    if isinstance(module, torch.jit.ScriptModule):
        script_args = (*args, kwargs) if kwargs else tuple(args)
        return module, script_args
    wrapper = _Positional(module, args, kwargs)
    return wrapper, tuple(leaf for leaf in wrapper.leaves if isinstance(leaf, torch.Tensor))


def export_legacy_module(source: EagerModel, ranges: Ranges, path: Path, opset: int) -> None:
    """Write the TorchScript exporter's model of a module that has no exported program."""
    names = [name for name, leaf in source.leaves().items() if isinstance(leaf, torch.Tensor)] if ranges else []
    dynamic = {name: {axis: f"{name}_{axis}" for ranged_name, axis in ranges if ranged_name == name} for name in names}
    _write_legacy(*legacy_form(source.module, source.args, source.kwargs), dynamic, path, opset)


def _write_legacy(
    module: torch.nn.Module, args: tuple[Any, ...], dynamic: dict[str, dict[int, str]], path: Path, opset: int
) -> None:
    """Call the TorchScript exporter. `dynamic` has the dynamic axes of each input, in the inputs' order."""
    torch.onnx.export(
        module,
        args,
        str(path),
        dynamo=False,
        opset_version=opset,
        input_names=list(dynamic),
        dynamic_axes={name: axes for name, axes in dynamic.items() if axes},
    )


def validate(path: Path) -> None:
    """Raise if the file breaks the standard, as it does when an operator is given a type that it is not defined for."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise OpcarveError(f"the exported file is invalid: {error}") from None
