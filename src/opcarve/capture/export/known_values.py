"""This module gives Python code the value of a traced tensor, where no input's elements decide that value.

Export refuses `if self.mask[2]` as it refuses `if x.sum() > 0`. But the first follows from the weights, and
`assert (x > 0).all()` has only one way on that is not an error.
"""

import dis
import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_scalar

from opcarve.capture.eager.runs import clone_tensors
from opcarve.capture.graph.calls import is_random, op_name, written_nodes
from opcarve.common.torch_private.graphs import OpOverload, pytree
from opcarve.common.torch_private.programs import storage_of
from opcarve.common.torch_private.symbolic_sizes import depends_on_data
from opcarve.common.torch_private.tracing import stored_value, traced_node, untraced

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_SYMBOLIC_READS = {torch.Tensor.item, torch.Tensor.tolist}
"""Export can go on with a symbol for these, which is better than fixing a size to have a number."""
_VALUE_READS = {
    *_SYMBOLIC_READS,
    *(getattr(torch.Tensor, name) for name in ("__bool__", "__int__", "__index__", "__float__", "__contains__")),
    *(getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("equal", "allclose", "is_nonzero")),
}
"""These functions turn the values of tensors into a Python value."""
_BRANCHING_OPCODES = ("JUMP", "RETURN", "YIELD", "FOR_ITER")
"""An instruction with one of these in its name may leave a basic block."""


class _NotConstant(Exception):
    """The value depends on an input, on state or on chance."""


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _SYMBOLIC)


def _is_pure(node: Node) -> bool:
    is_operator = isinstance(node.target, OpOverload) and op_name(node.target).startswith(("aten::", "prims::"))
    return node.target is operator.getitem or (is_operator and not is_random(node))


def _base_name(node: Node) -> str:
    """Return the operator's name without its overload."""
    return op_name(node.target).partition(".")[0]


def _ignores_first_operand(node: Node) -> bool:
    """Return whether a call takes only the dtype or the shape of its first operand, as `zeros_like` does."""
    name = _base_name(node)
    return name.startswith("aten::new_") or (name.startswith("aten::") and name.endswith("_like"))


def _shape_read(node: Node) -> list[Any]:
    """Return the shape that such a call takes from its first operand. `new_zeros` and its like take none."""
    return list(node.meta["val"].shape) if _base_name(node).endswith("_like") else []


def _value_operands(node: Node) -> list[Node]:
    """Return the operands whose values a node needs. A size needs none, since the trace knows it."""
    if _is_size(node):
        return []
    return node.all_input_nodes[1:] if _ignores_first_operand(node) else node.all_input_nodes


def _dependencies(target: Node) -> list[Node]:
    """Return the nodes that a value is computed from, with the writes to their storage so far, in the graph's order."""
    needed = {target}
    storages = {storage_of(target.meta.get("val"))}
    dependencies = []
    for node in reversed(target.graph.nodes):
        written = {storage_of(operand.meta.get("val")) for operand in written_nodes(node)} - {None}
        if node in needed or written & storages:
            dependencies.append(node)
            operands = _value_operands(node)
            needed.update(operands)
            storages.update(storage_of(operand.meta.get("val")) for operand in operands)
    return dependencies[::-1]


def _block_raises(instructions: Iterable[dis.Instruction]) -> bool:
    """Return whether the basic block that starts with these instructions ends in a `raise`."""
    for instruction in instructions:
        if instruction.opname == "RAISE_VARARGS":
            return True
        if any(word in instruction.opname for word in _BRANCHING_OPCODES):
            break
    return False


def _passing_condition(frame: FrameType) -> bool | None:
    """If the frame is at a branch of which one side only raises, as in `assert`, return the condition of the other."""
    skipped = ("TO_BOOL", "EXTENDED_ARG")
    code = [instruction for instruction in dis.get_instructions(frame.f_code) if instruction.opname not in skipped]
    jump, *following = (instruction for instruction in code if instruction.offset >= frame.f_lasti)
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    if _block_raises(following):
        return jumps_if
    if _block_raises(instruction for instruction in code if instruction.offset >= jump.argval):
        return not jumps_if
    return None


