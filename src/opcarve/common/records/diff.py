"""The results of `diff`, with one record for each kind of file that it compares."""

from dataclasses import dataclass

from opcarve.common.records.metrics import CounterChange, KernelGrowth
from opcarve.common.records.tabular import Tabular


@dataclass(frozen=True)
class Diff(Tabular):
    """The fields that every comparison of two saved files has."""

    kind: str
    """The kind of the two files."""
    before: str
    after: str
    same: bool
    """Whether they have no differences."""


@dataclass(frozen=True)
class SchemaChange:
    """An operator whose schema changed."""

    op: str
    before: str
    after: str
    breaks_callers: bool | None
    """Whether the change breaks existing calls, by torch's own rule. None if this torch cannot parse one of the
    schemas."""
    details: tuple[str, ...]


@dataclass(frozen=True, order=True)
class KernelChange:
    """A kernel that came, went, or was overridden or restored."""

    op: str
    key: str
    """Its dispatch key."""
    source: str | None
    """Where it was registered."""


@dataclass(frozen=True)
class SnapshotDiff(Diff):
    """The differences between two snapshots of the dispatcher."""

    added: tuple[str, ...]
    """The operators that only the second has."""
    removed: tuple[str, ...]
    """The operators that only the first has."""
    schemas_changed: tuple[SchemaChange, ...]
    kernels_gained: tuple[KernelChange, ...]
    kernels_lost: tuple[KernelChange, ...]
    kernels_overridden: tuple[KernelChange, ...]
    kernels_restored: tuple[KernelChange, ...]
    """The kernels that were overridden in the first, and are active in the second."""
    fallbacks_gained: tuple[str, ...]
    """The dispatch keys that gained a fallback."""
    fallbacks_lost: tuple[str, ...]
    """The dispatch keys that lost theirs."""


@dataclass(frozen=True)
class EntryChange:
    """An operator that is in both lists, with the types and flags that it gained and lost."""

    op: str
    gained: tuple[str, ...]
    lost: tuple[str, ...]


@dataclass(frozen=True)
class ListDiff(Diff):
    """The differences between two operator lists."""

    added: tuple[str, ...]
    """The operators that only the second has."""
    removed: tuple[str, ...]
    """The operators that only the first has."""
    changed: tuple[EntryChange, ...]
    """The operators whose types or flags differ. The list's own settings appear under the name `*`."""


@dataclass(frozen=True)
class MetricsDiff(Diff):
    """The differences between two saved results of `metrics`."""

    counters: tuple[CounterChange, ...]
    kernels: tuple[KernelGrowth, ...]
