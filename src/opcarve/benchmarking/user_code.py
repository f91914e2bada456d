"""The part of a model that is Python code, which a fresh process has to import."""

from __future__ import annotations

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opcarve.capture.model import Captured

_FILE = "imports.txt"


def importable(module: str) -> bool:
    """Whether a fresh process would find the module: a script's or a notebook's own is not found."""
    package = module.partition(".")[0]
    return package != "__main__" and any(finder.find_spec(package, None) for finder in sys.meta_path)


def note_operators(captured: Captured, folder: Path) -> None:
    """Custom operators exist only once their code has run, and importing the model's classes runs it."""
    custom = any("::" in call.op and not call.op.startswith(("aten::", "prims::")) for call in captured.calls)
    layers = captured.module.modules() if custom and captured.module is not None else ()
    modules = sorted(filter(importable, {type(layer).__module__ for layer in layers}))
    (folder / _FILE).write_text("\n".join(modules), encoding="utf-8")


def import_operators(folder: Path) -> None:
    for module in (folder / _FILE).read_text(encoding="utf-8").split():
        import_module(module)
