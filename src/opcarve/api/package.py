"""`package`: a build as something to install. Nothing here imports torch."""

import os
from pathlib import Path
from typing import Any

from opcarve.api.verify import HOLES_REMEDY, verify
from opcarve.common.paths import user_path
from opcarve.common.records.manifest import unaccepted_holes
from opcarve.common.records.package import PackageResult
from opcarve.errors import InputError
from opcarve.runtime.folder import damaged, read_manifest, this_machine
from opcarve.shipping.contents import Contents
from opcarve.shipping.names import checked_name, checked_version, module_name
from opcarve.shipping.npm import write_npm
from opcarve.shipping.wheel import write_wheel

_WRITERS = {"wheel": write_wheel, "npm": write_npm}


def _verified_manifest(folder: Path) -> dict[str, Any]:
    document: dict[str, Any] = {"target": this_machine()} | read_manifest(folder)
    if (found := verify(folder, allow_holes=True)).ok is False:
        raise damaged(folder, found.problems[0].partition("; ")[0])
    if (verification := document.get("verification") or {}).get("ok") is not True:
        why = verification.get("unverified") or "it records no verification"
        raise InputError(f"the build in {folder} is unverified ({why}); build it again where it can be run")
    return document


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
    version, source = checked_version(version, format), user_path(folder)
    name = None if name is None else checked_name(name, format)
    document = _verified_manifest(source)
    if not allow_holes and (holes := unaccepted_holes(document)):
        raise InputError(f"the build in {source} is not packaged, since {holes}; {HOLES_REMEDY}")
    name = name or checked_name(document["name"].lower(), format)
    contents = Contents(folder=source, manifest=document, name=name, version=version)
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
