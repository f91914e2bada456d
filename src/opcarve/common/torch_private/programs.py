"""Making an exported program from a graph without tracing it again, and checking inputs against one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree


def set_size_guards(program: ExportedProgram, guards: Sequence[str]) -> None:
    """A new program takes its guards from the trace that made its sizes, and those name that trace's inputs."""
    program._guards_code = list(guards)


def size_checker(program: ExportedProgram, inputs: Sequence[Node]) -> Callable[[Sequence[Any]], None]:
    """A function of the inputs' leaves that raises unless their sizes are ones that the program was traced for."""
    guards = getattr(program.module(), "_guards_fn", None) if program._guards_code else None
    nodes, ranges = list(inputs), program.range_constraints

    def check(leaves: Sequence[Any]) -> None:
        named = [((pytree.GetAttrKey(node.name),), leaf) for node, leaf in zip(nodes, leaves, strict=True)]
        _check_input_constraints_for_graph(nodes, [((pytree.SequenceKey(0), *p), v) for p, v in named], ranges)
        if guards is not None:
            guards(*leaves)

    return check


def symbols_of(value: Any) -> set[Any]:
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}


def storage_of(value: Any) -> object | None:
    """Equal for two traced tensors that share memory."""
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    return StorageWeakRef(value.untyped_storage()) if dense else None


def grad_mode_left_by(graph: GraphModule) -> bool | None:
    """Whether one of Dynamo's graphs leaves gradients on or off, or None if it never switches them."""
    switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return bool(switches[-1].args[0]) if switches else None


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write in place."""
    return 0 if tensor.is_inference() else tensor._version
