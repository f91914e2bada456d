"""What a list lacks of one need, by the rules of the build that reads it."""

from opcarve.common.records.select import Need
from opcarve.operators.oplists.kernel_keys import dtype_names, kernel_dtypes
from opcarve.operators.oplists.lists import OpList
from opcarve.operators.oplists.ort_config import split_name


def absence(oplist: OpList, name: str) -> str | None:
    """Why a PyTorch or ExecuTorch operator is not selected; None if it is."""
    if oplist.everything or oplist.find(name):
        return None
    family = name.partition(".")[0]
    others = [each for each in oplist.entries if each.partition(".")[0] == family]
    return f"{name} is not in the list" + (f", which has only {', '.join(others)}" if others else "")


def _executorch(oplist: OpList, need: Need) -> str | None:
    from opcarve.operators.vendors.executorch.selection import is_primitive

    entry = oplist.entries.get(need.name)
    if absent := absence(oplist, need.name):
        return absent
    if is_primitive(need.name) or (oplist.everything and not (entry and entry.types)):
        return None
    if entry is None or not entry.types:
        return f"{need.name} has no et_kernel_metadata, so no kernel is registered"
    kept, needed = kernel_dtypes(entry.types), kernel_dtypes(need.types)
    lacking = set() if kept is None or needed is None else needed - kept
    return f"{need.name} is listed without the dtype {', '.join(dtype_names(lacking))}" if lacking else None


def _onnxruntime(oplist: OpList, need: Need) -> str | None:
    from opcarve.operators.vendors.onnx.selection import always_kept, kernel_ranges

    domain, version, op = split_name(need.name)
    # The build keeps a kernel if any listed opset lies in its range.
    ranges = [each for each in kernel_ranges().get((domain, op), ()) if each[0] <= version <= each[1]]
    listed = {parts[1]: name for name in oplist.entries if (parts := split_name(name))[::2] == (domain, op)}
    if not oplist.everything and not any(first <= each <= last for each in listed for first, last in ranges):
        return f"{need.name} is not in the list" + (f", which has only {', '.join(listed.values())}" if listed else "")
    kept = oplist.entries[next(iter(listed.values()))].types if listed else frozenset()
    limited = {each.partition(": ")[0] for each in kept}
    lacking = []
    for item in sorted(need.types - kept):
        slot, _, names = item.partition(": ")
        allowed = slot not in limited and (oplist.global_types is None or oplist.global_types >= set(names.split()))
        if not allowed and not (slot == "inputs 0" and always_kept(domain, op, names)):
            lacking.append(f"{names} ({slot})")
    return f"{need.name} is listed without the type {', '.join(lacking)}" if lacking else None


def shortfall(oplist: OpList, need: Need) -> str | None:
    """One line on what is missing; None if the list meets the need."""
    if oplist.runtime == "executorch":
        return _executorch(oplist, need)
    return _onnxruntime(oplist, need) if oplist.runtime == "onnxruntime" else absence(oplist, need.name)
