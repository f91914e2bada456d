"""A build as a wheel, with a private copy of the code that runs it, so that it needs neither opcarve nor torch."""

import base64
import csv
import hashlib
import io
import json
import keyword
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import opcarve
from opcarve.common.files import cannot_write, replacing, scratch_folder
from opcarve.common.records import manifest
from opcarve.common.records import task as task_file
from opcarve.common.records.redaction import redacted
from opcarve.common.records.task import TASKS
from opcarve.errors import InputError
from opcarve.shipping.contents import Contents, Packaged, render
from opcarve.shipping.glibc import oldest_glibc
from opcarve.shipping.isa_levels import lacks_levels, with_lower_levels
from opcarve.shipping.names import module_name

_SOURCE = Path(opcarve.__file__).parent
_HELPERS = (
    "errors.py",
    "common/compare.py",
    "common/extras.py",
    "common/paths.py",
    "common/files.py",
    "common/task_registry.py",
    "common/records/manifest.py",
    "common/records/task.py",
    "common/task_registry.py",
)
"""All that `runtime/` imports of the rest of opcarve, apart from `verify`'s files."""
_FOR_VERIFY = ("runtime/answers.py", "runtime/checksums.py", "runtime/npz.py")
_CLASSES = {"embed": "Embedder", "classify": "Classifier", "generate": "Generator", "transcribe": "Transcriber"}
_CHUNK = 1 << 20
_PYPI_FILE_BYTES = 100 << 20


def platform_tag(library: Path, target: str) -> str:
    major, minor = oldest_glibc(library)
    return f"manylinux_{major}_{minor}_{target.removesuffix('-linux')}"


def requirements(contents: Contents) -> list[str]:
    files, needed = contents.manifest["files"], ["numpy>=1.26"]
    settings = json.loads((contents.folder / task_file.FILE).read_bytes())["settings"] if contents.task else {}
    if "tokenizer.json" in files:
        needed.append("tokenizers>=0.22,<1")
    if settings.get("chat"):
        needed.append("jinja2>=3.1.6")
    if "pictures" in settings:
        needed.append("pillow>=10")
    if contents.task == "transcribe":
        needed.append("av>=14")
    return needed


def _runtime(package: str, task: str | None) -> Iterator[tuple[str, str]]:
    """opcarve's modules as `PACKAGE._opcarve`, less those of other tasks."""
    others = tuple(f"runtime/tasks/{each}" for each in TASKS if each != task)
    own = sorted(path.relative_to(_SOURCE).as_posix() for path in (_SOURCE / "runtime").rglob("*.py"))
    yield from (("__init__.py", ""), ("common/__init__.py", ""), ("common/records/__init__.py", ""))
    for name in (*_HELPERS, *(each for each in own if not each.startswith(others) and each not in _FOR_VERIFY)):
        text = (_SOURCE / name).read_text(encoding="utf-8")
        yield name, re.sub(r"^(\s*from )opcarve\b", rf"\1{package}._opcarve", text, flags=re.MULTILINE)


def _annotation(tree: manifest.Tree, leaf: str) -> str:
    ((kind, content),) = tree.items()
    if kind == "tuple":
        return f"tuple[{', '.join(_annotation(each, leaf) for each in content) or '()'}]"
    if kind in ("list", "dict"):
        members = {_annotation(each if kind == "list" else each[1], leaf) for each in content}
        member = members.pop() if len(members) == 1 else "Any"
        return f"list[{member}]" if kind == "list" else f"dict[Any, {member}]"
    return {"tensor": leaf, "size": "int"}.get(kind, "Any")


def _method(name: str, signature: Any) -> dict[str, str]:
    """An entry's parameters as the model has them. A name that Python cannot spell gives `Any`."""
    parameters, optional = dict(signature["parameters"]), False
    required = {port["name"] for port in signature["inputs"] if port["default"] is None}
    spelt = []
    for parameter, tree in parameters.items():
        ((kind, content),) = tree.items()
        optional |= kind in ("constant", "float") or (kind == "tensor" and content not in required)
        spelt.append(f"{parameter}: {_annotation(tree, 'ArrayLike')}{' = ...' if optional else ''}")
    if not all(each.isidentifier() and not keyword.iskeyword(each) and each != "self" for each in parameters):
        spelt = ["/", "*args: Any", "**kwargs: Any"]
    result = _annotation(signature["result"], "NDArray[Any]")
    return {"name": name, "parameters": ", ".join(["self", *spelt]), "result": result}


