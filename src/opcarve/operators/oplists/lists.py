"""Defines an operator list, whatever its format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opcarve.common.records.select import Requirements
from opcarve.errors import InputError
from opcarve.runtime.upgrade import check_format

FORMAT = 1

_STAMP = re.compile(
    r"opcarve selection, format (?P<format>\d{1,9}), for (?P<runtime>\w+)"
    r"(?: on (?P<platform>\w+))?(?:, opset (?P<opset>\d{1,3}))?"
)


@dataclass(frozen=True)
class ListEntry:
    """An entry holds what a list says of one operator."""

    root: bool = True
    """A model calls the operator itself, and not only through another's kernel."""
    all_overloads: bool = False
    training: bool = False
    types: frozenset[str] = frozenset()
    """These types are kept, in the notation of the list's format."""
    models: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stamp:
    """The stamp is the line by which opcarve knows a list of its own, which covers more than a model's default run."""

    runtime: str
    platform: str | None = None
    opset: int | None = None

    def __str__(self) -> str:
        platform = f" on {self.platform}" if self.platform else ""
        opset = f", opset {self.opset}" if self.opset else ""
        return f"opcarve selection, format {FORMAT}, for {self.runtime}{platform}{opset}"


@dataclass(frozen=True)
class OpList:
    """An operator list holds the operators and types that a selective build of a runtime keeps."""

    runtime: str
    """It is `pytorch`, `executorch`, `onnxruntime`, or `names` for a flat list."""
    entries: dict[str, ListEntry]
    stamp: Stamp | None = None
    all_operators: bool = False
    """Every operator is kept, listed or not."""
    global_types: frozenset[str] | None = None
    """No kernel keeps any other type. It is None where the list sets no such limit."""
    custom_classes: tuple[str, ...] = ()
    build_features: tuple[str, ...] = ()
    """A PyTorch list with `global_types` keeps these and `custom_classes` besides its kernels."""
    warnings: tuple[str, ...] = field(default=(), compare=False)

    def find(self, name: str) -> ListEntry | None:
        """Return the entry that selects a PyTorch overload: its own, or one for all overloads of its operator."""
        if name in self.entries:
            return self.entries[name]
        family = self.entries.get(name.partition(".")[0])
        return family if family and family.all_overloads else None


def read_stamp(lines: list[str], path: str) -> Stamp | None:
    """Return the first stamp among the lines, which may be comments."""
    for line in lines:
        if match := _STAMP.match(line.lstrip("# \t")):
            check_format(path, int(match["format"]), FORMAT)
            return Stamp(match["runtime"], match["platform"], int(match["opset"]) if match["opset"] else None)
    return None


def merge_requirements(stamp: Stamp, models: Mapping[str, Requirements]) -> OpList:
    """Return one list for all the models, which are given by label. It does not depend on their order."""
    entries: dict[str, ListEntry] = {}
    for label, requirements in sorted(models.items()):
        for need in requirements.needs:
            entry = entries.get(need.name, ListEntry(root=False))
            labels = entry.models if label in entry.models else (*entry.models, label)
            entries[need.name] = ListEntry(root=entry.root or need.root, types=entry.types | need.types, models=labels)
    return OpList(stamp.runtime, dict(sorted(entries.items())), stamp)


def with_traced(oplist: OpList, traced: OpList, path: str) -> OpList:
    """Join a PyTorch list with what an instrumented build saw: more operators, and each kernel's dtypes."""
    if traced.runtime != "pytorch" or not traced.global_types:
        raise InputError(f"{path} has no kernel_metadata that limits dtypes; give the file that model_tracer wrote")
    entries = dict(oplist.entries)
    for name, traced_entry in traced.entries.items():
        entry = entries.get(name, ListEntry(root=False))
        entries[name] = replace(entry, root=entry.root or traced_entry.root, all_overloads=traced_entry.all_overloads)
    return replace(traced, entries=dict(sorted(entries.items())), stamp=oplist.stamp, warnings=())
