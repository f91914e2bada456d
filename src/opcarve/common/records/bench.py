"""The results of `bench`."""

from collections.abc import Mapping
from dataclasses import dataclass

from opcarve.common.records.tabular import Tabular

OURS = "opcarve"
"""The name of opcarve's own build among the runtimes."""
MAX_CONTENTION = 0.1
"""Above this `contention`, a latency says more about the machine's other work than about the runtime."""


@dataclass(frozen=True)
class Work:
    """The arithmetic and the memory traffic that one run of the model needs in any runtime."""

    flops: int | None
    """Two for each multiply-add of the matmuls, convolutions and attention. None if torch cannot count them."""
    bytes: int
    """The bytes of the inputs, the outputs and the weights that are read, each counted once."""


@dataclass(frozen=True)
class Roofline:
    """The machine's measured limits at the benchmark's thread count."""

    peak_gflops: float
    """The peak rate of float32 multiply-adds in registers."""
    memory_gb_per_s: float
    """The rate of reading a buffer that is too large for the CPU's caches."""
    working_set_gb_per_s: float
    """The rate of reading as many bytes as the model does, which may fit in a CPU cache."""
    floor_ms: float | None
    """The least possible latency: the model's arithmetic at the peak or its bytes at that rate, whichever takes
    longer."""
    precision_peak_gflops: float | None = None
    """With a `--precision` below float32, the peak rate of the instructions that it multiplies with."""


@dataclass(frozen=True)
class RuntimeResult:
    """One runtime's measurements of a model, or the reason that it has none."""

    version: str
    settings: str | None = None
    """How the runtime was configured."""
    reason: str | None = None
    """Why the runtime was not measured, or None if it was."""
    latency_ms: float | None = None
    """The median of `round_ms`."""
    spread_ms: float | None = None
    """The interquartile range of all timed runs."""
    round_ms: tuple[float, ...] = ()
    """The median latency of each round."""
    runs: int = 0
    """The number of timed runs."""
    contention: float | None = None
    """The share of the timed period that its threads spent waiting for a core. It is near zero on a quiet machine."""
    roofline_share: float | None = None
    """The roofline's `floor_ms` divided by the latency. None for a quantised runtime."""
    cold_start_ms: float | None = None
    """The time from importing the runtime to its first result, as the median of `cold_starts` fresh processes."""
    cold_starts: int = 0
    peak_rss_bytes: int | None = None
    """The peak resident memory of its process, with Python, NumPy and the mapped weights."""
    code_bytes: int | None = None
    """The size of the runtime's shared libraries that the process loaded."""
    max_error: float | None = None
    """The largest absolute difference of its first result from eager PyTorch's."""
    mismatch: str | None = None
    """What in its result is outside the tolerance that builds must meet, or None."""
    imports_torch: bool | None = None
    """Whether running it imports torch."""
    artifact_bytes: int | None = None
    """The size of the files that were prepared for it."""
    preparation_s: float | None = None
    """The time taken to convert or compile the model for it."""
    preparation_cpu_s: float | None = None
    """The processor time of the same work."""
    preparation_reused: bool = False
    """Whether the artifact and its preparation time come from an earlier run."""


@dataclass(frozen=True)
class BenchResult(Tabular):
    """The result of benchmarking a model in opcarve and in other runtimes."""

    ok: bool
    """Whether opcarve's own build was measured."""
    model: str
    inputs: Mapping[str, tuple[int, ...]]
    """The shape of each input."""
    threads: int
    rounds: int
    precision: str
    cpu: str
    """The CPU that opcarve's build was compiled for."""
    processor: str
    """The name of this machine's processor."""
    work: Work
    roofline: Roofline
    runtimes: Mapping[str, RuntimeResult]
    """The measurements, by the runtime's name."""


@dataclass(frozen=True, kw_only=True)
class TaskRuntimeResult:
    """One runtime's measurements of a task, or the reason that it has none."""

    version: str | None = None
    settings: str | None = None
    """How the runtime was configured."""
    reason: str | None = None
    """Why the runtime was not measured, or None if it was."""
    per_second: float | None = None
    """The throughput: the benchmark's `amount` divided by the median of `round_seconds`."""
    round_seconds: tuple[float, ...] = ()
    """The time that each round took."""
    first_token_ms: float | None = None
    """The time from a prompt to the first token of its reply."""
    contention: float | None = None
    """The share of the timed period that its threads spent waiting for a core. It is near zero on a quiet machine."""
    cold_start_ms: float | None = None
    """The time from starting Python to the first answer."""
    peak_rss_bytes: int | None = None
    """The peak resident memory of its process."""
    imports_torch: bool | None = None
    """Whether running it imports torch."""
    difference: float | None = None
    """How far its answers are from the reference's. None if the reference was not measured."""


@dataclass(frozen=True, kw_only=True)
class TaskBenchResult(Tabular):
    """The result of benchmarking a task, from raw inputs to answers, in opcarve and in other runtimes."""

    ok: bool
    """Whether opcarve's own build was measured."""
    model: str
    task: str
    precision: str
    threads: int
    rounds: int
    processor: str
    """The name of this machine's processor."""
    amount: float
    """The work that a runtime does in one round, counted in `unit`."""
    unit: str
    reference: str
    """The runtime whose answers the others' are compared with."""
    difference: str
    """The measure that each runtime's `difference` is given in."""
    runtimes: Mapping[str, TaskRuntimeResult]
    """The measurements, by the runtime's name."""
