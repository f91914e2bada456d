"""The results of `build`, most of which a build's manifest repeats."""

from dataclasses import dataclass
from typing import Literal

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.task import TaskVerification
from opcarve.common.records.verdicts import Gap, Site
from opcarve.common.records.weights import WeightInfo

Cause = Literal["failure", "shape", "export", "tie", "rounding", "unstable", "quantisation", "divergence", "task"]
"""The kinds of reason for which a verification fails."""


@dataclass(frozen=True)
class Divergence:
    """The first step of a build whose result differs from eager PyTorch's."""

    kernel: str
    """The name of the step's C function."""
    operators: tuple[str, ...]
    """The operators that the kernel computes."""
    sites: tuple[Site, ...]
    """The lines of the model that it comes from."""
    problem: str
    """How its result differs."""

    def __str__(self) -> str:
        lines = ", ".join(f"{site} {site.module}".rstrip() for site in self.sites)
        return f"the first kernel to diverge is {self.kernel} ({', '.join(self.operators)}) at {lines}"


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """An output that is outside the tolerance, but passes because it is about as near to float64's as eager's is."""

    entry: str
    output: str
    float64_error: float
    """The build's largest absolute difference from the result in float64."""
    eager_float64_error: float
    """Eager PyTorch's largest absolute difference from that result."""
    factor: int
    """How many times larger than eager's error the build's is allowed to be."""


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How near an output of a quantised build is to the original model's, on the user's samples if there are any."""

    entry: str
    output: str
    samples: int
    """The number of samples that were compared."""
    cosine: float
    """The mean cosine similarity of the vectors along the output's last axis."""
    top1_agreement: float | None
    """For logits, the share of those vectors whose largest element is the same as the model's."""
    kl_divergence: float | None
    """For logits, the mean KL divergence of the build's distribution from the model's, in nats."""


@dataclass(frozen=True)
class Verification:
    """The result of comparing a build with eager PyTorch."""

    ok: bool | None
    """Whether it passed. None if the build could not be run here; the figures are then of its sources compiled for this
    machine."""
    samples: int
    """The number of sets of inputs that were compared, the examples included."""
    max_error: float
    """The largest absolute difference that was found."""
    rtol: float | None
    """The relative tolerance that the user gave, or None if the default applied."""
    atol: float | None
    """The absolute tolerance that the user gave, or None if the default applied."""
    problem: str | None = None
    """After a failure, what differed."""
    relative_error: float | None = None
    """For a quantised build, the largest error of an output against float32, as a share of the output's norm."""
    error_bound: float | None = None
    """The largest `relative_error` that passes."""
    divergence: Divergence | None = None
    """After a failure, the first step that differs, if one was found."""
    cpu: str | None = None
    """The CPU that the verified code was compiled for. It differs from the build's if this machine cannot run that."""
    emulator: str | None = None
    """The program that ran the build, if this machine could not do so by itself."""
    unverified: str | None = None
    """Why the build, or its code for some CPUs, could not be run."""
    given_samples: int = 0
    """How many of `samples` were the user's own."""
    skipped: tuple[str, ...] = ()
    """Each sample that was not compared, with the reason."""
    rounding: tuple[Rounding, ...] = ()
    """The outputs that passed only by comparison with float64."""
    notes: tuple[str, ...] = ()
    """What a user who compares the build with eager should know."""
    cause: Cause | None = None
    """After a failure, its kind."""
    remedy: str | None = None
    """After a failure, what to try."""
    task: TaskVerification | None = None
    """For a build with a task, the comparison from raw inputs to answers."""
    kernel_error: float | None = None
    """For a quantised build, the largest difference from a model that is given the same rounded numbers. It measures
    the kernels apart from the quantisation."""
    quality: tuple[Quality, ...] = ()
    """For a quantised build, how near each output is to the original model's."""


@dataclass(frozen=True)
class KernelInfo:
    """A generated C function, which may serve several identical layers."""

    name: str
    kind: str
    """The kind of computation, such as `matmul` or `pointwise`."""
    operators: tuple[str, ...]
    """The operators that it computes."""
    sites: tuple[Site, ...]
    """The lines of the model that it comes from."""
    uses: int
    """The number of steps that share it."""


@dataclass(frozen=True)
class BuildResult(Tabular):
    """A finished build."""

    ok: bool
    model: str
    name: str
    """The prefix of its files and its C functions."""
    folder: str
    cpu: str
    precision: str
    operators: tuple[str, ...]
    """The model's operators that were kept."""
    kernels: tuple[KernelInfo, ...]
    code_bytes: int
    """The size of `library`."""
    weight_bytes: int
    """The size of the weights file."""
    arena_bytes: int
    """The working memory at the example sizes."""
    verification: Verification
    target: str
    library: str
    """The name of the library's file. For a Cortex-M, `code_bytes` counts only its code and constants."""
    entries: tuple[str, ...] = ()
    """The names of the entries. It is empty for a model that was given alone."""
    weights: tuple[WeightInfo, ...] = ()
    """How each weight is stored."""
    variants: int = 0
    """How many times the model was exported again, for sizes at which the first export does not hold."""
    holes: tuple[str, ...] = ()
    """The sizes within the dynamic ranges that the build refuses, with the reasons."""
    memory_bytes: int = 0
    """The header's `NAME_MEMORY_BYTES`: all that a context on one thread needs, with its state and its arena."""
    advice: tuple[str, ...] = ()
    """Other options that would make this build faster on this machine."""
    like: str | None = None
    """The earlier build whose library this one keeps."""
    files_to_ship: tuple[str, ...] = ()
    """With `like`, the files that a program with that library needs: the weights, and any of a task's that changed."""


@dataclass(frozen=True)
class BuildRefusal:
    """Why a build was refused: some calls have no kernel, or verification failed."""

    ok: bool
    model: str
    gaps: tuple[Gap, ...]
    """The calls that have no kernel."""
    verification: Verification | None
    """The failed verification, or None if the build did not get that far."""
