"""What changed between two saved results. Each kind of result has a record of its own."""

from dataclasses import dataclass

from opcarve.common.records.metrics import CounterChange, KernelGrowth
from opcarve.common.records.tabular import Tabular


@dataclass(frozen=True)
class Diff(Tabular):
    kind: str
    before: str
    after: str
    same: bool


@dataclass(frozen=True)
class SchemaChange:
    op: str
    before: str
    after: str
    breaks_callers: bool | None
    """None where this torch cannot parse one of the two."""
    details: tuple[str, ...]


@dataclass(frozen=True, order=True)
class KernelChange:
    op: str
    key: str
    source: str | None


@dataclass(frozen=True)
class SnapshotDiff(Diff):
    added: tuple[str, ...]
    removed: tuple[str, ...]
    schemas_changed: tuple[SchemaChange, ...]
    kernels_gained: tuple[KernelChange, ...]
    kernels_lost: tuple[KernelChange, ...]
    kernels_overridden: tuple[KernelChange, ...]
    kernels_restored: tuple[KernelChange, ...]
    """Overridden before, and no longer."""
    fallbacks_gained: tuple[str, ...]
    fallbacks_lost: tuple[str, ...]


@dataclass(frozen=True)
class EntryChange:
    op: str
    gained: tuple[str, ...]
    lost: tuple[str, ...]


@dataclass(frozen=True)
class ListDiff(Diff):
    added: tuple[str, ...]
    removed: tuple[str, ...]
    changed: tuple[EntryChange, ...]
    """Entries of both lists whose types or flags differ. The list's own settings have the name `*`."""


@dataclass(frozen=True)
class MetricsDiff(Diff):
    counters: tuple[CounterChange, ...]
    kernels: tuple[KernelGrowth, ...]
