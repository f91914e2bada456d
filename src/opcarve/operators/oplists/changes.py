"""Finds what changed between two operator lists."""

from collections.abc import Iterator

from opcarve.common.records.diff import EntryChange, ListDiff
from opcarve.errors import InputError
from opcarve.operators.oplists.lists import ListEntry, OpList


def _entry_properties(entry: ListEntry, runtime: str) -> set[str]:
    """Return an entry's types, and for PyTorch the flags that are set."""
    properties = set(entry.types)
    if runtime == "pytorch":
        flags = {"root": entry.root, "training": entry.training, "all overloads": entry.all_overloads}
        properties.update(name for name, is_set in flags.items() if is_set)
    return properties


def _list_properties(oplist: OpList) -> set[str]:
    properties = {"all types"} if oplist.global_types is None else set(oplist.global_types)
    if oplist.all_operators:
        properties.add("all operators")
    return properties


def _entry_changes(before: OpList, after: OpList) -> Iterator[EntryChange]:
    """Yield the change in the lists' own settings, under the name `*`, and in each entry that both have."""
    properties = {"*": (_list_properties(before), _list_properties(after))}
    for name in sorted(before.entries.keys() & after.entries.keys()):
        properties[name] = (
            _entry_properties(before.entries[name], before.runtime),
            _entry_properties(after.entries[name], after.runtime),
        )
    for name, (old, new) in properties.items():
        if old != new:
            yield EntryChange(name, gained=tuple(sorted(new - old)), lost=tuple(sorted(old - new)))


def compare_lists(before: OpList, after: OpList, before_label: str, after_label: str) -> ListDiff:
    """Return the changes between two lists for one runtime. Beside a flat list, only names are compared."""
    runtimes = {before.runtime, after.runtime}
    has_flat_list = "names" in runtimes
    if len(runtimes) > 1 and (not has_flat_list or "onnxruntime" in runtimes):
        kinds = f"{before_label} is a list for {before.runtime} and {after_label} for {after.runtime}"
        raise InputError(f"{kinds.replace('for names', 'of PyTorch names')}; give two lists for one runtime")
    changed = () if has_flat_list else tuple(_entry_changes(before, after))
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
