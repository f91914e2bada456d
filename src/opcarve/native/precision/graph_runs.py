"""Runs a decomposed graph for calibration. The graph is functional, so the model's own state never changes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.mapped import MappedTensor, multiply, multiplying_with
from opcarve.common.torch_private.programs import storage_of
from opcarve.errors import InputError, first_line
from opcarve.native.toolchain.cpus import has_fast_bfloat16
from opcarve.reference.lockstep import SteppedInterpreter
from opcarve.reference.samples import Sample

State = dict[object, Any]
"""What earlier samples wrote to the model's stored tensors, by `storage_key`."""

_VIEWS = torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default


class CalibrationInterpreter(SteppedInterpreter):
    """A CalibrationInterpreter runs branches and loops itself, and lets gradients through every node."""

    def for_body(self, body: GraphModule) -> "CalibrationInterpreter":
        """Return the interpreter for the body of a branch or a loop."""
        return CalibrationInterpreter(body)

    def _run_body(self, body: GraphModule, operands: Sequence[Any]) -> Any:
        return self.for_body(body).run(*operands)

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.target is torch.ops.higher_order.cond:
            predicate, if_true, if_false, operands = args
            return self._run_body(if_true if predicate else if_false, operands)
        if node.target is torch.ops.higher_order.while_loop:
            condition, body, carried, operands = args
            while pytree.tree_leaves(self._run_body(condition, [*carried, *operands]))[0]:
                carried = self._run_body(body, [*carried, *operands])
            return carried
        if node.target is torch.ops.aten.copy.default:  # A write to a KV cache. Only the in-place form has a gradient.
            return torch.empty_like(args[0]).copy_(args[1])
        # With gradients, attention takes another kernel, whose result has other strides than were traced.
        return args[0].reshape(args[1]) if node.target in _VIEWS else self.call_function(node.target, args, kwargs)


def _multiply_roughly(rows: torch.Tensor, weight: MappedTensor) -> torch.Tensor:
    stored = weight.stored()
    return (rows.bfloat16() @ stored).float() if stored.dtype == torch.bfloat16 else multiply(rows, weight)


def rough_products() -> AbstractContextManager[None]:
    """Return a scope in which weights that are mapped in bfloat16 are multiplied so, if this CPU is faster at that."""
    return multiplying_with(_multiply_roughly if has_fast_bfloat16() else multiply)


def storage_key(program: ExportedProgram, name: str) -> object:
    """Return what identifies a stored tensor, which other entries may know by other names."""
    tensor = program.state_dict[name] if name in program.state_dict else program.constants[name]
    return storage_of(tensor), tensor.storage_offset(), tensor.shape


def graph_arguments(program: ExportedProgram, sample: Sample, state: State) -> list[Any]:
    """Return the arguments of a program's graph: its stored tensors as they now are, and the sample's inputs."""
    stored, inputs = {**program.state_dict, **program.constants}, iter(sample.inputs.values())
    arguments = []
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.TOKEN:
            arguments.append(torch.empty(0))
        elif spec.target:
            arguments.append(state.get(storage_key(program, spec.target), stored[spec.target]))
        else:
            arguments.append(next(inputs))
    return list(pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))


def is_out_of_memory(error: Exception) -> bool:
    # torch's allocator for the CPU raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)


def calibration_failure(sample: Sample, error: Exception) -> InputError:
    """Return the refusal of a build whose calibration raised an error on a sample that the model takes."""
    if isinstance(error, InputError):
        return error
    if is_out_of_memory(error):
        remedy = "free some memory, or calibrate on smaller inputs"
        return InputError(f"calibration ran out of memory on {sample}; {remedy}")
    return InputError(f"calibration failed on {sample}: {first_line(error)}; build it with --precision float32")
