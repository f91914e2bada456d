"""This module reaches into exported programs and their tensors: guards, symbols, storages and versions."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree


def set_size_guards(program: ExportedProgram, guards: Sequence[str]) -> None:
    """Replace a program's guards. A new one has those of the trace that made its sizes, which name other inputs."""
    program._guards_code = list(guards)


def with_graph(program: ExportedProgram, graph: Graph) -> ExportedProgram:
    """Return a program that shares all but its graph with this one. The inputs and outputs must keep their names."""
    other = copy.copy(program)
    other._graph_module = GraphModule(program.graph_module, graph)
    other._graph_module.meta.update(program.graph_module.meta)
    return other


def size_checker(program: ExportedProgram, inputs: Sequence[Node]) -> Callable[[Sequence[Any]], None]:
    """Return a function of the inputs' leaves that raises unless the program was traced for their sizes."""
    guards = getattr(program.module(), "_guards_fn", None) if program._guards_code else None
    nodes = list(inputs)
    ranges = program.range_constraints
    paths: list[Any] = [(pytree.SequenceKey(0), pytree.GetAttrKey(node.name)) for node in nodes]

    def check(leaves: Sequence[Any]) -> None:
        _check_input_constraints_for_graph(nodes, list(zip(paths, leaves, strict=True)), ranges)
        if guards is not None:
            guards(*leaves)

    return check


def symbols_of(value: Any) -> set[Any]:
    """Return the symbols in a traced tensor's shape, or in a traced size."""
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}


def storage_of(value: Any) -> object | None:
    """Return a key that is equal for tensors, real or traced, that share memory, or None for any other value."""
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    return StorageWeakRef(value.untyped_storage()) if dense else None


def start_of(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tensors that begin at the same element. Unlike an address, a mapped one has it."""
    return storage_of(tensor), tensor.storage_offset() * tensor.itemsize


def grad_mode_left_by(graph: GraphModule) -> bool | None:
    """Return whether one of Dynamo's graphs leaves gradients on or off, or None if it never switches them."""
    switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return bool(switches[-1].args[0]) if switches else None


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that rises with every write in place. An inference tensor keeps none, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version
