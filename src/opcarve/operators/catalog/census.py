"""Takes the census. Everything here runs in a fresh process, so that only the named imports count."""

import platform
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib import metadata
from pathlib import Path

import torch

from opcarve.common.records.census import Census, Coverage, Snapshot
from opcarve.common.torch_private import dispatcher
from opcarve.errors import InputError
from opcarve.operators.catalog.changes import compare_snapshots
from opcarve.operators.catalog.extensions import load_extensions


def _versions(imports: Sequence[str]) -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "python": platform.python_version(), "machine": platform.machine()}
    for package in sorted({name.partition(".")[0] for name in imports if not name.endswith(".py")} - versions.keys()):
        try:
            versions[package] = str(getattr(sys.modules[package], "__version__", None) or metadata.version(package))
        except metadata.PackageNotFoundError:
            continue
    return versions


def take_snapshot(imports: Sequence[str] = (), libraries: Sequence[str] = ()) -> Snapshot:
    """The dispatcher of this process as it is now. The arguments are only recorded."""
    operators = {name: found for name in dispatcher.operator_names() if (found := dispatcher.registrations(name))}
    imported, loaded = (tuple(Path(name).name for name in names) for names in (imports, libraries))
    return Snapshot(_versions(imports), imported, loaded, dispatcher.backend_fallbacks(), operators)


def _runtime_key(typed: str, snapshot: Snapshot) -> str:
    keys = {key.lower(): key for key in dispatcher.runtime_keys()}
    if typed.lower() in keys:
        return keys[typed.lower()]
    for name, operator in snapshot.operators.items():
        for key in operator.keys:
            if key.lower() == typed.lower() and key in dispatcher.computed_table(name):
                return key
    near = [keys[key] for key in get_close_matches(typed.lower(), keys)] or ["CPU", "CUDA", "Meta", "PrivateUse1"]
    raise InputError(f"{typed!r} is not a dispatch key that calls are sent to; try {', '.join(near)}")


def _coverage(typed: str, snapshot: Snapshot) -> Coverage:
    key = _runtime_key(typed, snapshot)
    routes = {}
    for name, operator in snapshot.operators.items():
        if operator.schema:
            computed = dispatcher.computed_table(name, only=key).get(key)
            routes[name] = computed.route if computed else "error"
    count = Counter(routes.values())
    missing = tuple(name for name, route in routes.items() if route == "error")
    fallback = count["fallback"] + count["fallthrough"]
    return Coverage(key, count["kernel"] + count["autograd"], count["composite"], fallback, missing)


def _ranked(names: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items(), key=lambda item: (-item[1], item[0])))


def take_census(imports: Sequence[str], libraries: Sequence[str], key: str | None) -> Census:
    snapshot, changes = take_snapshot(), None
    if imports or libraries:
        load_extensions(imports, libraries)
        bare, snapshot = snapshot, take_snapshot(imports, libraries)
        changes = compare_snapshots(bare, snapshot, "torch", ", ".join(snapshot.libraries + snapshot.imports))
    defined = [(name.partition("::")[0], each) for name, each in snapshot.operators.items() if each.schema]
    kernels = [kernel for operator in snapshot.operators.values() for kernel in operator.kernels]
    active = [kernel.key for kernel in kernels if kernel.active]
    inactive = [kernel.key for kernel in kernels if not kernel.active]
    python_kernels = [kernel.key for kernel in kernels if kernel.active and kernel.python]
    python_schemas = [namespace for namespace, operator in defined if operator.python]
    return Census(
        versions=snapshot.versions,
        imports=snapshot.imports,
        libraries=snapshot.libraries,
        schemas=len(defined),
        implementations=len(active),
        by_dispatch_key=_ranked(active),
        by_namespace=_ranked(namespace for namespace, _ in defined),
        python_implementations=len(python_kernels),
        python_by_dispatch_key=_ranked(python_kernels),
        python_schemas=len(python_schemas),
        python_by_namespace=_ranked(python_schemas),
        inactive_implementations=len(inactive),
        inactive_by_dispatch_key=_ranked(inactive),
        backend_fallbacks=tuple(kernel.key for kernel in snapshot.fallbacks),
        without_schema=tuple(name for name, operator in snapshot.operators.items() if not operator.schema),
        changes=changes,
        coverage=None if key is None else _coverage(key, snapshot),
        snapshot=snapshot,
    )
