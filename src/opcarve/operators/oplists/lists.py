"""An operator list, whatever its format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opcarve.common.records.select import Requirements
from opcarve.errors import InputError

FORMAT = 1

_STAMP = re.compile(r"opcarve selection, format (\d{1,9}), for (\w+)(?: on (\w+))?(?:, opset (\d{1,3}))?")


@dataclass(frozen=True)
class ListEntry:
    root: bool = True
    all_overloads: bool = False
    training: bool = False
    types: frozenset[str] = frozenset()
    """In the notation of the list's format."""
    models: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stamp:
    """The line by which opcarve knows a list of its own, which covers more than a model's default run."""

    runtime: str
    platform: str | None = None
    opset: int | None = None

    def __str__(self) -> str:
        platform = f" on {self.platform}" if self.platform else ""
        opset = f", opset {self.opset}" if self.opset else ""
        return f"opcarve selection, format {FORMAT}, for {self.runtime}{platform}{opset}"


@dataclass(frozen=True)
class OpList:
    runtime: str
    """`pytorch`, `executorch`, `onnxruntime`, or `names` for a flat list."""
    entries: dict[str, ListEntry]
    stamp: Stamp | None = None
    everything: bool = False
    """Every operator is kept, listed or not."""
    global_types: frozenset[str] | None = None
    """The only types that any kernel keeps; None where the list sets no such limit."""
    custom_classes: tuple[str, ...] = ()
    build_features: tuple[str, ...] = ()
    """With `custom_classes`, what a PyTorch list keeps besides kernels if it has `global_types`."""
    warnings: tuple[str, ...] = field(default=(), compare=False)

    def find(self, name: str) -> ListEntry | None:
        """The entry that selects a PyTorch operator."""
        family = self.entries.get(name.partition(".")[0])
        return self.entries.get(name) or (family if family and family.all_overloads else None)


def read_stamp(lines: list[str], path: str) -> Stamp | None:
    match = next(filter(None, (_STAMP.match(line.lstrip("# \t")) for line in lines)), None)
    if match is None:
        return None
    if int(match[1]) != FORMAT:
        raise InputError(f"{path} has format {match[1]}, and this opcarve reads {FORMAT}; upgrade opcarve")
    return Stamp(match[2], match[3], int(match[4]) if match[4] else None)


def merge_requirements(stamp: Stamp, models: Mapping[str, Requirements]) -> OpList:
    """One list for all the models. It does not depend on their order."""
    entries: dict[str, ListEntry] = {}
    for label, found in sorted(models.items()):
        for need in found.needs:
            old = entries.get(need.name, ListEntry(root=False))
            users = old.models if label in old.models else (*old.models, label)
            entries[need.name] = ListEntry(old.root or need.root, types=old.types | need.types, models=users)
    return OpList(stamp.runtime, dict(sorted(entries.items())), stamp)


def with_traced(oplist: OpList, traced: OpList, path: str) -> OpList:
    """A PyTorch list, joined with what an instrumented build saw: more operators, and each kernel's dtypes."""
    if traced.runtime != "pytorch" or not traced.global_types:
        raise InputError(f"{path} has no kernel_metadata that limits dtypes; give the file that model_tracer wrote")
    entries = dict(oplist.entries)
    for name, entry in traced.entries.items():
        own = entries.get(name, ListEntry(root=False))
        entries[name] = replace(own, root=own.root or entry.root, all_overloads=entry.all_overloads)
    return replace(traced, entries=dict(sorted(entries.items())), stamp=oplist.stamp, warnings=())
