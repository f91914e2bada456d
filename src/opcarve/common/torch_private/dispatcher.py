"""This module parses the dispatcher's own dumps. Walking the DispatchKey enum would miss the keys that it lacks."""

import inspect
import re
import sys
from functools import cache
from pathlib import PurePath
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS

from opcarve.common.records.census import Kernel, Operator
from opcarve.common.records.explain import Dispatch, Route

_KERNEL = re.compile(r"^(\w+)(?:\[alias\])?( \(inactive\))?: (.*?) :: .*\[ (fallthrough )?[a-z ]*\]$", re.MULTILINE)
_COMPUTED = re.compile(r"^(\w+): (fallthrough )?(.*) \[([a-z ]+)\]$", re.MULTILINE)
_REGISTERED_AT = re.compile(r"registered at (.*):(\d+)")
_PYTHON_FILE = re.compile(r"\.(?:py[cwx]?|ipynb)$|^<.*>$|^/dev/null$")
_TORCH_SOURCE = re.compile(r"/((?:build/)?aten/src/.*|torch/csrc/.*)")
_CUSTOM_OP_WRAPPER = "torch/_library/custom_ops.py:"
_ROUTES: dict[str, Route] = {
    "kernel": "kernel",
    "math kernel": "composite",
    "default backend kernel": "composite",
    "nested kernel": "composite",
    "batched kernel": "composite",
    "autograd kernel": "autograd",
    "backend fallback": "fallback",
    "ambiguous autogradother": "error",
}


def portable_path(file: str) -> str:
    """Return a source file as its package names it, with nothing of the machine that built or installed it."""
    file = file.replace("\\", "/")
    if installed := re.match(r".*/(?:site|dist)-packages/(.*)", file):
        return installed[1]
    if built := _TORCH_SOURCE.search(file):
        return built[1]
    path = PurePath(file)
    for depth in range(1, len(path.parts)):
        package = sys.modules.get(path.parts[-depth - 1])
        if str(path.parents[depth - 1]) in getattr(package, "__path__", ()):
            return "/".join(path.parts[-depth - 1 :])
    return path.name


def function_source(function: Any) -> str | None:
    """Return the portable `FILE:LINE` of a Python function, or None for one that has no code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{portable_path(code.co_filename)}:{code.co_firstlineno}" if code else None


@cache
def _registered_at(debug: str) -> tuple[str | None, bool]:
    """Return the source that a debug line names, and whether that is Python."""
    match = _REGISTERED_AT.fullmatch(debug)
    if not match:
        return None, False
    file, line = match.groups()
    return f"{portable_path(file)}:{line}", bool(_PYTHON_FILE.search(file))


def _device_function(custom: Any, key: str) -> Any:
    """Return what `register_kernel` was given for a key's device, which torch keeps only in a closure."""
    wrapper = custom._backend_fns.get(key.lower())
    return wrapper and inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals.get("fn")


def _origin(name: str, key: str, debug: str) -> tuple[str | None, bool]:
    """Return a kernel's source and whether it is Python. For a `custom_op` that is the author's, not the wrapper's."""
    source, python = _registered_at(debug)
    if source and source.startswith(_CUSTOM_OP_WRAPPER) and (custom := OPDEFS.get(name)):
        special = {"Meta": custom._abstract_fn, "Autograd": custom._backward_fn}
        function = special.get("Autograd" if key.startswith("Autograd") else key)
        function = function or _device_function(custom, key) or custom._init_fn
        return function_source(function) or source, python
    return source, python


def operator_names() -> list[str]:
    """Return every name that has a schema or a kernel."""
    return sorted({*torch._C._dispatch_get_all_op_names(), *_dangling_names()})


def _dangling_names() -> list[str]:
    """Return the names that have a kernel and no schema."""
    return [dump.partition("\n")[0].removeprefix("name: ") for dump in torch._C._dispatch_find_dangling_impls()]


def registrations(name: str) -> Operator | None:
    """Return an operator's schema and kernels, overridden ones included, or None if the dispatcher lacks it."""
    dump = torch._C._dispatch_dump(name)
    if not dump:
        return None
    _, schema, debug = [*dump.split("\n", 3), ""][:3]
    kernels = [
        Kernel(key, *_origin(name, key, where), active=not inactive, fallthrough=bool(fallthrough))
        for key, inactive, where, fallthrough in _KERNEL.findall(dump)
    ]
    if schema == "schema: (none)":
        return Operator(None, None, False, tuple(kernels))
    return Operator(schema.removeprefix("schema: "), *_origin(name, "", debug.removeprefix("debug: ")), tuple(kernels))


def computed_table(name: str, only: str | None = None) -> dict[str, Dispatch]:
    """Return what runs for every key that has anything to run, or for the key `only`."""
    dump = torch._C._dispatch_dump_table(name)
    if only:
        dump = "\n".join(line for line in dump.splitlines() if line.startswith(f"{only}: "))
    table = {}
    for key, fallthrough, debug, kind in _COMPUTED.findall(dump):
        route: Route = "fallthrough" if fallthrough else _ROUTES[kind]
        if "MetaFallbackKernel" in debug:  # Its only work is to raise a helpful error.
            route = "error"
        table[key] = Dispatch(route, *_origin(name, key, debug))
    return table


def _probe_table(*, composite: bool) -> dict[str, Dispatch]:
    """Return the table of a short-lived operator, since nothing lists the fallbacks or the keys themselves."""
    with torch.library._scoped_library("opcarve_probe", "DEF") as library:
        library.define("probe(Tensor x) -> Tensor")
        if composite:
            library.impl("probe", lambda x: x, "CompositeImplicitAutograd")
        return computed_table("opcarve_probe::probe")


def backend_fallbacks() -> tuple[Kernel, ...]:
    """Return the kernels that serve a key for any operator that has none of its own there."""
    return tuple(
        Kernel(key, dispatch.source, dispatch.python, fallthrough=dispatch.route == "fallthrough")
        for key, dispatch in _probe_table(composite=False).items()
    )


def runtime_keys() -> list[str]:
    """Return the keys that a call can be dispatched to, which alias keys are not."""
    return [key for key in _probe_table(composite=True) if key != "Undefined"]
