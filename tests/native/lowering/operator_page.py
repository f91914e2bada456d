"""Print docs/operators.md from the lowerings. `make docs` runs this."""

import inspect
import sys
from collections import defaultdict

import torch

from opcarve.capture.graph.calls import op_name
from opcarve.native.frontend.decompose import decomposition_table
from opcarve.native.ir import dtypes
from opcarve.native.lowering import LOWERINGS, REWRITES
from opcarve.native.lowering.complex_numbers import operators_on_complex_numbers

INTRODUCTION = """\
# Operators

This page is generated from the lowerings by `make docs`. It lists the operators that the compiler turns into loops
itself. Others are first decomposed into these by PyTorch's own rules, and a call that depends on weights alone is
computed while building. `opcarve check MODEL -t native` gives the answer for a model;
[limits](limits.md) says what is refused and how the results are tested.
"""


def _types(allowed):
    groups = {dtypes.ALL: "all", dtypes.FLOATS: "floats", dtypes.INTEGRAL: "integers and bool"}
    return groups.get(allowed) or ", ".join(sorted(map(dtypes.name_of, allowed)))


def _names(ops):
    return ", ".join(
        f"`{name}`" for name in sorted({op_name(op).removeprefix("aten::").partition(".")[0] for op in ops})
    )


def core_operators():
    """Return the forward operators of Core ATen that the compiler can meet."""
    qualified_names = {schema.name for schema in torch._C._jit_get_all_schemas()}
    names = [name.removeprefix("aten::") for name in qualified_names if name.startswith("aten::")]
    packets = [getattr(torch.ops.aten, name) for name in names]
    overloads = [
        getattr(packet, name) for packet in packets if hasattr(packet, "overloads") for name in packet.overloads()
    ]
    forward = [op for op in overloads if torch.Tag.core in op.tags and "backward" not in op.name()]
    # Functionalisation removes the overloads that write to an argument before the compiler sees them.
    return [op for op in forward if not op._schema.is_mutable or op is torch.ops.aten.resize_.default]


def without_lowering():
    """Return the core operators with neither a lowering nor a decomposition. Sizes are read from the graph itself."""
    served = {*LOWERINGS, *operators_on_complex_numbers(), *decomposition_table()}
    return [op for op in core_operators() if op not in served and not op.name().startswith("aten::sym_")]


def page():
    families = defaultdict(lambda: defaultdict(list))
    for op, lowering in LOWERINGS.items():
        if op.namespace == "aten":
            families[inspect.getmodule(lowering.function)][_types(lowering.dtypes)].append(op)
    lines = [INTRODUCTION, "| Family | Result types | Operators |", "|---|---|---|"]
    for module in sorted(families, key=lambda module: module.__name__):
        family = module.__name__.rpartition(".")[2]
        lines += [f"| {family} | {types} | {_names(ops)} |" for types, ops in sorted(families[module].items())]
    lines += [
        "",
        "These are rewritten in terms of the above by opcarve's own rules:",
        "",
        _names(REWRITES),
        "",
        "These take or give complex numbers:",
        "",
        _names(op for op in operators_on_complex_numbers() if op.namespace == "aten"),
        "",
        "Core ATen forward operators that are refused, unless their inputs are constant:",
        "",
        _names(without_lowering()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.stdout.write(page())
