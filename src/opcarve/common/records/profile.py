"""The profile of `run`: where the time of one run went."""

from dataclasses import dataclass, field

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Site


@dataclass(frozen=True)
class Span:
    """One run of a kernel or a partition, timed by `time.perf_counter_ns`."""

    name: str
    operators: tuple[str, ...]
    sites: tuple[Site, ...]
    start: int
    end: int


@dataclass(frozen=True)
class PieceTime:
    """The time that one partition took."""

    piece: int
    """The index of the partition in the plan's `pieces`."""
    handler: str
    milliseconds: float


@dataclass(frozen=True)
class KernelTime:
    """The time that one kernel took, over all its calls."""

    piece: int
    """The index of its partition in the plan's `pieces`."""
    name: str
    operators: tuple[str, ...]
    sites: tuple[Site, ...]
    calls: int
    milliseconds: float


@dataclass(frozen=True)
class LineTime:
    """The time that is attributed to one line of the model."""

    file: str | None
    line: int | None
    milliseconds: float


@dataclass(frozen=True)
class Profile(Tabular):
    """The time of one run, by partition, by kernel and by line of the model."""

    milliseconds: float
    pieces: tuple[PieceTime, ...]
    kernels: tuple[KernelTime, ...]
    lines: tuple[LineTime, ...]
    timeline: tuple[tuple[Span, tuple[Span, ...]], ...] = field(repr=False)
    """The span of each partition, with the spans of its kernels."""
