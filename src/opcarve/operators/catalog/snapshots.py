"""The snapshot file, and what a snapshot's installation can run."""

import json
import os
from typing import Any, TypeVar

from opcarve.common.files import write_text
from opcarve.common.records.census import Kernel, Operator, Snapshot
from opcarve.errors import InputError
from opcarve.operators.oplists.text import json_object, parse_json, read_text

FORMAT = 1
KIND = "snapshot"

# BackendSelect is absent on purpose: it only chooses a backend, so it outlives the kernels of a trimmed operator.
_CPU_KEYS = {"CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}
_REMEDY = "save one with `opcarve census -o FILE`"

Value = TypeVar("Value")


def runs_on_cpu(snapshot: Snapshot, name: str) -> bool:
    """Whether a call with dense CPU tensors finds a schema and a kernel."""
    operator = snapshot.operators.get(name)
    if operator is None or operator.schema is None:
        return False
    kernels = [kernel for kernel in operator.kernels if kernel.active and kernel.key in _CPU_KEYS]
    kernels += [kernel for kernel in snapshot.fallbacks if kernel.key == "CPU"]
    return any(not kernel.fallthrough for kernel in kernels)


def _kernel_document(kernel: Kernel) -> dict[str, Any]:
    return {name: getattr(kernel, name) for name in ("key", "source", "python", "active", "fallthrough")}


def write_snapshot(snapshot: Snapshot, path: str | os.PathLike[str]) -> None:
    """One operator a line, so that `grep` and a text diff are of use too."""
    head = {
        "format": FORMAT,
        "kind": KIND,
        "versions": snapshot.versions,
        "imports": snapshot.imports,
        "libraries": snapshot.libraries,
        "fallbacks": [_kernel_document(kernel) for kernel in snapshot.fallbacks],
    }
    lines = [f" {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
    operators = []
    for name, each in snapshot.operators.items():
        kernels = [_kernel_document(kernel) for kernel in each.kernels]
        document = {"schema": each.schema, "source": each.source, "python": each.python, "kernels": kernels}
        operators.append(f"  {json.dumps(name)}: {json.dumps(document)}")
    write_text(path, "\n".join(["{", *lines, ' "operators": {', ",\n".join(operators), " }", "}", ""]))


def _field(document: Any, name: str, kind: type[Value]) -> Value:
    if not isinstance(document, dict) or not isinstance(document.get(name), kind):
        raise TypeError(f"{name!r} is missing or of the wrong type")
    value: Value = document[name]
    return value


def _optional_text(document: Any, name: str) -> str | None:
    return None if isinstance(document, dict) and document.get(name, "") is None else _field(document, name, str)


def _key(document: Any) -> str:
    key = _field(document, "key", str)
    if not (key.isascii() and key.isidentifier()):
        raise TypeError(f"{key[:40]!r} is not a dispatch key")
    return key


def _kernels(document: Any, name: str) -> tuple[Kernel, ...]:
    return tuple(
        Kernel(
            _key(each),
            _optional_text(each, "source"),
            *(_field(each, flag, bool) for flag in ("python", "active", "fallthrough")),
        )
        for each in _field(document, name, list)
    )


def snapshot_from(document: Any, path: str | os.PathLike[str]) -> Snapshot:
    if not isinstance(document, dict) or document.get("kind") != KIND:
        summary = isinstance(document, dict) and "by_dispatch_key" in document
        raise InputError(f"{path} is {'only the counts of a census, ' if summary else ''}not a snapshot; {_REMEDY}")
    if document.get("format") != FORMAT:
        found = repr(document.get("format"))[:20]
        raise InputError(f"{path} has format {found}, and this opcarve reads {FORMAT}; upgrade opcarve or {_REMEDY}")
    where = "its header"
    try:
        versions = {key: str(value) for key, value in _field(document, "versions", dict).items()}
        imports, libraries = (tuple(map(str, _field(document, key, list))) for key in ("imports", "libraries"))
        snapshot = Snapshot(versions, imports, libraries, _kernels(document, "fallbacks"), {})
        for where, each in _field(document, "operators", dict).items():
            schema, source = _optional_text(each, "schema"), _optional_text(each, "source")
            if schema is not None and not schema.startswith(f"{where}("):
                raise TypeError("the schema is not this operator's")
            snapshot.operators[where] = Operator(
                schema, source, _field(each, "python", bool), _kernels(each, "kernels")
            )
    except TypeError as error:
        raise InputError(f"{path} is damaged: in {where[:100]}, {error}; {_REMEDY}") from error
    return snapshot


def read_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    text = json_object(read_text(path))
    return snapshot_from(text and parse_json(text, path), path)
