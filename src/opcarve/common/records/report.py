"""The results that `report` puts on its page."""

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
    """A line of the model's source, with its text."""

    file: str
    line: int
    text: str


@dataclass(frozen=True)
class KernelSpeed:
    """The measured time and the cost of one kernel, over all its steps in one run."""

    name: str
    kind: str
    steps: int
    """The number of its steps that the run took. Control flow can make that fewer than it serves."""
    milliseconds: float
    flops: int | None
    bytes_moved: int


@dataclass(frozen=True)
class Timing:
    """The speed of a build. Each time is the least of `runs`, since other work on the machine only adds to it."""

    processor: str
    threads: int
    runs: int
    milliseconds: float
    work: Work
    roofline: Roofline
    kernels: tuple[KernelSpeed, ...]
    """The kernels, with the slowest first."""


@dataclass(frozen=True)
class NotBuilt:
    """Why a model could not be built."""

    reason: str
    gaps: tuple[Gap, ...] = ()
    """The calls that have no kernel."""


@dataclass(frozen=True)
class Report(Tabular):
    """Everything on a model's report page."""

    ok: bool
    """Whether the model builds, and every target that was not skipped takes it."""
    model: str
    inputs: Mapping[str, str]
    """The dtype and the shape of each example tensor."""
    versions: Mapping[str, str]
    check: CheckResult
    operators: tuple[OperatorUse, ...]
    source: tuple[SourceLine, ...]
    build: BuildResult | None
    """The build, whose folder is not kept. None if the model could not be built."""
    not_built: NotBuilt | None
    kernels: tuple[KernelCost, ...]
    shared_code: Mapping[str, int]
    """The size in bytes of each function that belongs to no one kernel."""
    timing: Timing | None
    bench: BenchResult | None
