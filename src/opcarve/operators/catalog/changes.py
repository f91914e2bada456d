"""Finds what changed between two snapshots of the dispatcher."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from opcarve.common.records.census import Snapshot
from opcarve.common.records.diff import KernelChange, SchemaChange, SnapshotDiff

_Slot = tuple[str, str]
"""A slot of the dispatch table is an operator's name and a dispatch key."""


def _default_text(argument: Any) -> str:
    return repr(argument.default_value) if argument.has_default_value() else "none"


def _argument_changes(old_schema: Any, new_schema: Any) -> Iterator[str]:
    """Describe each difference between the arguments of two parsed schemas."""
    old_arguments = {argument.name: argument for argument in old_schema.arguments}
    new_arguments = {argument.name: argument for argument in new_schema.arguments}
    yield from (f"{name} was removed" for name in old_arguments if name not in new_arguments)
    for name, new in new_arguments.items():
        old = old_arguments.get(name)
        if old is None:
            yield f"{name} is new, {'with a default' if new.has_default_value() else 'and required'}"
            continue
        if str(new.type) != str(old.type):
            yield f"{name} went from {old.type} to {new.type}"
        if _default_text(old) != _default_text(new):
            yield f"the default of {name} went from {_default_text(old)} to {_default_text(new)}"
        if new.kwarg_only != old.kwarg_only:
            yield f"{name} is {'now' if new.kwarg_only else 'no longer'} keyword-only"
    old_order = [name for name in old_arguments if name in new_arguments]
    new_order = [name for name in new_arguments if name in old_arguments]
    if old_order != new_order:
        yield "arguments changed places"


def _schema_change(name: str, before: str, after: str) -> SchemaChange:
    # Imported here, so that comparing snapshots with equal schemas never pays for torch.
    from opcarve.common.torch_private.schemas import accepts_callers_of, parse_schema

    old, new = parse_schema(before), parse_schema(after)
    if old is None or new is None:
        return SchemaChange(name, before, after, None, ("this torch cannot parse the schema",))
    details = list(_argument_changes(old, new))
    if before.rpartition(" -> ")[2] != after.rpartition(" -> ")[2]:
        details.append("the returns changed")
    return SchemaChange(name, before, after, not accepts_callers_of(new, old), tuple(details))


def _schemas(snapshot: Snapshot) -> dict[str, str]:
    return {name: operator.schema for name, operator in snapshot.operators.items() if operator.schema}


def _kernels(snapshot: Snapshot) -> tuple[dict[_Slot, KernelChange], Counter[_Slot]]:
    """Return each slot's active kernel, and the number of kernels that it overrides."""
    active = {}
    overridden = Counter[_Slot]()
    for name, operator in snapshot.operators.items():
        for kernel in operator.kernels:
            if kernel.active:
                active[name, kernel.key] = KernelChange(name, kernel.key, kernel.source)
            else:
                overridden[name, kernel.key] += 1
    return active, overridden


def compare_snapshots(before: Snapshot, after: Snapshot, before_label: str, after_label: str) -> SnapshotDiff:
    """Return the changes in schemas, kernels and fallbacks. Source lines are left out: every release moves them."""
    old_schemas, new_schemas = _schemas(before), _schemas(after)
    old_kernels, old_overridden = _kernels(before)
    new_kernels, new_overridden = _kernels(after)
    old_fallbacks = {kernel.key for kernel in before.fallbacks}
    new_fallbacks = {kernel.key for kernel in after.fallbacks}
    changed_ops = [op for op in sorted(old_schemas.keys() & new_schemas.keys()) if old_schemas[op] != new_schemas[op]]
    shared = sorted(old_kernels.keys() & new_kernels.keys())
    changes: dict[str, Any] = {
        "added": tuple(sorted(new_schemas.keys() - old_schemas.keys())),
        "removed": tuple(sorted(old_schemas.keys() - new_schemas.keys())),
        "schemas_changed": tuple(_schema_change(op, old_schemas[op], new_schemas[op]) for op in changed_ops),
        "kernels_gained": tuple(new_kernels[slot] for slot in sorted(new_kernels.keys() - old_kernels.keys())),
        "kernels_lost": tuple(old_kernels[slot] for slot in sorted(old_kernels.keys() - new_kernels.keys())),
        "kernels_overridden": tuple(
            new_kernels[slot] for slot in shared if new_overridden[slot] > old_overridden[slot]
        ),
        "kernels_restored": tuple(new_kernels[slot] for slot in shared if new_overridden[slot] < old_overridden[slot]),
        "fallbacks_gained": tuple(sorted(new_fallbacks - old_fallbacks)),
        "fallbacks_lost": tuple(sorted(old_fallbacks - new_fallbacks)),
    }
    return SnapshotDiff("snapshot", before_label, after_label, same=not any(changes.values()), **changes)
