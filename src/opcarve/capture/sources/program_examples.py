"""This module finds the example inputs of a model that is already an exported program."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from opcarve.capture.eager.runs import Inputs
from opcarve.common.torch_private.graphs import pytree
from opcarve.errors import InputError

_UNKNOWN_LENGTH = 2
"""A dynamic size with no example gets this length, the least that export does not take for a fixed size."""


def saved_examples(program: ExportedProgram) -> Inputs:
    """Return the examples that were saved with a program, or seeded ones of its input types if it has none."""
    args, kwargs = program.example_inputs if program.example_inputs is not None else _seeded_examples(program)
    return tuple(args), dict(kwargs)


def in_program_order(program: ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """Return the user's examples with their keywords in the program's order, or refuse another structure."""
    _, program_kwargs = saved_examples(program)
    ordered = {key: kwargs[key] for key in program_kwargs if key in kwargs} | kwargs
    if pytree.tree_structure((args, ordered)) != program.call_spec.in_spec:
        raise InputError("the example inputs do not match the program's; give the same arguments, or none")
    return args, ordered


def _example_length(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint or _UNKNOWN_LENGTH


def _seeded_examples(program: ExportedProgram) -> Inputs:
    generator = torch.Generator().manual_seed(0)
    traced_values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    leaves: list[Any] = []
    for spec in program.graph_signature.input_specs:
        if spec.kind is not InputKind.USER_INPUT:
            continue
        traced = traced_values[spec.arg.name]
        if isinstance(spec.arg, ConstantArgument):
            leaves.append(spec.arg.value)
        elif isinstance(traced, torch.Tensor):
            noise = torch.randn([_example_length(size) for size in traced.shape], generator=generator)
            leaves.append((noise if traced.is_floating_point() else noise > 0).to(traced.dtype))
        else:
            leaves.append(_example_length(traced))
    examples: Inputs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    return examples
