"""`package`, which turns a build into something to install. Nothing here imports torch."""

import os
from pathlib import Path
from typing import Any

from opcarve.api.verify import HOLES_REMEDY, verify
from opcarve.common.paths import user_path
from opcarve.common.records.manifest import unaccepted_holes
from opcarve.common.records.package import PackageResult
from opcarve.errors import InputError
from opcarve.runtime.folder import damaged, read_manifest
from opcarve.shipping.contents import Contents
from opcarve.shipping.names import checked_name, checked_version, module_name
from opcarve.shipping.npm import write_npm
from opcarve.shipping.wheel import write_wheel

_WRITERS = {"wheel": write_wheel, "npm": write_npm}


def _shippable_manifest(folder: Path, *, allow_holes: bool) -> dict[str, Any]:
    """Return the manifest of a build that is intact and verified, and has no holes but those that were accepted."""
    manifest = read_manifest(folder)
    result = verify(folder, allow_holes=True)  # Holes are not damage, and get their own message below.
    if result.ok is False:
        cause, _, _remedy = result.problems[0].partition("; ")
        raise damaged(folder, cause)
    verification = manifest.get("verification") or {}
    if verification.get("ok") is not True:
        reason = verification.get("unverified") or "it records no verification"
        raise InputError(f"the build in {folder} is unverified ({reason}); build it again where it can be run")
    if not allow_holes and (holes := unaccepted_holes(manifest)):
        raise InputError(f"the build in {folder} is not packaged, since {holes}; {HOLES_REMEDY}")
    return manifest


def package(
    folder: str | os.PathLike[str],
    *,
    format: str,
    out: str | os.PathLike[str],
    name: str | None = None,
    version: str = "0.1.0",
    allow_holes: bool = False,
) -> PackageResult:
    """Write a `wheel` into the folder `out`, or make `out` the folder of an `npm` package.

    `name` is by default the build's own. A build that is damaged, or that was never run, is refused. So is one
    with holes in its range, unless it was built with `allow_holes` or that is given here.
    """
    if format not in _WRITERS:
        raise InputError(f"unknown --format {format!r}; choose from {', '.join(_WRITERS)}")
    version = checked_version(version, format)
    if name is not None:  # A bad name is refused before the slower check of the build.
        checked_name(name, format)
    build_folder = user_path(folder)
    manifest = _shippable_manifest(build_folder, allow_holes=allow_holes)
    if name is None:
        name = checked_name(manifest["name"].lower(), format)
    contents = Contents(folder=build_folder, manifest=manifest, name=name, version=version)
    packaged = _WRITERS[format](contents, user_path(out))
    return PackageResult(
        ok=True,
        kind=format,
        name=name,
        version=version,
        path=str(packaged.path),
        module=module_name(name) if format == "wheel" else name,
        requires=packaged.requires,
        notes=packaged.notes,
    )
