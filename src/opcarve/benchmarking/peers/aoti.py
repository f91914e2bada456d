"""AOTInductor with frozen weights, compiled for the number of threads that it runs with."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from opcarve.benchmarking.inputs import Input
from opcarve.benchmarking.peer import Peer, Session, Settings
from opcarve.benchmarking.user_code import import_operators, note_operators

if TYPE_CHECKING:
    from opcarve.capture.model import Captured


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    from opcarve.operators.vendors import aoti

    options = {"freezing": True, "cpp.threads": settings.threads}
    aoti.compile_package(captured.program, folder / "model.pt2", options, (captured.args, captured.kwargs))
    note_operators(captured, folder)
    return f"freezing, cpp.threads={settings.threads}"


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    import torch

    from opcarve.operators.vendors import aoti

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    import_operators(folder)
    return Session(partial(aoti.load(folder / "model.pt2"), aoti.tensors([each.for_torch() for each in inputs])))


def _without_weights(path: Path) -> int:
    """The model's library holds its weights, between two symbols."""
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

    weights = 0
    if path.name.endswith(".wrapper.so"):
        with path.open("rb") as file:
            table = ELFFile(file).get_section_by_name(".dynsym")
            assert isinstance(table, SymbolTableSection)
            start, end = (table.get_symbol_by_name(f"_binary_constants_bin_{edge}") for edge in ("start", "end"))
            weights = end[0]["st_value"] - start[0]["st_value"] if start and end else 0
    return path.stat().st_size - weights


PEER = Peer(
    name="aoti",
    prepare=prepare,
    load=load,
    distributions=("torch",),
    libraries=("*/torch/lib/*", "*/torch.libs/*", "*.wrapper.so"),
    library_bytes=_without_weights,
    compiles_for_threads=True,
)
