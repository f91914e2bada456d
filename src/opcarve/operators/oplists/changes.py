"""What changed between two operator lists."""

from opcarve.common.records.diff import EntryChange, ListDiff
from opcarve.errors import InputError
from opcarve.operators.oplists.lists import ListEntry, OpList


def _properties(entry: ListEntry, flags: bool) -> set[str]:
    named = {"root": entry.root, "training": entry.training, "all overloads": entry.all_overloads}
    return {*entry.types, *(name for name, value in named.items() if value and flags)}


def _settings(oplist: OpList) -> set[str]:
    types = {"all types"} if oplist.global_types is None else set(oplist.global_types)
    return types | ({"all operators"} if oplist.everything else set())


def compare_lists(before: OpList, after: OpList, before_label: str, after_label: str) -> ListDiff:
    """A flat list has names only, so beside one only names are compared."""
    runtimes = {before.runtime, after.runtime}
    if len(runtimes) > 1 and ("names" not in runtimes or "onnxruntime" in runtimes):
        kinds = f"{before_label} is a list for {before.runtime} and {after_label} for {after.runtime}"
        raise InputError(f"{kinds.replace('for names', 'of PyTorch names')}; give two lists for one runtime")
    pairs = {}
    if "names" not in runtimes:
        flags = before.runtime == "pytorch"
        pairs["*"] = _settings(before), _settings(after)
        for name in sorted(before.entries.keys() & after.entries.keys()):
            pairs[name] = _properties(before.entries[name], flags), _properties(after.entries[name], flags)
    changed = tuple(
        EntryChange(name, tuple(sorted(new - old)), tuple(sorted(old - new)))
        for name, (old, new) in pairs.items()
        if old != new
    )
    added = tuple(sorted(after.entries.keys() - before.entries.keys()))
    removed = tuple(sorted(before.entries.keys() - after.entries.keys()))
    return ListDiff(
        kind="list",
        before=before_label,
        after=after_label,
        same=not (added or removed or changed),
        added=added,
        removed=removed,
        changed=changed,
    )
