"""Answers for Python code that asks a traced tensor for its value, where no input's elements decide the answer.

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
_TRUTH = torch.Tensor.__bool__
_SYMBOLIC_ANSWERS = {torch.Tensor.item, torch.Tensor.tolist}
"""Export can go on with a symbol for these, which is better than fixing a size to have a number."""
_QUESTIONS = {
    _TRUTH,
    *_SYMBOLIC_ANSWERS,
    *(getattr(torch.Tensor, name) for name in ("__int__", "__index__", "__float__", "__contains__")),
    *(getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("equal", "allclose", "is_nonzero")),
}
_LEAVING = ("JUMP", "RETURN", "YIELD", "FOR_ITER")
"""An instruction with one of these in its name may leave a straight run of code."""


class _Unknown(Exception):
    """The value depends on an input, on state or on chance."""


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _SYMBOLIC)


def _is_pure(node: Node) -> bool:
    is_operator = isinstance(node.target, OpOverload) and op_name(node.target).startswith(("aten::", "prims::"))
    return node.target is operator.getitem or (is_operator and not is_random(node))


def _reads_only_shape(node: Node) -> bool:
    name = op_name(node.target).partition(".")[0]
    return name.startswith("aten::new_") or (name.startswith("aten::") and name.endswith("_like"))


def _shape_read(node: Node) -> list[Any]:
    return list(node.meta["val"].shape) if op_name(node.target).partition(".")[0].endswith("_like") else []


def _needed_for(wanted: Node) -> list[Node]:
    """The nodes that a value is computed from, with the writes to their memory so far, in the graph's order."""
    needed, memories, found = {wanted}, {storage_of(wanted.meta.get("val"))}, []
    for node in reversed(wanted.graph.nodes):
        written = {storage_of(target.meta.get("val")) for target in written_nodes(node)} - {None}
        if node in needed or written & memories:
            found.append(node)
            sources = [] if _is_size(node) else node.all_input_nodes[1 if _reads_only_shape(node) else 0 :]
            needed.update(sources)
            memories.update(storage_of(source.meta.get("val")) for source in sources)
    return found[::-1]


def _raises_at_once(instructions: Iterable[dis.Instruction]) -> bool:
    for instruction in instructions:
        if instruction.opname == "RAISE_VARARGS":
            return True
        if any(word in instruction.opname for word in _LEAVING):
            break
    return False


def _truth_that_goes_on(frame: FrameType) -> bool | None:
    """If the frame is at a branch of which one side only raises, as an `assert` is, the truth that takes the other."""
    code = [step for step in dis.get_instructions(frame.f_code) if step.opname not in ("TO_BOOL", "EXTENDED_ARG")]
    jump, *following = (step for step in code if step.offset >= frame.f_lasti)
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    if _raises_at_once(following):
        return jumps_if
    return not jumps_if if _raises_at_once(step for step in code if step.offset >= jump.argval) else None


def _asking_frame() -> FrameType | None:
    """The frame of the code that called a tensor's method, beyond the modes that passed the call on."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame


def _failed_check(frame: FrameType) -> str:
    return f"the values fail the check in {frame.f_code.co_qualname}, for which eager raises an error too"


class KnownValues:
    """For one trace of a module. `changing` has the memory of the weights that its calls are known to write to."""

    def __init__(self, module: torch.nn.Module, changing: Collection[object]) -> None:
        named = *module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)
        self._weights, self._changing = [weight for _, weight in named], changing
        self.read: set[object] = set()
        """The memory of the weights on which answers rest."""

    def _weight(self, node: Node) -> torch.Tensor:
        weight = stored_value(node, self._weights)
        if weight is None or storage_of(weight) in self._changing:
            raise _Unknown
        return weight

    def _value(self, tensor: torch.Tensor, *, may_fix_sizes: bool) -> Any:
        # A tensor that the model keeps as a plain attribute enters the graph only when an operator takes it.
        wanted = traced_node(torch.ops.aten.alias(tensor))
        if wanted is None:
            raise _Unknown
        nodes = _needed_for(wanted)
        weights = {node: self._weight(node) for node in nodes if node.op != "call_function" and not _is_size(node)}
        sizes = {node: node.meta["val"] for node in nodes if _is_size(node)}
        shapes = {node: _shape_read(node) for node in nodes if _reads_only_shape(node)}
        symbolic = [size for size in pytree.tree_leaves([sizes, shapes]) if isinstance(size, _SYMBOLIC)]
        computed = [node for node in nodes if node not in weights and node not in sizes]
        if any(map(depends_on_data, symbolic)) or (symbolic and not may_fix_sizes) or not all(map(_is_pure, computed)):
            raise _Unknown
        sizes, shapes = pytree.tree_map_only(_SYMBOLIC, guard_scalar, (sizes, shapes))
        with untraced():
            values: dict[Node, Any] = sizes | (clone_tensors(weights) if any(map(written_nodes, computed)) else weights)
            for node in computed:
                args, kwargs = map_arg((node.args, node.kwargs), values.get)
                if node in shapes:
                    args = torch.zeros(shapes[node], dtype=node.all_input_nodes[0].meta["val"].dtype), *args[1:]
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        self.read.update(map(storage_of, weights.values()))
        return values[wanted]

    def _evaluate(self, question: Callable[..., Any], arguments: Any, *, may_fix_sizes: bool) -> Any:
        try:
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, lambda tensor: self._value(tensor, may_fix_sizes=may_fix_sizes), arguments
            )
        except _Unknown:
            return NotImplemented
        with untraced():
            return question(*args, **kwargs)

    def answer(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of a call that asks for a value, or NotImplemented if it is another call or has no answer."""
        if function not in _QUESTIONS:
            return NotImplemented
        if (known := self._evaluate(function, (args, kwargs), may_fix_sizes=False)) is not NotImplemented:
            return known
        if function is _TRUTH and (frame := _asking_frame()) and (truth := _truth_that_goes_on(frame)) is not None:
            torch.ops.aten._assert_async.msg(args[0].bool() == truth, _failed_check(frame))
            return truth
        if function in _SYMBOLIC_ANSWERS:
            return NotImplemented
        return self._evaluate(function, (args, kwargs), may_fix_sizes=True)
