"""What changed between two snapshots."""

from collections import Counter

from opcarve.common.records.census import Snapshot
from opcarve.common.records.diff import KernelChange, SchemaChange, SnapshotDiff


def _schema_change(name: str, before: str, after: str) -> SchemaChange:
    # Imported here, so that comparing snapshots with equal schemas never pays for torch.
    from opcarve.common.torch_private.schemas import accepts_callers_of, parse_schema

    old, new = parse_schema(before), parse_schema(after)
    if old is None or new is None:
        return SchemaChange(name, before, after, None, ("this torch cannot parse the schema",))
    olds, news = ({argument.name: argument for argument in schema.arguments} for schema in (old, new))
    details = [f"{key} was removed" for key in olds if key not in news]
    for key, argument in news.items():
        if key not in olds:
            details.append(f"{key} is new, {'with a default' if argument.has_default_value() else 'and required'}")
            continue
        if str(argument.type) != str(olds[key].type):
            details.append(f"{key} went from {olds[key].type} to {argument.type}")
        defaults = [repr(each.default_value) if each.has_default_value() else "none" for each in (olds[key], argument)]
        if defaults[0] != defaults[1]:
            details.append(f"the default of {key} went from {defaults[0]} to {defaults[1]}")
        if argument.kwarg_only != olds[key].kwarg_only:
            details.append(f"{key} is {'now' if argument.kwarg_only else 'no longer'} keyword-only")
    if [key for key in olds if key in news] != [key for key in news if key in olds]:
        details.append("arguments changed places")
    if before.rpartition(" -> ")[2] != after.rpartition(" -> ")[2]:
        details.append("the returns changed")
    return SchemaChange(name, before, after, not accepts_callers_of(new, old), tuple(details))


def _kernels(snapshot: Snapshot) -> tuple[dict[tuple[str, str], KernelChange], Counter[tuple[str, str]]]:
    """By operator and key: the active kernel, and how many it overrides."""
    every = [(name, kernel) for name, operator in snapshot.operators.items() for kernel in operator.kernels]
    active = {(name, each.key): KernelChange(name, each.key, each.source) for name, each in every if each.active}
    return active, Counter((name, each.key) for name, each in every if not each.active)


def compare_snapshots(before: Snapshot, after: Snapshot, before_label: str, after_label: str) -> SnapshotDiff:
    """Source lines are not compared: every release moves them."""
    old, new = ({name: op.schema for name, op in each.operators.items() if op.schema} for each in (before, after))
    (old_kernels, old_hidden), (new_kernels, new_hidden) = _kernels(before), _kernels(after)
    old_fallbacks, new_fallbacks = ({kernel.key for kernel in each.fallbacks} for each in (before, after))
    both = sorted(old_kernels.keys() & new_kernels.keys())
    parts = (
        tuple(sorted(new.keys() - old.keys())),
        tuple(sorted(old.keys() - new.keys())),
        tuple(_schema_change(op, old[op], new[op]) for op in sorted(old.keys() & new.keys()) if old[op] != new[op]),
        tuple(new_kernels[slot] for slot in sorted(new_kernels.keys() - old_kernels.keys())),
        tuple(old_kernels[slot] for slot in sorted(old_kernels.keys() - new_kernels.keys())),
        tuple(new_kernels[slot] for slot in both if new_hidden[slot] > old_hidden[slot]),
        tuple(new_kernels[slot] for slot in both if new_hidden[slot] < old_hidden[slot]),
        tuple(sorted(new_fallbacks - old_fallbacks)),
        tuple(sorted(old_fallbacks - new_fallbacks)),
    )
    return SnapshotDiff("snapshot", before_label, after_label, not any(parts), *parts)
