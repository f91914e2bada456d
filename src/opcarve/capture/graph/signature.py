"""This module tells which nodes of an exported program are the caller's inputs and outputs, and which are weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node

from opcarve.capture.graph.calls import overwritten_nodes


def placeholder_specs(program: ExportedProgram) -> Iterator[tuple[Node, InputSpec]]:
    """Pair every placeholder with its entry in the program's signature."""
    return zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)


def user_inputs(program: ExportedProgram) -> list[Node]:
    """Return the placeholder of every leaf of the caller's arguments."""
    return [node for node, spec in placeholder_specs(program) if spec.kind is InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Any]:
    """Return the node, or the constant, of every leaf of the model's result."""
    pairs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]


def weights(program: ExportedProgram) -> dict[Node, Any]:
    """Return the value of every placeholder that the caller does not supply."""
    stored = {**program.constants, **program.state_dict}
    return {
        node: stored.get(spec.target or "")
        for node, spec in placeholder_specs(program)
        if spec.kind is not InputKind.USER_INPUT
    }


def changed_placeholders(program: ExportedProgram) -> set[Node]:
    """Return the inputs and weights that a call changes, in place or by returning their new values."""
    overwritten = overwritten_nodes(program.graph_module)
    returned = {spec.target for spec in program.graph_signature.output_specs}
    return {
        node
        for node, spec in placeholder_specs(program)
        if node in overwritten or (spec.target or spec.arg.name) in returned
    }


def state_of(program: ExportedProgram) -> list[torch.Tensor]:
    """Return the weights that a call changes."""
    changed = changed_placeholders(program)
    return [value for node, value in weights(program).items() if node in changed and isinstance(value, torch.Tensor)]
