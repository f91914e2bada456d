"""Finds what a list lacks of one need, by the rules of the build that reads it."""

from collections.abc import Iterable

from opcarve.common.records.select import Need
from opcarve.operators.oplists.kernel_keys import dtype_names, kernel_dtypes
from opcarve.operators.oplists.lists import OpList
from opcarve.operators.oplists.ort_config import split_name


def _not_listed(name: str, relatives: Iterable[str]) -> str:
    listed = ", ".join(relatives)
    return f"{name} is not in the list" + (f", which has only {listed}" if listed else "")


def why_absent(oplist: OpList, name: str) -> str | None:
    """Return why the list does not select a PyTorch or ExecuTorch operator, or None if it does."""
    if oplist.all_operators or oplist.find(name):
        return None
    family = name.partition(".")[0]
    return _not_listed(name, (listed for listed in oplist.entries if listed.partition(".")[0] == family))


def _executorch_shortfall(oplist: OpList, need: Need) -> str | None:
    from opcarve.operators.vendors.executorch.selection import is_primitive

    if reason := why_absent(oplist, need.name):
        return reason
    if is_primitive(need.name):
        return None
    entry = oplist.entries.get(need.name)
    if entry is None or not entry.types:
        return None if oplist.all_operators else f"{need.name} has no et_kernel_metadata, so no kernel is registered"
    kept, needed = kernel_dtypes(entry.types), kernel_dtypes(need.types)
    if kept is None or needed is None or needed <= kept:
        return None
    return f"{need.name} is listed without the dtype {', '.join(dtype_names(needed - kept))}"


def _onnxruntime_shortfall(oplist: OpList, need: Need) -> str | None:
    from opcarve.operators.vendors.onnx.selection import always_kept, kernels_at

    needed = split_name(need.name)
    listed = [name for name in oplist.entries if split_name(name).operator == needed.operator]
    # The build keeps a kernel if any listed opset lies in its range.
    has_kernel = any(split_name(name).opset in opsets for name in listed for opsets in kernels_at(*needed))
    if not oplist.all_operators and not has_kernel:
        return _not_listed(need.name, listed)
    kept_types = oplist.entries[listed[0]].types if listed else frozenset()
    limited_slots = {item.partition(": ")[0] for item in kept_types}
    lacking = []
    for item in sorted(need.types - kept_types):
        slot, _, type_names = item.partition(": ")
        is_allowed_globally = oplist.global_types is None or oplist.global_types >= set(type_names.split())
        if slot not in limited_slots and is_allowed_globally:
            continue
        if not (slot == "inputs 0" and always_kept(needed.domain, needed.op, type_names)):
            lacking.append(f"{type_names} ({slot})")
    return f"{need.name} is listed without the type {', '.join(lacking)}" if lacking else None


def shortfall(oplist: OpList, need: Need) -> str | None:
    """Return one line on what the list lacks, or None if it meets the need."""
    if oplist.runtime == "executorch":
        return _executorch_shortfall(oplist, need)
    if oplist.runtime == "onnxruntime":
        return _onnxruntime_shortfall(oplist, need)
    return why_absent(oplist, need.name)
