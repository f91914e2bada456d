"""Reads and writes the snapshot file, and says what the installation that it describes can run."""

import json
import os
from typing import Any, TypeVar

from opcarve.common.files import write_text
from opcarve.common.records.census import Kernel, Operator, Snapshot
from opcarve.errors import InputError
from opcarve.operators.oplists.text import json_object, parse_json, read_text
from opcarve.runtime.upgrade import check_format

FORMAT = 1
KIND = "snapshot"

# BackendSelect is absent on purpose: it only chooses a backend, so it outlives the kernels of a trimmed operator.
_CPU_KEYS = {"CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"}
_REMEDY = "save one with `opcarve census -o FILE`"

_Value = TypeVar("_Value")


def runs_on_cpu(snapshot: Snapshot, name: str) -> bool:
    """Return whether a call with dense CPU tensors finds a schema and a kernel."""
    operator = snapshot.operators.get(name)
    if operator is None or operator.schema is None:
        return False
    kernels = [kernel for kernel in operator.kernels if kernel.active and kernel.key in _CPU_KEYS]
    kernels += [kernel for kernel in snapshot.fallbacks if kernel.key == "CPU"]
    return any(not kernel.fallthrough for kernel in kernels)


def _kernel_document(kernel: Kernel) -> dict[str, Any]:
    return {name: getattr(kernel, name) for name in ("key", "source", "python", "active", "fallthrough")}


def _operator_document(operator: Operator) -> dict[str, Any]:
    kernels = [_kernel_document(kernel) for kernel in operator.kernels]
    return {"schema": operator.schema, "source": operator.source, "python": operator.python, "kernels": kernels}


def write_snapshot(snapshot: Snapshot, path: str | os.PathLike[str]) -> None:
    """Write the snapshot as JSON with one operator a line, so that `grep` and a text diff are of use too."""
    header = {
        "format": FORMAT,
        "kind": KIND,
        "versions": snapshot.versions,
        "imports": snapshot.imports,
        "libraries": snapshot.libraries,
        "fallbacks": [_kernel_document(kernel) for kernel in snapshot.fallbacks],
    }
    header_lines = [f" {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    operator_lines = [
        f"  {json.dumps(name)}: {json.dumps(_operator_document(operator))}"
        for name, operator in snapshot.operators.items()
    ]
    write_text(path, "\n".join(["{", *header_lines, ' "operators": {', ",\n".join(operator_lines), " }", "}", ""]))


def _field(document: Any, name: str, expected_type: type[_Value]) -> _Value:
    """Return a field of a JSON object. Raise TypeError if it is missing or of another type."""
    if not isinstance(document, dict) or not isinstance(document.get(name), expected_type):
        raise TypeError(f"{name!r} is missing or of the wrong type")
    value: _Value = document[name]
    return value


def _text_or_null(document: Any, name: str) -> str | None:
    if isinstance(document, dict) and name in document and document[name] is None:
        return None
    return _field(document, name, str)


def _read_kernel(document: Any) -> Kernel:
    key = _field(document, "key", str)
    if not (key.isascii() and key.isidentifier()):
        raise TypeError(f"{key[:40]!r} is not a dispatch key")
    return Kernel(
        key=key,
        source=_text_or_null(document, "source"),
        python=_field(document, "python", bool),
        active=_field(document, "active", bool),
        fallthrough=_field(document, "fallthrough", bool),
    )


def _read_operator(name: str, document: Any) -> Operator:
    schema = _text_or_null(document, "schema")
    source = _text_or_null(document, "source")
    if schema is not None and not schema.startswith(f"{name}("):
        raise TypeError("the schema is not this operator's")
    return Operator(
        schema=schema,
        source=source,
        python=_field(document, "python", bool),
        kernels=tuple(map(_read_kernel, _field(document, "kernels", list))),
    )


def snapshot_from(document: Any, path: str | os.PathLike[str]) -> Snapshot:
    """Return the snapshot in a parsed JSON document. `path` is for the messages."""
    if not isinstance(document, dict) or document.get("kind") != KIND:
        is_census = isinstance(document, dict) and "by_dispatch_key" in document
        raise InputError(f"{path} is {'only the counts of a census, ' if is_census else ''}not a snapshot; {_REMEDY}")
    check_format(path, document.get("format"), FORMAT)
    where = "its header"
    try:
        snapshot = Snapshot(
            versions={key: str(value) for key, value in _field(document, "versions", dict).items()},
            imports=tuple(map(str, _field(document, "imports", list))),
            libraries=tuple(map(str, _field(document, "libraries", list))),
            fallbacks=tuple(map(_read_kernel, _field(document, "fallbacks", list))),
            operators={},
        )
        for name, operator_document in _field(document, "operators", dict).items():
            where = name
            snapshot.operators[name] = _read_operator(name, operator_document)
    except TypeError as error:
        raise InputError(f"{path} is damaged: in {where[:100]}, {error}; {_REMEDY}") from error
    return snapshot


def read_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    """Read a file that `opcarve census -o` wrote."""
    text = json_object(read_text(path))
    return snapshot_from(parse_json(text, path) if text else None, path)
