"""Takes the census of the dispatcher. It runs in a fresh process, so that only the named imports count."""

import platform
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from importlib import metadata
from pathlib import Path

import torch

from opcarve.common.records.census import Census, Coverage, Snapshot
from opcarve.common.torch_private import dispatcher
from opcarve.errors import InputError
from opcarve.operators.catalog.changes import compare_snapshots
from opcarve.operators.catalog.extensions import load_extensions

_COMMON_KEYS = ("CPU", "CUDA", "Meta", "PrivateUse1")


def _versions(imports: Sequence[str]) -> dict[str, str]:
    """Return the versions of torch, Python and each imported package that has one, and the machine's architecture."""
    versions = {"torch": str(torch.__version__), "python": platform.python_version(), "machine": platform.machine()}
    packages = {name.partition(".")[0] for name in imports if not name.endswith(".py")}
    for package in sorted(packages - versions.keys()):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = str(getattr(sys.modules[package], "__version__", None) or metadata.version(package))
    return versions


def take_snapshot(imports: Sequence[str] = (), libraries: Sequence[str] = ()) -> Snapshot:
    """Return the present state of this process's dispatcher. The arguments are recorded, and not loaded."""
    operators = {}
    for name in dispatcher.operator_names():
        if registered := dispatcher.registrations(name):
            operators[name] = registered
    return Snapshot(
        versions=_versions(imports),
        imports=tuple(Path(name).name for name in imports),
        libraries=tuple(Path(name).name for name in libraries),
        fallbacks=dispatcher.backend_fallbacks(),
        operators=operators,
    )


def _runtime_key(typed: str, snapshot: Snapshot) -> str:
    """Return the dispatch key that the user typed in any case, provided that calls are dispatched to it."""
    keys = {key.lower(): key for key in dispatcher.runtime_keys()}
    if typed.lower() in keys:
        return keys[typed.lower()]
    for name, operator in snapshot.operators.items():
        for key in operator.keys:
            if key.lower() == typed.lower() and key in dispatcher.computed_table(name):
                return key
    suggestions = [keys[key] for key in get_close_matches(typed.lower(), keys)] or _COMMON_KEYS
    raise InputError(f"{typed!r} is not a dispatch key that calls are sent to; try {', '.join(suggestions)}")


def _coverage(typed_key: str, snapshot: Snapshot) -> Coverage:
    """Count the schemas by how the dispatcher serves them for one key."""
    key = _runtime_key(typed_key, snapshot)
    routes = {}
    for name, operator in snapshot.operators.items():
        if operator.schema:
            computed = dispatcher.computed_table(name, only=key).get(key)
            routes[name] = computed.route if computed else "error"
    counts = Counter(routes.values())
    return Coverage(
        key=key,
        kernel=counts["kernel"] + counts["autograd"],
        composite=counts["composite"],
        fallback=counts["fallback"] + counts["fallthrough"],
        missing=tuple(name for name, route in routes.items() if route == "error"),
    )


def _ranked(names: Iterable[str]) -> dict[str, int]:
    """Count the names, and order them by falling count and then alphabetically."""
    return dict(Counter(sorted(names)).most_common())


def take_census(imports: Sequence[str], libraries: Sequence[str], key: str | None) -> Census:
    """Load the extensions and count the dispatcher's registrations. With `key`, also say what serves that key."""
    snapshot = take_snapshot()
    changes = None
    if imports or libraries:
        bare_torch = snapshot
        load_extensions(imports, libraries)
        snapshot = take_snapshot(imports, libraries)
        changes = compare_snapshots(bare_torch, snapshot, "torch", ", ".join(snapshot.libraries + snapshot.imports))
    defined = {name: operator for name, operator in snapshot.operators.items() if operator.schema}
    namespaces = [name.partition("::")[0] for name in defined]
    python_namespaces = [name.partition("::")[0] for name, operator in defined.items() if operator.python]
    kernels = [kernel for operator in snapshot.operators.values() for kernel in operator.kernels]
    active_keys = [kernel.key for kernel in kernels if kernel.active]
    inactive_keys = [kernel.key for kernel in kernels if not kernel.active]
    python_keys = [kernel.key for kernel in kernels if kernel.active and kernel.python]
    return Census(
        versions=snapshot.versions,
        imports=snapshot.imports,
        libraries=snapshot.libraries,
        schemas=len(defined),
        implementations=len(active_keys),
        by_dispatch_key=_ranked(active_keys),
        by_namespace=_ranked(namespaces),
        python_implementations=len(python_keys),
        python_by_dispatch_key=_ranked(python_keys),
        python_schemas=len(python_namespaces),
        python_by_namespace=_ranked(python_namespaces),
        inactive_implementations=len(inactive_keys),
        inactive_by_dispatch_key=_ranked(inactive_keys),
        backend_fallbacks=tuple(kernel.key for kernel in snapshot.fallbacks),
        without_schema=tuple(name for name in snapshot.operators if name not in defined),
        changes=changes,
        coverage=None if key is None else _coverage(key, snapshot),
        snapshot=snapshot,
    )
