"""Lowers an exported program with Inductor. No C++ is compiled."""

import copy

import torch
from torch.export import ExportedProgram

from opcarve.capture.graph.calls import op_name
from opcarve.common.torch_private.inductor_lowering import fallbacks_of


def fallbacks(program: ExportedProgram) -> tuple[str, ...]:
    """Return the operators that Inductor leaves to ATen. Raise where Inductor does."""
    # The graph's own fake values keep its dynamic axes dynamic.
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    module = torch.fx.GraphModule(program.graph_module, copy.deepcopy(program.graph))
    return tuple(dict.fromkeys(map(op_name, fallbacks_of(module, inputs))))