def _texts(contents: Contents, package: str, tag: str, needed: list[str]) -> Iterator[tuple[str, str]]:
    signatures = manifest.signatures_of(contents.manifest)
    methods = [_method(name, each) for name, each in signatures.items() if name != manifest.UNNAMED_ENTRY]
    methods += [_method("__call__", each) for each in signatures.values() if len(signatures) == 1]
    values = {"contents": contents, "package": package, "task_class": _CLASSES.get(contents.task or "")}
    yield f"{package}/__init__.py", render("package.py", methods=methods, **values)
    yield f"{package}/py.typed", ""
    # The path that the model was built from, and its source lines, are nobody else's business.
    private = "model", "kernels", "weights"
    public = {key: value for key, value in redacted(contents.manifest).items() if key not in private}
    yield f"{package}/build/{manifest.FILE}", json.dumps(public)
    yield from ((f"{package}/_opcarve/{name}", text) for name, text in _runtime(package, contents.task))
    info = f"{package}-{contents.version}.dist-info"
    yield f"{info}/METADATA", render("METADATA", requirements=needed, **values)
    yield f"{info}/WHEEL", f"Wheel-Version: 1.0\nGenerator: opcarve\nRoot-Is-Purelib: false\nTag: py3-none-{tag}\n"


def _add(archive: zipfile.ZipFile, name: str, source: io.BufferedIOBase) -> tuple[str, str, int]:
    """Returns its line of RECORD. Every member has the same date, so that one build always gives one wheel."""
    member, digest, size = zipfile.ZipInfo(name), hashlib.sha256(), source.seek(0, io.SEEK_END)
    member.external_attr, member.file_size = 0o100644 << 16, size
    # Weights hardly shrink, and deflating them would take most of the time.
    member.compress_type = zipfile.ZIP_STORED if name.endswith(".weights") else zipfile.ZIP_DEFLATED
    source.seek(0)
    with archive.open(member, "w") as target:
        while chunk := source.read(_CHUNK):
            digest.update(chunk)
            target.write(chunk)
    return name, f"sha256={base64.urlsafe_b64encode(digest.digest()).rstrip(b'=').decode()}", size


def _notes(wheel: Path, cpus: str) -> Iterator[str]:
    if (lowest := cpus.partition(",")[0]) in list(manifest.X86_LEVELS)[1:]:
        yield f"it refuses CPUs below {lowest}; to serve them all, build with --cpu {','.join(manifest.X86_LEVELS)}"
    if (size := wheel.stat().st_size) > _PYPI_FILE_BYTES:
        yield (
            f"it takes {size >> 20} MiB, and PyPI takes files of up to {_PYPI_FILE_BYTES >> 20} MiB unless a project "
            "asks for more; use another index, or build with --precision or --max-weights"
        )


def _write_archive(contents: Contents, out: Path) -> Packaged:
    target = contents.manifest["target"]
    package, needed = module_name(contents.name), requirements(contents)
    tag = platform_tag(contents.folder / f"lib{contents.prefix}.so", target)
    path, record = out / f"{package}-{contents.version}-py3-none-{tag}.whl", io.StringIO()
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        rows = csv.writer(record, lineterminator="\n")
        for name in contents.runtime_files():
            with (contents.folder / name).open("rb") as file:
                rows.writerow(_add(archive, f"{package}/build/{name}", file))
        for name, text in _texts(contents, package, tag, needed):
            rows.writerow(_add(archive, name, io.BytesIO(text.encode())))
        rows.writerow([name := f"{package}-{contents.version}.dist-info/RECORD", "", ""])
        _add(archive, name, io.BytesIO(record.getvalue().encode()))
    return Packaged(path=path, requires=tuple(needed), notes=tuple(_notes(path, contents.manifest["cpu"])))


def write_wheel(contents: Contents, out: Path) -> Packaged:
    """Into the folder `out`."""
    target = contents.manifest["target"]
    if not target.endswith("-linux"):
        remedy = "use --format npm" if target == "wasm32" else "build again for Linux"
        raise InputError(f"a wheel holds a build for Linux, and {contents.folder} is for {target}; {remedy}")
    if not lacks_levels(contents):
        return _write_archive(contents, out)
    try:
        with scratch_folder(out) as scratch:
            return _write_archive(with_lower_levels(contents, scratch), out)
    except OSError as error:
        raise cannot_write(out, error) from error
