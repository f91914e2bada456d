"""This module reads TorchScript and lite-interpreter files, whose loader torch 2.16 no longer exports."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.jit._serialization import jit_module_from_flatbuffer, load
from torch.jit.mobile import _export_operator_list, _load_for_lite_interpreter


def load_script(path: Path, *, flatbuffer: bool) -> Any:
    """Load a TorchScript file onto the CPU."""
    return jit_module_from_flatbuffer(path) if flatbuffer else load(path, map_location="cpu")


def nodes_in(block: Any) -> Iterator[Any]:
    """Yield the nodes of a TorchScript graph, with those inside its branches, loops and forks."""
    for node in block.nodes():
        yield node
        forked = [node.g("Subgraph")] if node.hasAttribute("Subgraph") else []
        for inner in (*node.blocks(), *forked):
            yield from nodes_in(inner)


def script_operators(path: Path, module: Any) -> list[str]:
    """Return the operators that a TorchScript file calls."""
    try:
        return list(torch.jit.export_opnames(module))
    except RuntimeError:
        # It reads them from the lite interpreter's bytecode, which cannot express a `with` block or a `fork`.
        return operators_in_code(path)


def operators_in_code(path: Path) -> list[str]:
    """Return the operators in every function and method of a TorchScript file, `__enter__` and `__exit__` included."""
    unit: Any = torch._C.CompilationUnit()
    torch._C.import_ir_module(unit, str(path), torch.device("cpu"), {}, False)  # type: ignore[call-arg]
    schemas = {node.schema() for function in unit.get_functions() for node in nodes_in(function.graph)}
    return sorted({schema.partition("(")[0] for schema in schemas} - {""})


def mobile_operators(path: Path) -> list[str]:
    """Return the operators in a file's bytecode, which the mobile optimiser may make differ from its code's."""
    return sorted(_export_operator_list(_load_for_lite_interpreter(str(path), map_location="cpu")))
