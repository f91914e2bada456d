"""Reads and writes the YAML list that PyTorch (`SELECTED_OP_LIST`) and ExecuTorch (`selected_operators.yaml`) share."""

from dataclasses import replace
from typing import Any, TypeVar

import yaml

from opcarve.common import extras
from opcarve.errors import InputError
from opcarve.operators.oplists.kernel_keys import KERNEL_KEY
from opcarve.operators.oplists.lists import ListEntry, OpList, Stamp, read_stamp
from opcarve.operators.oplists.names import OperatorNames, closest, suggestion, torch_names
from opcarve.operators.oplists.safe_yaml import YamlFile

_LIST_KEYS = (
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
_TYPE_DESCRIPTIONS: dict[type, str] = {bool: "true or false", dict: "a mapping", list: "a list"}
_EXECUTORCH_NAMESPACES = ("executorch_prim", "dim_order_ops")
_NEVER_WRAP = 1 << 20

_Value = TypeVar("_Value")


def write(oplist: OpList) -> str:
    """Return the list's YAML, with the stamp in its `debug_info`."""
    for_executorch = oplist.runtime == "executorch"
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
    for tagged in sorted(oplist.global_types or ()):
        tag, _, dtype = tagged.rpartition(": ")
        dtypes_by_tag.setdefault(tag, []).append(dtype)
    kernel_keys = {name: sorted(entry.types) for name, entry in oplist.entries.items()}
    document = {
        "debug_info": [str(oplist.stamp)],
        "include_all_operators": False,
        # Only an instrumented build of PyTorch can trace dtypes and custom classes. Without its trace, all stay.
        "include_all_non_op_selectives": not for_executorch and oplist.global_types is None,
        "operators": operators,
        "kernel_metadata": dtypes_by_tag,
        "et_kernel_metadata": kernel_keys if for_executorch else {},
        "custom_classes": list(oplist.custom_classes),
        "build_features": list(oplist.build_features),
    }
    return yaml.safe_dump(document, sort_keys=False, width=_NEVER_WRAP)


def _get(mapping: dict[Any, Any], key: Any, default: _Value, where: str) -> _Value:
    """Return a key's value, which must have the type of its default."""
    value = default if mapping.get(key) is None else mapping[key]
    if type(value) is not type(default):
        raise InputError(f"{where}: {str(key)[:80]} must be {_TYPE_DESCRIPTIONS[type(default)]}; correct it")
    return value


def _get_list(mapping: dict[Any, Any], key: Any, where: str) -> list[Any]:
    return _get(mapping, key, [], where)


def _get_mapping(mapping: dict[Any, Any], key: Any, where: str) -> dict[Any, Any]:
    return _get(mapping, key, {}, where)


def _debug_info(mapping: dict[Any, Any], where: str) -> list[str]:
    return [line for line in _get_list(mapping, "debug_info", where) if isinstance(line, str)]


def _check_keys(mapping: dict[Any, Any], allowed: tuple[str, ...], file: YamlFile) -> None:
    for key in mapping:
        if key not in allowed:
            shown = str(key)[:80]
            raise InputError(
                f"{file.where(key)}: unknown key {shown!r}; {suggestion(closest(shown, allowed, 0.5)[:1])}"
            )


def _is_for_executorch(document: dict[Any, Any], names: list[str], stamp: Stamp | None) -> bool:
    """Tell the two runtimes' lists apart. PyTorch's would never hold out-variants alone."""
    if stamp:
        return stamp.runtime == "executorch"
    if document.get("et_kernel_metadata"):
        return True
    only_out_variants = bool(names) and all(name.endswith((".out", "_out")) for name in names)
    return only_out_variants or any(name.startswith(_EXECUTORCH_NAMESPACES) for name in names)


def _executorch_names(path: str) -> OperatorNames:
    extras.require("executorch", f"checking the names in {path}")
    from opcarve.capture.export.tracing import quiet_torch

    with quiet_torch():
        from opcarve.operators.vendors.executorch.programs import kernels
    return torch_names(kernels())


def _read_entries(
    file: YamlFile, operators: dict[Any, Any], names: OperatorNames
) -> tuple[dict[str, ListEntry], list[str]]:
    """Return the entries under `operators`, and a warning for each name that the build would not recognise."""
    entries = {}
    warnings = []
    for typed in operators:
        where = file.where(typed)
        name = names.resolve(str(typed), where)
        fields = _get_mapping(operators, typed, where)
        _check_keys(fields, _ENTRY_KEYS, file)
        if name != typed:
            warnings.append(f"{where}: read {typed} as {name}; the build itself selects nothing for that spelling")
        # An absent flag is true for the vendor's parser.
        entries[name] = ListEntry(
            root=_get(fields, "is_root_operator", True, where),
            training=_get(fields, "is_used_for_training", True, where),
            all_overloads=_get(fields, "include_all_overloads", True, where),
            models=tuple(_debug_info(fields, where)),
        )
    return entries, warnings


def _read_kernel_keys(file: YamlFile, names: OperatorNames) -> dict[str, frozenset[str]]:
    """Return ExecuTorch's kernel keys by operator."""
    metadata = _get_mapping(file.document, "et_kernel_metadata", file.path)
    keys_by_name = {}
    for typed in metadata:
        name = names.resolve(str(typed), file.where(typed))
        keys = _get_list(metadata, typed, file.where(typed))
        for key in keys:
            if not isinstance(key, str) or not KERNEL_KEY.fullmatch(key):
                remedy = "write `default` or `v1/6;0,1|6;0,1`"
                raise InputError(f"{file.where(key)}: {str(key)[:80]!r} is not a kernel key; {remedy}")
        keys_by_name[name] = frozenset(keys)
    return keys_by_name


def _read_tagged_dtypes(file: YamlFile) -> frozenset[str]:
    """Return PyTorch's `kernel_metadata` as items such as `add_stub: Float`."""
    by_tag = _get_mapping(file.document, "kernel_metadata", file.path)
    return frozenset(f"{tag}: {dtype}" for tag in by_tag for dtype in _get_list(by_tag, tag, file.path))


def read(file: YamlFile) -> OpList:
    """Read a list for either runtime, and check its keys and names."""
    document, path = file.document, file.path
    _check_keys(document, _LIST_KEYS, file)
    stamp = read_stamp(_debug_info(document, path), path)
    operators = _get_mapping(document, "operators", path)
    for_executorch = _is_for_executorch(document, list(map(str, operators)), stamp)
    names = _executorch_names(path) if for_executorch else torch_names()
    entries, warnings = _read_entries(file, operators, names)
    for name, keys in _read_kernel_keys(file, names).items():
        if name in entries:
            entries[name] = replace(entries[name], types=keys)
    all_operators = _get(document, "include_all_operators", False, path)
    tagged_dtypes = _read_tagged_dtypes(file)
    all_types = for_executorch or all_operators or _get(document, "include_all_non_op_selectives", False, path)
    return OpList(
        runtime="executorch" if for_executorch else "pytorch",
        entries=entries,
        stamp=stamp,
        all_operators=all_operators,
        global_types=None if all_types else tagged_dtypes,
        custom_classes=tuple(map(str, _get_list(document, "custom_classes", path))),
        build_features=tuple(map(str, _get_list(document, "build_features", path))),
        warnings=tuple(warnings),
    )


def read_for_cmake(file: YamlFile) -> OpList:
    """Read the `- op: NAME` entries that ExecuTorch's CMake takes. Each keeps all dtypes, and every primitive stays."""
    if not all(isinstance(item, dict) and isinstance(item.get("op"), str) for item in file.document):
        raise InputError(f"{file.path} has an entry that is not `- op: NAME`; correct it")
    names = _executorch_names(file.path)
    from opcarve.operators.vendors.executorch.programs import kernels
    from opcarve.operators.vendors.executorch.selection import is_primitive

    listed = [names.resolve(item["op"], file.where(item["op"])) for item in file.document]
    primitives = filter(is_primitive, sorted(kernels()))
    return OpList("executorch", dict.fromkeys([*listed, *primitives], ListEntry(types=frozenset(["default"]))))