def _calling_frame() -> FrameType | None:
    """Return the frame of the code that called a tensor's method, beyond the modes that passed the call on."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame


def _as_runtime_assertion(condition: torch.Tensor) -> bool | None:
    """Move the caller's check of a tensor into the graph, and return the outcome with which it passes.

    Return None if the caller's branch is no such check.
    """
    frame = _calling_frame()
    passing = _passing_condition(frame) if frame else None
    if frame and passing is not None:
        message = f"the values fail the check in {frame.f_code.co_qualname}, for which eager raises an error too"
        torch.ops.aten._assert_async.msg(condition.bool() == passing, message)
    return passing


def _run_nodes(nodes: Iterable[Node], values: dict[Node, Any], shapes: Mapping[Node, list[int]]) -> None:
    """Add the nodes' real results to `values`. Zeros stand in for the first operand of a node in `shapes`."""
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.get)
        if node in shapes:
            args = torch.zeros(shapes[node], dtype=node.all_input_nodes[0].meta["val"].dtype), *args[1:]
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]


class KnownValues:
    """This class computes, during one trace of a module, the values that follow from its weights and sizes alone.

    `written_storages` are those of the weights that the module is known to write to, which are no constants.
    """

    def __init__(self, module: torch.nn.Module, written_storages: Collection[object]) -> None:
        named = *module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)
        self._weights = [weight for _, weight in named]
        self._written_storages = written_storages
        self.storages_read: set[object] = set()
        """The storages of the weights on which the values so far rest."""

    def evaluate(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the result of a call that reads values, or NotImplemented for another call or an unknown value."""
        if function not in _VALUE_READS:
            return NotImplemented
        result = self._call_on_values(function, (args, kwargs), may_fix_sizes=False)
        if result is not NotImplemented or function in _SYMBOLIC_READS:
            return result
        if function is torch.Tensor.__bool__ and (passing := _as_runtime_assertion(args[0])) is not None:
            return passing
        return self._call_on_values(function, (args, kwargs), may_fix_sizes=True)

    def _call_on_values(self, function: Callable[..., Any], arguments: Any, *, may_fix_sizes: bool) -> Any:
        try:
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, lambda tensor: self._value(tensor, may_fix_sizes=may_fix_sizes), arguments
            )
        except _NotConstant:
            return NotImplemented
        with untraced():
            return function(*args, **kwargs)

    def _weight(self, node: Node) -> torch.Tensor:
        weight = stored_value(node, self._weights)
        if weight is None or storage_of(weight) in self._written_storages:
            raise _NotConstant
        return weight

    def _value(self, tensor: torch.Tensor, *, may_fix_sizes: bool) -> Any:
        """Compute a traced tensor's real value by running the part of the graph that leads to it."""
        # A tensor that the model keeps as a plain attribute enters the graph only when an operator takes it.
        target = traced_node(torch.ops.aten.alias(tensor))
        if target is None:
            raise _NotConstant
        nodes = _dependencies(target)
        sizes = {node: node.meta["val"] for node in nodes if _is_size(node)}
        weights = {node: self._weight(node) for node in nodes if node.op != "call_function" and node not in sizes}
        calls = [node for node in nodes if node not in weights and node not in sizes]
        shapes = {node: _shape_read(node) for node in nodes if _ignores_first_operand(node)}
        symbols = [size for size in pytree.tree_leaves([sizes, shapes]) if isinstance(size, _SYMBOLIC)]
        if any(map(depends_on_data, symbols)) or (symbols and not may_fix_sizes) or not all(map(_is_pure, calls)):
            raise _NotConstant
        sizes, shapes = pytree.tree_map_only(_SYMBOLIC, guard_scalar, (sizes, shapes))
        with untraced():
            writes_in_place = any(map(written_nodes, calls))
            values: dict[Node, Any] = sizes | (clone_tensors(weights) if writes_in_place else weights)
            _run_nodes(calls, values, shapes)
        self.storages_read.update(map(storage_of, weights.values()))
        return values[target]
