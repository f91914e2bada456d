"""Which nodes of an exported program are the caller's inputs and outputs, and what its weights hold."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from opcarve.capture.graph.calls import overwritten_nodes


def user_inputs(program: ExportedProgram) -> list[Node]:
    """One placeholder for each leaf of the caller's arguments."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Any]:
    """One node, or one constant, for each leaf of the model's result."""
    pairs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is OutputKind.USER_OUTPUT]


def weights(program: ExportedProgram) -> dict[Node, Any]:
    """The value of every placeholder that the caller does not supply."""
    stored = {**program.constants, **program.state_dict}
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return {node: stored.get(spec.target or "") for node, spec in pairs if spec.kind is not InputKind.USER_INPUT}


def changed_placeholders(program: ExportedProgram) -> set[Node]:
    """The inputs and weights that a call changes, in place or by returning their new values."""
    overwritten = overwritten_nodes(program.graph_module)
    returned = {spec.target for spec in program.graph_signature.output_specs}
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return {node for node, spec in pairs if node in overwritten or (spec.target or spec.arg.name) in returned}


def state_of(program: ExportedProgram) -> list[torch.Tensor]:
    """The weights that a call changes."""
    changed = changed_placeholders(program)
    return [value for node, value in weights(program).items() if node in changed and isinstance(value, torch.Tensor)]
