"""Other ways to compute a call: by its decomposition, or in another dtype. None is offered before it was tried."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg

from opcarve.capture.graph.calls import is_random, written_nodes
from opcarve.common.torch_private.decompositions import Decompositions, core_decompositions, every_decomposition, trace
from opcarve.common.torch_private.graphs import OpOverload, aliased_arguments, pytree
from opcarve.errors import OpcarveError

_OTHER_DTYPES = {
    torch.float64: (torch.float32,),
    torch.float32: (torch.float64,),
    torch.float16: (torch.float32,),
    torch.bfloat16: (torch.float32,),
    torch.int64: (torch.float64, torch.int32),
    torch.int32: (torch.int64, torch.float64),
    torch.int16: (torch.int32, torch.float32),
    torch.int8: (torch.int32, torch.float32),
    torch.uint8: (torch.int32, torch.float32),
    torch.bool: (torch.int32, torch.float32),
}
_LOSSES = {
    (torch.float64, torch.float32): ", at float32's precision",
    (torch.int64, torch.float64): ", exact for values below 2**53",
    (torch.int64, torch.int32): ", exact for values below 2**31",
}


def _traced(node: Node, function: Callable[..., Any], decompositions: Decompositions) -> GraphModule:
    def call(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(node.all_input_nodes, values, strict=True)).get)
        return function(*args, **kwargs)

    return trace(call, [source.meta["val"] for source in node.all_input_nodes], decompositions)


@dataclass(frozen=True)
class Decompose:
    below_core: bool

    def __str__(self) -> str:
        return "decompose it into primitive steps" if self.below_core else "decompose it into core ATen"

    def replacement(self, node: Node) -> GraphModule:
        assert callable(node.target)
        table = dict(core_decompositions())
        if self.below_core:
            # One level only: the decompositions of simple operators end in `prims`, which few tools take.
            for step in _traced(node, node.target, table).graph.nodes:
                if step.target in every_decomposition() and not _is_simple(step.target):
                    table[step.target] = every_decomposition()[step.target]
            table[torch.ops.aten.var_mean.correction] = _var_mean
        return _traced(node, node.target, table)


def _var_mean(x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """The norms decompose through this, which is outside the core set and which torch takes only to `prims`."""
    return torch.var(x, dim, correction=correction, keepdim=keepdim), torch.mean(x, dim, keepdim=keepdim)


def _is_simple(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or op.is_view


@dataclass(frozen=True)
class Cast:
    source: torch.dtype
    target: torch.dtype

    def __str__(self) -> str:
        name = str(self.target).removeprefix("torch.")
        return f"compute it in {name}{_LOSSES.get((self.source, self.target), '')}"

    def replacement(self, node: Node) -> GraphModule:
        def widen(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.target) if tensor.dtype == self.source else tensor

        def restore(result: Any, original: Any) -> Any:
            return result.to(original.dtype) if isinstance(result, torch.Tensor) else result

        def call(*args: Any, **kwargs: Any) -> Any:
            assert callable(node.target)
            args, kwargs = pytree.tree_map_only(torch.Tensor, widen, (args, kwargs))
            result, original = node.target(*args, **kwargs), node.meta["val"]
            return (
                tuple(map(restore, result, original)) if isinstance(result, tuple | list) else restore(result, original)
            )

        return _traced(node, call, {})


Rewrite = Decompose | Cast


def candidates(node: Node) -> list[Rewrite]:
    """What is worth trying, the most faithful first. A rewrite could not keep a view's or a write's aliasing."""
    if not isinstance(node.target, OpOverload) or written_nodes(node) or aliased_arguments(node.target):
        return []
    if is_random(node):  # Its result could not be verified.
        return []
    values = (source.meta.get("val") for source in node.all_input_nodes)
    dtypes = dict.fromkeys(value.dtype for value in values if isinstance(value, torch.Tensor))
    casts = [Cast(dtype, other) for dtype in dtypes for other in _OTHER_DTYPES.get(dtype, ())]
    return [Decompose(below_core=False), Decompose(below_core=True), *casts]


def apply(rewrite: Rewrite, node: Node, program: ExportedProgram) -> None:
    """Replace the node in place. What replaces it keeps its source line."""
    replacement, graph = rewrite.replacement(node).graph, node.graph
    replacement.eliminate_dead_code()
    steps = [step for step in replacement.nodes if step.op not in ("placeholder", "output")]
    if any(step.op == "get_attr" for step in steps) or [step.target for step in steps] == [node.target]:
        raise OpcarveError("the rewrite does not apply")
    copies = dict(zip(replacement.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with graph.inserting_before(node):
        result: Any = graph.graph_copy(replacement, copies)
    origin: dict[str, Any] = {
        key: node.meta[key] for key in ("stack_trace", "nn_module_stack", "torch_fn") if key in node.meta
    }
    for step in steps:
        copies[step].meta = {"val": step.meta.get("val"), **origin}
    if isinstance(result, Node):
        replaced = {node: result}
    else:
        replaced = {user: result[user.args[1]] for user in node.users if user.target is operator.getitem}
    for old, new in replaced.items():
        old.replace_all_uses_with(new)
        if graph is program.graph:
            program.graph_signature.replace_all_uses(old.name, new.name)
    for old in dict.fromkeys([*replaced, node]):
        graph.erase_node(old)
    assert graph.owning_module is not None
    graph.owning_module.recompile()
