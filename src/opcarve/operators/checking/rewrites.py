"""Defines other ways to compute a call: by its decomposition, or in another dtype. None is offered untried."""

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

_SUBSTITUTE_DTYPES = {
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
_CAVEATS_OF_LOSSY_CASTS = {
    (torch.float64, torch.float32): ", at float32's precision",
    (torch.int64, torch.float64): ", exact for values below 2**53",
    (torch.int64, torch.int32): ", exact for values below 2**31",
}
_SOURCE_METADATA = ("stack_trace", "nn_module_stack", "torch_fn")


def _trace_in_place_of(node: Node, function: Callable[..., Any], decompositions: Decompositions) -> GraphModule:
    """Trace a function on the node's arguments. The graph has a placeholder for each of the node's input nodes."""

    def call(*values: Any) -> Any:
        value_of = dict(zip(node.all_input_nodes, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), value_of.get)
        return function(*args, **kwargs)

    return trace(call, [source.meta["val"] for source in node.all_input_nodes], decompositions)


@dataclass(frozen=True)
class Decompose:
    """This rewrite decomposes a call into core ATen, or one step further."""

    below_core: bool

    def __str__(self) -> str:
        return "decompose it into primitive steps" if self.below_core else "decompose it into core ATen"

    def replacement(self, node: Node) -> GraphModule:
        """Return the graph that takes the node's place."""
        assert callable(node.target)
        table = dict(core_decompositions())
        if self.below_core:
            # It goes one step only: the decompositions of simple operators end in `prims`, which few tools take.
            for part in _trace_in_place_of(node, node.target, table).graph.nodes:
                if part.target in every_decomposition() and not _is_simple(part.target):
                    table[part.target] = every_decomposition()[part.target]
            table[torch.ops.aten.var_mean.correction] = _var_mean
        return _trace_in_place_of(node, node.target, table)


def _var_mean(x: torch.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """Decompose `var_mean` into core ATen. The norms go through it, and torch takes it only to `prims`."""
    return torch.var(x, dim, correction=correction, keepdim=keepdim), torch.mean(x, dim, keepdim=keepdim)


def _is_simple(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or op.is_view


@dataclass(frozen=True)
class Cast:
    """This rewrite casts a call's `source` tensors to the `target` dtype, and its results back."""

    source: torch.dtype
    target: torch.dtype

    def __str__(self) -> str:
        name = str(self.target).removeprefix("torch.")
        return f"compute it in {name}{_CAVEATS_OF_LOSSY_CASTS.get((self.source, self.target), '')}"

    def replacement(self, node: Node) -> GraphModule:
        """Return the graph that takes the node's place."""

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.target) if tensor.dtype == self.source else tensor

        def cast_back(result: Any, original: Any) -> Any:
            return result.to(original.dtype) if isinstance(result, torch.Tensor) else result

        def call(*args: Any, **kwargs: Any) -> Any:
            assert callable(node.target)
            args, kwargs = pytree.tree_map_only(torch.Tensor, cast, (args, kwargs))
            result = node.target(*args, **kwargs)
            if isinstance(result, tuple | list):
                return tuple(map(cast_back, result, node.meta["val"]))
            return cast_back(result, node.meta["val"])

        return _trace_in_place_of(node, call, {})


Rewrite = Decompose | Cast


def candidates(node: Node) -> list[Rewrite]:
    """Return the rewrites that are worth trying on a call, the most faithful first."""
    # A rewrite could not keep the aliasing of a view or a write.
    if not isinstance(node.target, OpOverload) or written_nodes(node) or aliased_arguments(node.target):
        return []
    if is_random(node):  # Its result could not be verified.
        return []
    values = (source.meta.get("val") for source in node.all_input_nodes)
    dtypes = dict.fromkeys(value.dtype for value in values if isinstance(value, torch.Tensor))
    casts = [Cast(dtype, substitute) for dtype in dtypes for substitute in _SUBSTITUTE_DTYPES.get(dtype, ())]
    return [Decompose(below_core=False), Decompose(below_core=True), *casts]


def apply(rewrite: Rewrite, node: Node, program: ExportedProgram) -> None:
    """Replace the node in the program. What replaces it keeps its source line."""
    replacement = rewrite.replacement(node).graph
    replacement.eliminate_dead_code()
    parts = [part for part in replacement.nodes if part.op not in ("placeholder", "output")]
    changes_nothing = [part.target for part in parts] == [node.target]
    if changes_nothing or any(part.op == "get_attr" for part in parts):
        raise OpcarveError("the rewrite does not apply")
    graph = node.graph
    copies = dict(zip(replacement.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with graph.inserting_before(node):
        result: Any = graph.graph_copy(replacement, copies)
    source_metadata: dict[str, Any] = {key: node.meta[key] for key in _SOURCE_METADATA if key in node.meta}
    for part in parts:
        copies[part].meta = {"val": part.meta.get("val"), **source_metadata}
    if isinstance(result, Node):
        successors = {node: result}
    else:
        successors = {user: result[user.args[1]] for user in node.users if user.target is operator.getitem}
    for old, new in successors.items():
        old.replace_all_uses_with(new)
        if graph is program.graph:
            program.graph_signature.replace_all_uses(old.name, new.name)
    for old in dict.fromkeys([*successors, node]):
        graph.erase_node(old)
    assert graph.owning_module is not None
    graph.owning_module.recompile()
