"""A WebAssembly build as an npm package. With a task, its texts go through Hugging Face's JavaScript tokenizer."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opcarve.common.files import cannot_write, scratch_folder
from opcarve.common.records import task as task_file
from opcarve.errors import InputError
from opcarve.shipping.contents import Contents, Packaged, render
from opcarve.shipping.npm_task import JINJA, TOKENIZERS, task_files, task_settings

_MARK = "opcarve"
"""The field of package.json by which a folder is known to be an earlier package, and so to be ours to replace."""


def _description(contents: Contents, files: list[str], dependencies: dict[str, str]) -> dict[str, Any]:
    main = "index" if contents.task else contents.prefix
    data = [name for name in files if name.endswith((".wasm", ".weights", ".json"))]
    return {
        "name": contents.name,
        "version": contents.version,
        "description": contents.summary,
        "type": "module",
        "sideEffects": False,
        "types": f"./{main}.d.ts",
        "exports": {
            ".": {"types": f"./{main}.d.ts", "default": f"./{main}.js"},
            **{f"./{name}": f"./{name}" for name in (*data, "package.json")},
        },
        "files": files,
        "engines": {"node": ">=20"},
        "dependencies": dependencies,
        _MARK: {"format": 1, "identity": contents.manifest["identity"]},
    }


def _earlier_files(out: Path) -> list[str]:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return []
    try:
        earlier = json.loads((out / "package.json").read_bytes())
        if _MARK in earlier:
            return [name for name in earlier["files"] if (out / name).resolve().is_relative_to(out.resolve())]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{out} holds something else than an earlier package; choose a new or empty folder for -o")


def _install(out: Path, copied: Mapping[str, Path], texts: Mapping[str, str]) -> None:
    """All is written before anything is moved, so a full disk leaves `out` as it was."""
    earlier, names = _earlier_files(out), [*copied, *texts]
    with scratch_folder(out.absolute().parent) as scratch:
        draft = scratch / "package"
        for name in names:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if name in copied:
                shutil.copyfile(copied[name], draft / name)
            else:
                (draft / name).write_text(texts[name], encoding="utf-8")
        # package.json goes first, so that after a kill the folder is still known as ours to replace.
        for name in sorted(names, key=lambda name: name != "package.json"):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(out / name)
    for name in set(earlier) - set(names):
        (out / name).unlink(missing_ok=True)


def write_npm(contents: Contents, out: Path) -> Packaged:
    """`out` becomes the package's folder, ready for `npm pack`."""
    if (target := contents.manifest["target"]) != "wasm32":
        raise InputError(f"{contents.folder} is for {target}, and npm needs WebAssembly; build with --target wasm32")
    if b"export async function read" not in (contents.folder / f"{contents.prefix}.js").read_bytes():
        raise InputError(f"the module in {contents.folder} is from a release that bundlers refuse; build it again")
    if contents.task and contents.prefix == "index":
        raise InputError("the package needs index.js for its task; build again with another --name")
    settings = task_settings(contents) if contents.task else {}
    texts = dict(task_files(contents, settings)) if contents.task else {}
    dependencies = (TOKENIZERS if contents.task else {}) | (JINJA if settings.get("chat") else {})
    copied = {name: name for name in contents.runtime_files() if name != task_file.FILE}
    if not contents.manifest.get("checks_weights"):
        module, unchecked = f"{contents.prefix}.js", f"{contents.prefix}.unchecked.js"
        copied[unchecked] = copied.pop(module)
        texts[module] = render("checking.js", contents=contents, module=unchecked)
    texts["README.md"] = render("README.md", contents=contents)
    texts["package.json"] = json.dumps(_description(contents, [*copied, *texts], dependencies), indent=2) + "\n"
    try:
        _install(out, {name: contents.folder / source for name, source in copied.items()}, texts)
    except OSError as error:
        raise cannot_write(out, error) from error
    return Packaged(path=out, requires=tuple(f"{name}@{versions}" for name, versions in dependencies.items()))
