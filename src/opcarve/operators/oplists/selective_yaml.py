"""The YAML that selective builds of PyTorch (`SELECTED_OP_LIST`) and ExecuTorch (`selected_operators.yaml`) share."""

import dataclasses
from typing import Any, TypeVar

import yaml

from opcarve.common import extras
from opcarve.errors import InputError
from opcarve.operators.oplists.kernel_keys import KERNEL_KEY
from opcarve.operators.oplists.lists import ListEntry, OpList, Stamp, read_stamp
from opcarve.operators.oplists.names import OperatorNames, closest, suggestion, torch_names

KEYS = (
    "include_all_operators",
    "include_all_non_op_selectives",
    "debug_info",
    "operators",
    "kernel_metadata",
    "et_kernel_metadata",
    "custom_classes",
    "build_features",
)
_ENTRY_KEYS = ("name", "is_root_operator", "is_used_for_training", "include_all_overloads", "debug_info")
_KINDS: dict[type, str] = {bool: "true or false", dict: "a mapping", list: "a list"}

Value = TypeVar("Value")


def write(oplist: OpList) -> str:
    executorch = oplist.runtime == "executorch"
    operators = {
        name: {
            "is_root_operator": entry.root,
            "is_used_for_training": entry.training,
            "include_all_overloads": entry.all_overloads,
            "debug_info": list(entry.models),
        }
        for name, entry in oplist.entries.items()
    }
    dtypes_by_tag: dict[str, list[str]] = {}
    for kept in sorted(oplist.global_types or ()):
        tag, _, dtype = kept.rpartition(": ")
        dtypes_by_tag.setdefault(tag, []).append(dtype)
    document = {
        "debug_info": [str(oplist.stamp)],
        "include_all_operators": False,
        # Only an instrumented build of PyTorch can trace dtypes and custom classes. Without its trace, all stay.
        "include_all_non_op_selectives": not executorch and oplist.global_types is None,
        "operators": operators,
        "kernel_metadata": dtypes_by_tag,
        "et_kernel_metadata": {name: sorted(entry.types) for name, entry in oplist.entries.items() if executorch},
        "custom_classes": list(oplist.custom_classes),
        "build_features": list(oplist.build_features),
    }
    return yaml.safe_dump(document, sort_keys=False, width=1 << 20)


def _value(mapping: dict[Any, Any], key: Any, default: Value, where: str) -> Value:
    value = default if mapping.get(key) is None else mapping[key]
    if type(value) is not type(default):
        raise InputError(f"{where}: {str(key)[:80]} must be {_KINDS[type(default)]}; correct it")
    return value


def _check_keys(mapping: dict[Any, Any], allowed: tuple[str, ...], lines: dict[str, int], path: str) -> None:
    for key in map(str, mapping.keys() - allowed):
        where = f"{path}:{lines.get(key, 1)}"
        raise InputError(f"{where}: unknown key {key[:80]!r}; {suggestion(closest(key[:80], allowed, 0.5)[:1])}")


def _is_for_executorch(document: dict[Any, Any], names: list[str], stamp: Stamp | None) -> bool:
    """A list without kernel metadata is known by its out-variants, which PyTorch's would never hold alone."""
    if stamp or document.get("et_kernel_metadata"):
        return not stamp or stamp.runtime == "executorch"
    own = ("executorch_prim", "dim_order_ops")
    out_variants = bool(names) and all(name.endswith((".out", "_out")) for name in names)
    return out_variants or any(name.startswith(own) for name in names)


def _names_for(executorch: bool, path: str) -> OperatorNames:
    if not executorch:
        return torch_names()
    extras.require("executorch", f"checking the names in {path}")
    from opcarve.capture.export.tracing import quiet_torch

    with quiet_torch():
        from opcarve.operators.vendors.executorch.programs import kernels
    return torch_names(kernels())


def read(document: dict[Any, Any], lines: dict[str, int], path: str) -> OpList:
    _check_keys(document, KEYS, lines, path)
    stamp = read_stamp(
        [each for each in _value(document, "debug_info", list[Any](), path) if isinstance(each, str)], path
    )
    operators: dict[Any, Any] = _value(document, "operators", {}, path)
    executorch = _is_for_executorch(document, list(map(str, operators)), stamp)
    names, entries, warnings = _names_for(executorch, path), {}, []
    for typed in operators:
        where = f"{path}:{lines.get(str(typed), 1)}"
        name, fields = names.resolve(str(typed), where), _value(operators, typed, dict[Any, Any](), where)
        _check_keys(fields, _ENTRY_KEYS, lines, path)
        if name != typed:
            warnings.append(f"{where}: read {typed} as {name}; the build itself selects nothing for that spelling")
        # An absent flag is true for the vendor's parser.
        root, training, overloads = (_value(fields, key, True, where) for key in _ENTRY_KEYS[1:4])
        models = tuple(each for each in _value(fields, "debug_info", list[Any](), where) if isinstance(each, str))
        entries[name] = ListEntry(root, overloads, training, models=models)
    metadata: dict[Any, Any] = _value(document, "et_kernel_metadata", {}, path)
    for typed in metadata:
        where = f"{path}:{lines.get(str(typed), 1)}"
        name, keys = names.resolve(str(typed), where), _value(metadata, typed, list[Any](), where)
        for key in keys:
            if not isinstance(key, str) or not KERNEL_KEY.fullmatch(key):
                where = f"{path}:{lines.get(str(key), 1)}"
                raise InputError(f"{where}: {str(key)[:80]!r} is not a kernel key; write `default` or `v1/6;0,1|6;0,1`")
        if name in entries:
            entries[name] = dataclasses.replace(entries[name], types=frozenset(keys))
    everything = _value(document, "include_all_operators", False, path)
    tags: dict[Any, Any] = _value(document, "kernel_metadata", {}, path)
    kept = frozenset(f"{tag}: {dtype}" for tag in tags for dtype in _value(tags, tag, list[Any](), path))
    all_types = executorch or everything or _value(document, "include_all_non_op_selectives", False, path)
    runtime = "executorch" if executorch else "pytorch"
    return OpList(
        runtime=runtime,
        entries=entries,
        stamp=stamp,
        everything=everything,
        global_types=None if all_types else kept,
        custom_classes=tuple(map(str, _value(document, "custom_classes", list[Any](), path))),
        build_features=tuple(map(str, _value(document, "build_features", list[Any](), path))),
        warnings=tuple(warnings),
    )


def read_for_cmake(document: Any, lines: dict[str, int], path: str) -> OpList:
    """The `- op: NAME` entries that ExecuTorch's CMake takes. Each keeps all its dtypes, and every primitive stays."""
    if not all(isinstance(each, dict) and isinstance(each.get("op"), str) for each in document):
        raise InputError(f"{path} has an entry that is not `- op: NAME`; correct it")
    names = _names_for(True, path)
    from opcarve.operators.vendors.executorch.programs import kernels
    from opcarve.operators.vendors.executorch.selection import is_primitive

    listed = [names.resolve(each["op"], f"{path}:{lines.get(each['op'], 1)}") for each in document]
    kept = ListEntry(types=frozenset(["default"]))
    return OpList("executorch", dict.fromkeys([*listed, *filter(is_primitive, sorted(kernels()))], kept))
