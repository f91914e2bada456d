"""torch's decompositions beyond the core set, and what it knows of symbolic sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.export import ExportedProgram

from opcarve.torch_private.graphs import OpOverload, aliased_arguments


def further_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """Every decomposition that torch has for an ATen operator that returns new tensors."""
    return {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, OpOverload) and op.namespace == "aten" and not aliased_arguments(op)
    }


def forget_derived_ranges(program: ExportedProgram) -> None:
    """Loading a `.pt2` files the range of a size such as `n + 1` among the symbols, where decomposing trips on it."""
    for node in program.graph.find_nodes(op="placeholder"):
        if environment := getattr(getattr(node.meta.get("val"), "fake_mode", None), "shape_env", None):
            for size in [each for each in environment.var_to_range if not each.is_Symbol]:
                del environment.var_to_range[size]
            return


def size_guards(program: ExportedProgram) -> list[str]:
    """What tracing assumed of the inputs' sizes, as Python conditions such as `L['x'].size()[0] % 2 == 0`."""
    return list(program._guards_code)


def example_size(size: int | torch.SymInt) -> int:
    """A size's value for the example inputs. Unlike `int`, this does not make torch assume it."""
    return size if isinstance(size, int) else int(size.node.hint or 2)
