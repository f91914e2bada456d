"""Writes a WebAssembly build as the folder of an npm package."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opcarve.common.files import cannot_write, scratch_folder
from opcarve.common.records import task as task_file
from opcarve.errors import InputError
from opcarve.runtime import old_libraries
from opcarve.shipping.contents import Contents, Packaged, render
from opcarve.shipping.npm_task import task_package

FORMAT = 1
_PACKAGE_JSON = "package.json"
_MARKER_FIELD = "opcarve"
"""The field of package.json which shows that opcarve wrote a folder, and so may replace its files."""


def write_npm(contents: Contents, out: Path) -> Packaged:
    """Make `out` the package's folder, ready for `npm pack`."""
    _require_packageable(contents)
    copies = {name: contents.folder / name for name in contents.runtime_files() if name != task_file.FILE}
    texts: dict[str, str] = {}
    dependencies: dict[str, str] = {}
    if contents.task:
        task = task_package(contents)
        texts |= task.texts
        dependencies |= task.dependencies
    if not contents.manifest["checks_weights"]:
        # The module of an earlier release is wrapped in one that does the check for it.
        module, unchecked_module = f"{contents.prefix}.js", f"{contents.prefix}.unchecked.js"
        copies[unchecked_module] = copies.pop(module)
        texts[module] = render("checksum_wrapper.js", contents=contents, module=unchecked_module)
    texts["README.md"] = render("README.md", contents=contents)
    texts[_PACKAGE_JSON] = json.dumps(_package_json(contents, [*copies, *texts], dependencies), indent=2) + "\n"
    try:
        _install(out, copies, texts)
    except OSError as error:
        raise cannot_write(out, error) from error
    return Packaged(path=out, requires=tuple(f"{name}@{versions}" for name, versions in dependencies.items()))


def _require_packageable(contents: Contents) -> None:
    target = contents.manifest["target"]
    if target != "wasm32":
        raise InputError(f"{contents.folder} is for {target}, and npm needs WebAssembly; build with --target wasm32")
    if old_libraries.breaks_bundlers(contents.manifest):
        raise InputError(f"the module in {contents.folder} is from a release that bundlers refuse; build it again")
    if contents.task and contents.prefix == "index":
        raise InputError("the package needs index.js for its task; build again with another --name")


def _package_json(contents: Contents, files: list[str], dependencies: dict[str, str]) -> dict[str, Any]:
    main = "index" if contents.task else contents.prefix
    # Some bundlers need the program to import these by name, to get their addresses.
    assets = [name for name in files if name.endswith((".wasm", ".weights", ".json"))]
    return {
        "name": contents.name,
        "version": contents.version,
        "description": contents.summary,
        "type": "module",
        "sideEffects": False,
        "types": f"./{main}.d.ts",
        "exports": {
            ".": {"types": f"./{main}.d.ts", "default": f"./{main}.js"},
            **{f"./{name}": f"./{name}" for name in (*assets, _PACKAGE_JSON)},
        },
        "files": files,
        "engines": {"node": ">=20"},
        "dependencies": dependencies,
        _MARKER_FIELD: {"format": FORMAT, "identity": contents.manifest["identity"]},
    }


def _earlier_files(out: Path) -> list[str]:
    """Return the files of the package that opcarve wrote in `out` before. Refuse a folder that holds anything else."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return []
    try:
        earlier = json.loads((out / _PACKAGE_JSON).read_bytes())
        if _MARKER_FIELD in earlier:
            return [name for name in earlier["files"] if (out / name).resolve().is_relative_to(out.resolve())]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{out} holds something other than an earlier package; choose a new or empty folder for -o")


def _install(out: Path, copies: Mapping[str, Path], texts: Mapping[str, str]) -> None:
    """Replace the package in `out`. All is written before anything is moved, so a full disk leaves it as it was."""
    earlier_files = _earlier_files(out)
    names = [*copies, *texts]
    with scratch_folder(out.absolute().parent) as scratch:
        draft = scratch / "package"
        for name in names:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if name in copies:
                shutil.copyfile(copies[name], draft / name)
            else:
                (draft / name).write_text(texts[name], encoding="utf-8")
        # package.json moves first, so that the folder can still be replaced after a kill.
        for name in [_PACKAGE_JSON, *(name for name in names if name != _PACKAGE_JSON)]:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(out / name)
    for name in set(earlier_files) - set(names):
        (out / name).unlink(missing_ok=True)
