"""`file.py:factory` and `package.module:factory`."""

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
from opcarve.common.files import user_path
from opcarve.errors import InputError

ModelGraph = EagerModel | ExportedProgram
"""One graph, before export or after."""


@contextmanager
def _as_a_script(folder: Path) -> Iterator[None]:
    """User code finds its neighbours, and does not see opcarve's command line as its own."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


def _import_file(path: Path) -> ModuleType:
    parts, root = [path.stem], path.parent
    while (root / "__init__.py").is_file():
        parts, root = [root.name, *parts], root.parent
    if len(parts) > 1 and all(part.isidentifier() for part in parts):
        with _as_a_script(root), _as_a_script(path.parent):
            found = importlib.util.find_spec(".".join(parts))
            if found and found.origin == str(path):
                return importlib.import_module(found.name)
    # The file's own name lets a worker process import it, but must not displace another module.
    name = path.stem
    if not name.isidentifier() or (name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path)):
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


def _as_graph(made: object, subject: str, verb: str) -> ModelGraph:
    if isinstance(made, EagerModel | ExportedProgram):
        return made
    if isinstance(made, tuple | list) and len(made) in (2, 3) and isinstance(made[0], torch.nn.Module):
        args, kwargs = made[1], made[2] if len(made) == 3 else {}
        if isinstance(args, tuple | list | torch.Tensor) and isinstance(kwargs, Mapping):
            return EagerModel(made[0], (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs))
    kinds = f"({', '.join(type(each).__name__ for each in made)})" if isinstance(made, tuple) else type(made).__name__
    raise InputError(f"{subject} {kinds}; {verb} (module, args), (module, args, kwargs) or an ExportedProgram")


def as_entries(made: Mapping[Any, object]) -> dict[str, ModelGraph]:
    if not made:
        raise InputError("the dict of entries is empty; give at least one, like {'encode': (module, args)}")
    if unnamed := [name for name in made if not isinstance(name, str)]:
        raise InputError(f"the entry name {unnamed[0]!r} is not a string; call it 'entry_{unnamed[0]}', for example")
    return {name: _as_graph(each, f"the entry {name} is", "give") for name, each in made.items()}


def call_factory(where: str, name: str) -> ModelGraph | dict[str, ModelGraph]:
    module = import_user_module(where)
    factory = getattr(module, name, None)
    if not callable(factory):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__globals__ is vars(module)
        ]
        remedy = f"choose from {', '.join(own)}" if own else "define one that returns (module, args)"
        raise InputError(f"{where} has no factory {name!r}; {remedy}")
    try:
        with _as_a_script(Path.cwd()):
            made = factory()
    except (Exception, SystemExit) as error:
        remedy = _remedy(error, "it must run with no arguments")
        raise InputError(f"the factory {where}:{name} raised {failure(error)}; {remedy}") from error
    if isinstance(made, Mapping):
        return as_entries(made)
    return _as_graph(made, f"the factory {where}:{name} returned", "return")
