"""Gives one call of an operator to a target's real exporter or runtime, as a user would give it a model."""

import io
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree

import opcarve
from opcarve.errors import VerificationError
from opcarve.operators.catalog import samples
from opcarve.operators.catalog.overloads import overload_named, written_arguments
from opcarve.operators.vendors.reasons import reason_for


class OneCall(torch.nn.Module):
    """This model takes the call's first `inputs` tensors as inputs, and holds the others as weights."""

    def __init__(self, op, sample, inputs=None):
        super().__init__()
        self.op, self.sample = overload_named(op), sample
        tensors = samples.filled_tensors(sample)
        self.examples = (torch.ones(2), *tensors[:inputs])
        for index, tensor in enumerate(tensors[len(self.examples) - 1 :]):
            self.register_buffer(f"weight{index}", tensor)

    def forward(self, spare, *inputs):
        arguments = samples.with_tensors(self.sample, (*inputs, *self.buffers()))
        written = written_arguments(self.op)
        arguments |= {name: pytree.tree_map_only(torch.Tensor, torch.clone, arguments.get(name)) for name in written}
        outputs = [spare + 1]
        for result in pytree.tree_leaves([samples.call(self.op, arguments), [arguments[name] for name in written]]):
            if isinstance(result, torch.Tensor):
                outputs.append(result)
            elif isinstance(result, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
                outputs.append(spare + (int(result) if isinstance(result, bool) else result))
        return tuple(outputs)


def _onnx(model, opset):
    return torch.onnx.export(model, model.examples, opset_version=int(opset or 20), verbose=False)


def _onnxruntime(model, opset):
    _onnx(model, opset)(*model.examples)


def _onnx_legacy(model, opset):
    torch.onnx.export(model, model.examples, io.BytesIO(), dynamo=False, opset_version=int(opset or 20))


def _executorch(model, _):
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    buffer = to_edge(torch.export.export(model, model.examples)).to_executorch().buffer
    program = Runtime.get().load_program(buffer)
    program.load_method("forward").execute(list(model.examples))


def _coreml(model, _):
    import coremltools

    program = torch.export.export(model, model.examples).run_decompositions({})
    coremltools.convert(program, convert_to="mlprogram", skip_model_load=True)


def _core_aten(model, _):
    graph = torch.export.export(model, model.examples).run_decompositions().graph
    for node in graph.nodes:
        op = node.args[1] if node.target is torch.ops.higher_order.with_effects else node.target
        is_operator = isinstance(op, torch._ops.OpOverload) and not op.name().startswith(
            ("aten::_assert", "aten::sym_")
        )
        if is_operator and torch.Tag.core not in op.tags:
            raise ValueError(f"{op} is outside core ATen")


def _native(model, _):
    # A build that got as far as its verification has every kernel.
    with tempfile.TemporaryDirectory() as folder, suppress(VerificationError):
        opcarve.build(model, model.examples, out=Path(folder, "build"))


def _device(name, model, _):
    model.to(name)(*(example.to(name) for example in model.examples))


def _inductor(model, _):
    torch.compile(model, fullgraph=True)(*model.examples)


TOOLS = {
    "onnx": _onnx,
    "onnxruntime": _onnxruntime,
    "onnx-legacy": _onnx_legacy,
    "executorch": _executorch,
    "coreml": _coreml,
    "core-aten": _core_aten,
    "native": _native,
    "inductor": _inductor,
    "cuda": partial(_device, "cuda"),
    "mps": partial(_device, "mps"),
}


def refusal(target, op, sample, inputs=None):
    """Return why the target's tool refuses the call, or None if it takes it."""
    name, _, argument = target.partition(":")
    try:
        with tempfile.TemporaryDirectory() as folder, patch.object(tempfile, "tempdir", folder):
            TOOLS[name](OneCall(op, sample, inputs).eval(), argument)
    except Exception as error:
        return reason_for(error)
    return None


_FROM_TENSOR = {
    "Tensor": "x",
    "int": "int(x[0])",
    "float": "float(x[0])",
    "bool": "bool(x[0])",
    "number": "x[0].item()",
    "List[int]": "[int(x[0]), int(x[1])]",
    "List[float]": "[float(x[0]), float(x[1])]",
    "List[Tensor]": "[x, x + 1]",
    "List[t]": "[x, x + 1]",
    "t": "x",
}
_TO_TENSOR = {"Tensor": "{}", "t": "{}", "List[Tensor]": "torch.stack({})", "List[t]": "torch.stack({})"}
_TO_TENSOR |= dict.fromkeys(("int", "float", "bool", "List[int]", "List[float]"), "torch.tensor({})")


def scripted(op):
    """Return a scripted module that calls one of TorchScript's own operators on values from its input, or None."""
    overload = overload_named(op)
    if overload is None or len(overload._schema.returns) != 1:
        return None
    schema = overload._schema
    try:
        required = [argument for argument in schema.arguments if not argument.has_default_value()]
        arguments = [_FROM_TENSOR[str(argument.type)] for argument in required]
        call = f"torch.ops.{schema.name.reindex('::', '.')}({', '.join(arguments)})"
        module = torch.jit.script(type("Scripted", (torch.nn.Module,), {})())
        module.define(f"def forward(self, x):\n    return {_TO_TENSOR[str(schema.returns[0].type)].format(call)}\n")
        module.forward(torch.tensor([2.0, 1.0]))
    except Exception:
        return None
    # The compiler chooses the overload, and computes a call without arguments beforehand.
    called = [node.schema().partition("(")[0] for node in module.forward.graph.nodes()]
    return module.eval() if arguments and op in called else None


def scripted_refusal(target, op):
    """Do as `refusal` does, for an operator that only a scripted model holds."""
    name, _, argument = target.partition(":")
    module, x = scripted(op), torch.tensor([2.0, 1.0])
    try:
        if name == "onnx-legacy":
            torch.onnx.export(module, (x,), io.BytesIO(), dynamo=False, opset_version=int(argument))
        else:
            import coremltools

            with tempfile.TemporaryDirectory() as folder, patch.object(tempfile, "tempdir", folder):
                coremltools.convert(module, inputs=[coremltools.TensorType(shape=x.shape)], skip_model_load=True)
    except Exception as error:
        return reason_for(error)
    return None
