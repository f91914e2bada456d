"""This peer is AOTInductor with frozen weights, compiled for the number of threads that it runs with."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from opcarve.benchmarking.inputs import Input
from opcarve.benchmarking.peer import Peer, Session, Settings
from opcarve.benchmarking.user_code import import_operators, save_operator_imports

if TYPE_CHECKING:
    from opcarve.capture.model import Captured

_PACKAGE_FILE = "model.pt2"


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    """Compile the model to a package."""
    from opcarve.operators.vendors import aoti

    options = {"freezing": True, "cpp.threads": settings.threads}
    aoti.compile_package(captured.program, folder / _PACKAGE_FILE, options, (captured.args, captured.kwargs))
    save_operator_imports(captured, folder)
    return f"freezing, cpp.threads={settings.threads}"


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    """Load the package, with gradients turned off."""
    import torch

    from opcarve.operators.vendors import aoti

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    import_operators(folder)
    run = aoti.load(folder / _PACKAGE_FILE)
    return Session(partial(run, aoti.tensors([leaf.for_torch() for leaf in inputs])))


def _embedded_weight_bytes(library: Path) -> int:
    """Return the size of the weights that the model's library holds, between two symbols."""
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

    with library.open("rb") as file:
        table = ELFFile(file).get_section_by_name(".dynsym")
        assert isinstance(table, SymbolTableSection)
        start = table.get_symbol_by_name("_binary_constants_bin_start")
        end = table.get_symbol_by_name("_binary_constants_bin_end")
    return int(end[0]["st_value"] - start[0]["st_value"]) if start and end else 0


def _code_bytes(library: Path) -> int:
    is_model = library.name.endswith(".wrapper.so")
    return library.stat().st_size - (_embedded_weight_bytes(library) if is_model else 0)


PEER = Peer(
    name="aoti",
    prepare=prepare,
    load=load,
    distributions=("torch",),
    libraries=("*/torch/lib/*", "*/torch.libs/*", "*.wrapper.so"),
    library_bytes=_code_bytes,
    compiles_for_threads=True,
)
