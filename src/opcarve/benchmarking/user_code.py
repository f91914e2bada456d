"""This module lets a fresh process import the Python code that defines a model's custom operators."""

from __future__ import annotations

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opcarve.capture.model import Captured

_IMPORTS_FILE = "imports.txt"


def is_importable(module: str) -> bool:
    """Return whether a fresh process would find the module, as it would not a script's or a notebook's own."""
    package = module.partition(".")[0]
    # importlib's `find_spec` would look in `sys.modules` first, which a fresh process does not share.
    return package != "__main__" and any(finder.find_spec(package, None) for finder in sys.meta_path)


def save_operator_imports(captured: Captured, folder: Path) -> None:
    """List, in an artifact's folder, the modules to import before the model can run.

    A custom operator exists only once its code has run, and importing the classes of the model's layers runs it.
    """
    has_custom = any("::" in call.op and not call.op.startswith(("aten::", "prims::")) for call in captured.calls)
    modules = set()
    if has_custom and captured.module is not None:
        modules = {type(layer).__module__ for layer in captured.module.modules()}
    (folder / _IMPORTS_FILE).write_text("\n".join(sorted(filter(is_importable, modules))), encoding="utf-8")


def import_operators(folder: Path) -> None:
    """Import the modules that `save_operator_imports` listed."""
    for module in (folder / _IMPORTS_FILE).read_text(encoding="utf-8").split():
        import_module(module)
