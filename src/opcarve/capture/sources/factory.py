"""This module imports and calls the user's factory, given as `file.py:factory` or `package.module:factory`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.failures import failure
from opcarve.capture.eager.model import EagerModel
from opcarve.common.paths import user_path
from opcarve.errors import InputError

ModelGraph = EagerModel | ExportedProgram
"""This is one graph of a model, before export or after."""


@contextmanager
def _as_a_script(folder: Path) -> Iterator[None]:
    """Let the user's code import its neighbours, and hide opcarve's command line from it."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


def _import_from_package(path: Path) -> ModuleType | None:
    """Import a file by its dotted name, so that its relative imports work. Return None if it is in no package."""
    parts = [path.stem]
    root = path.parent
    while (root / "__init__.py").is_file():
        parts.insert(0, root.name)
        root = root.parent
    if len(parts) == 1 or not all(part.isidentifier() for part in parts):
        return None
    with _as_a_script(root), _as_a_script(path.parent):
        spec = importlib.util.find_spec(".".join(parts))
        return importlib.import_module(spec.name) if spec and spec.origin == str(path) else None


def _import_file(path: Path) -> ModuleType:
    if module := _import_from_package(path):
        return module
    # The file's own name lets a worker process import it, but must not displace another module.
    name = path.stem
    is_taken = name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path)
    if is_taken or not name.isidentifier():
        name = f"_opcarve_model_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    with _as_a_script(path.parent):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _remedy(error: BaseException, otherwise: str) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"install the package that provides {error.name} in the environment of {sys.executable}"
    return otherwise


def import_user_module(where: str) -> ModuleType:
    """Import a file or a dotted name, and turn whatever it raises into one message."""
    if where.endswith(".py") and not user_path(where).is_file():
        raise InputError(f"{where} does not exist; check the path")
    try:
        if where.endswith(".py"):
            return _import_file(user_path(where).resolve())
        with _as_a_script(Path.cwd()):
            return importlib.import_module(where)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module {where}; install it, or give a file as file.py:factory") from error
        remedy = _remedy(error, "make it import on its own")
        raise InputError(f"importing {where} raised {failure(error)}; {remedy}") from error


def _as_graph(value: object, subject: str, verb: str) -> ModelGraph:
    """Return a factory's result or an entry as a graph. `subject` and `verb` word the refusal of anything else."""
    if isinstance(value, EagerModel | ExportedProgram):
        return value
    if isinstance(value, tuple | list) and len(value) in (2, 3) and isinstance(value[0], torch.nn.Module):
        module, args = value[:2]
        kwargs = value[2] if len(value) == 3 else {}
        if isinstance(args, tuple | list | torch.Tensor) and isinstance(kwargs, Mapping):
            return EagerModel(module, (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs))
    kinds = type(value).__name__
    if isinstance(value, tuple):
        kinds = f"({', '.join(type(item).__name__ for item in value)})"
    raise InputError(f"{subject} {kinds}; {verb} (module, args), (module, args, kwargs) or an ExportedProgram")


def as_entries(entries: Mapping[Any, object]) -> dict[str, ModelGraph]:
    """Check the user's dict of entries, and return its values as graphs."""
    if not entries:
        raise InputError("the dict of entries is empty; give at least one, like {'encode': (module, args)}")
    if unnamed := [name for name in entries if not isinstance(name, str)]:
        raise InputError(f"the entry name {unnamed[0]!r} is not a string; call it 'entry_{unnamed[0]}', for example")
    return {name: _as_graph(value, f"the entry {name} is", "give") for name, value in entries.items()}


def call_factory(where: str, name: str) -> ModelGraph | dict[str, ModelGraph]:
    """Call the function `name` in a file or module, and return the graph or the entries that it gives."""
    module = import_user_module(where)
    factory = getattr(module, name, None)
    if not callable(factory):
        functions = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__globals__ is vars(module)
        ]
        remedy = f"choose from {', '.join(functions)}" if functions else "define one that returns (module, args)"
        raise InputError(f"{where} has no factory {name!r}; {remedy}")
    try:
        with _as_a_script(Path.cwd()):
            value = factory()
    except (Exception, SystemExit) as error:
        remedy = _remedy(error, "it must run with no arguments")
        raise InputError(f"the factory {where}:{name} raised {failure(error)}; {remedy}") from error
    if isinstance(value, Mapping):
        return as_entries(value)
    return _as_graph(value, f"the factory {where}:{name} returned", "return")
