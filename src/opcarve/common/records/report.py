"""What `report` puts on its page."""

from collections.abc import Mapping
from dataclasses import dataclass

from opcarve.common.records.bench import BenchResult, Roofline, Work
from opcarve.common.records.build import BuildResult
from opcarve.common.records.check import CheckResult
from opcarve.common.records.metrics import KernelCost
from opcarve.common.records.ops import OperatorUse
from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Gap


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    text: str


@dataclass(frozen=True)
class KernelSpeed:
    """One kernel over the steps that a run takes, which control flow can make fewer than it serves."""

    name: str
    kind: str
    steps: int
    milliseconds: float
    flops: int | None
    bytes_moved: int


@dataclass(frozen=True)
class Timing:
    """Each time is the least of `runs`, since other work on the machine only adds to it."""

    processor: str
    threads: int
    runs: int
    milliseconds: float
    work: Work
    roofline: Roofline
    kernels: tuple[KernelSpeed, ...]
    """The slowest first."""


@dataclass(frozen=True)
class NotBuilt:
    reason: str
    gaps: tuple[Gap, ...] = ()


@dataclass(frozen=True)
class Report(Tabular):
    ok: bool
    """The model builds, and every target that was not skipped takes it."""
    model: str
    inputs: Mapping[str, str]
    """Each example tensor's dtype and shape."""
    versions: Mapping[str, str]
    check: CheckResult
    operators: tuple[OperatorUse, ...]
    source: tuple[SourceLine, ...]
    build: BuildResult | None
    """Its folder is not kept."""
    not_built: NotBuilt | None
    kernels: tuple[KernelCost, ...]
    shared_code: Mapping[str, int]
    """The bytes of each function that belongs to no one kernel."""
    timing: Timing | None
    bench: BenchResult | None
