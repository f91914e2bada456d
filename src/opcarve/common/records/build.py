"""What `build` reports, and what a build's manifest says."""

from dataclasses import dataclass
from typing import Literal

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.task import TaskVerification
from opcarve.common.records.verdicts import Gap, Site
from opcarve.common.records.weights import WeightInfo

Cause = Literal["failure", "shape", "export", "tie", "rounding", "unstable", "quantisation", "divergence", "task"]
"""Why a verification failed."""


@dataclass(frozen=True)
class Divergence:
    """The first step whose result differs from eager's."""

    kernel: str
    operators: tuple[str, ...]
    sites: tuple[Site, ...]
    problem: str

    def __str__(self) -> str:
        lines = ", ".join(f"{site} {site.module}".rstrip() for site in self.sites)
        return f"the first kernel to diverge is {self.kernel} ({', '.join(self.operators)}) at {lines}"


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """An output that is outside the tolerance and right all the same: it is about as near to float64's as eager is."""

    entry: str
    output: str
    float64_error: float
    """The build's largest absolute difference from the result in float64."""
    eager_float64_error: float
    factor: int
    """How many times eager's errors the build's may be."""


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How near an output of a build with narrow weights is to the model's, on the user's samples if there are any."""

    entry: str
    output: str
    samples: int
    cosine: float
    """The mean over the vectors along its last axis."""
    top1_agreement: float | None
    """For scores: the share of those vectors whose largest element is the same one."""
    kl_divergence: float | None
    """For scores: the mean divergence of the build's distribution from the model's, in nats."""


@dataclass(frozen=True)
class Verification:
    ok: bool | None
    """None if the built code could not be run. The figures are then of its sources compiled for this machine."""
    samples: int
    """How many sets of inputs were compared, the examples included."""
    max_error: float
    rtol: float | None
    """The tolerances that the user gave; None where the default applied."""
    atol: float | None
    problem: str | None = None
    relative_error: float | None = None
    """For narrow weights: the largest error of an output against float32, as a share of the output's length."""
    error_bound: float | None = None
    divergence: Divergence | None = None
    cpu: str | None = None
    """What the verified code was compiled for. It differs from the build's if this machine cannot run that."""
    emulator: str | None = None
    """The program that ran it, if this machine could not by itself."""
    unverified: str | None = None
    """Why the build, or some of its CPUs, could not be run."""
    given_samples: int = 0
    """How many of `samples` were the user's own."""
    skipped: tuple[str, ...] = ()
    """Each sample that was not compared, with the reason."""
    rounding: tuple[Rounding, ...] = ()
    """The outputs that passed by the rule of float64."""
    notes: tuple[str, ...] = ()
    """What a user who compares the build with eager should know."""
    cause: Cause | None = None
    """After a failure, what kind it is."""
    remedy: str | None = None
    task: TaskVerification | None = None
    """For a build with a task, the comparison from raw inputs to answers."""
    kernel_error: float | None = None
    """For narrow weights: the largest difference from the model when that is given the build's rounded numbers."""
    quality: tuple[Quality, ...] = ()


@dataclass(frozen=True)
class KernelInfo:
    """One generated C function, which may serve several identical layers."""

    name: str
    kind: str
    operators: tuple[str, ...]
    sites: tuple[Site, ...]
    uses: int
    """How many steps share it."""


@dataclass(frozen=True)
class BuildResult(Tabular):
    ok: bool
    model: str
    name: str
    folder: str
    cpu: str
    precision: str
    operators: tuple[str, ...]
    """The model's operators that were kept."""
    kernels: tuple[KernelInfo, ...]
    code_bytes: int
    weight_bytes: int
    """The size of the weights file."""
    arena_bytes: int
    """The working memory at the example sizes."""
    verification: Verification
    target: str
    library: str
    """The name of the file that `code_bytes` measures. For a Cortex-M, those are its code and constants alone."""
    entries: tuple[str, ...] = ()
    """Empty for a model that was given alone."""
    weights: tuple[WeightInfo, ...] = ()
    variants: int = 0
    """How many times the model was exported again, for sizes that the first export does not hold at."""
    holes: tuple[str, ...] = ()
    """The sizes within the dynamic ranges that the build refuses, with the reasons."""
    memory_bytes: int = 0
    """The header's `NAME_MEMORY_BYTES`: all that a context on one thread needs, with its state and its arena."""
    advice: tuple[str, ...] = ()
    """Other options that would make this build faster on this machine."""


@dataclass(frozen=True)
class BuildRefusal:
    """Why nothing was installed: calls without a kernel, or a failed verification."""

    ok: bool
    model: str
    gaps: tuple[Gap, ...]
    verification: Verification | None
