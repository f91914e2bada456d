"""Where the time of one run went."""

from dataclasses import dataclass, field

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Site


@dataclass(frozen=True)
class Span:
    """One kernel's turn, by `time.perf_counter_ns`."""

    name: str
    operators: tuple[str, ...]
    sites: tuple[Site, ...]
    start: int
    end: int


@dataclass(frozen=True)
class PieceTime:
    piece: int
    handler: str
    milliseconds: float


@dataclass(frozen=True)
class KernelTime:
    piece: int
    name: str
    operators: tuple[str, ...]
    sites: tuple[Site, ...]
    calls: int
    milliseconds: float


@dataclass(frozen=True)
class LineTime:
    file: str | None
    line: int | None
    milliseconds: float


@dataclass(frozen=True)
class Profile(Tabular):
    milliseconds: float
    pieces: tuple[PieceTime, ...]
    kernels: tuple[KernelTime, ...]
    lines: tuple[LineTime, ...]
    timeline: tuple[tuple[Span, tuple[Span, ...]], ...] = field(repr=False)
    """Each piece, with its kernels."""
