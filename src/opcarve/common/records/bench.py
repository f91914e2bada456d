"""What `bench` reports."""

from collections.abc import Mapping
from dataclasses import dataclass

from opcarve.common.records.tabular import Tabular

OURS = "opcarve"
MAX_CONTENTION = 0.1
"""Past this, a latency says more about the machine's other work than about the runtime."""


@dataclass(frozen=True)
class Work:
    """What one run of the model asks of any runtime."""

    flops: int | None
    """Two for each multiply-add of the matmuls, convolutions and attention; None if torch cannot count them."""
    bytes: int
    """The inputs, the outputs and the weights that are read, each once."""


@dataclass(frozen=True)
class Roofline:
    """What the machine gave at the benchmark's thread count."""

    peak_gflops: float
    memory_gb_per_s: float
    working_set_gb_per_s: float
    """The rate of reading as many bytes as the model does, which may fit in a cache."""
    floor_ms: float | None
    """The model's arithmetic at the peak or its bytes at that rate, whichever takes longer."""
    precision_peak_gflops: float | None = None
    """With a narrower `--precision`, the peak of the instructions that it multiplies with."""


@dataclass(frozen=True)
class RuntimeResult:
    """One runtime's figures, or the reason that it has none."""

    version: str
    settings: str | None = None
    reason: str | None = None
    latency_ms: float | None = None
    """The median of `round_ms`."""
    spread_ms: float | None = None
    """The interquartile range of all timed runs."""
    round_ms: tuple[float, ...] = ()
    """Each round's median."""
    runs: int = 0
    contention: float | None = None
    """The share of its turns that its threads spent waiting for a core; near zero on a quiet machine."""
    roofline_share: float | None = None
    cold_start_ms: float | None = None
    cold_starts: int = 0
    peak_rss_bytes: int | None = None
    code_bytes: int | None = None
    max_error: float | None = None
    mismatch: str | None = None
    """What in its result is outside the tolerance that builds are held to."""
    imports_torch: bool | None = None
    artifact_bytes: int | None = None
    preparation_s: float | None = None
    preparation_cpu_s: float | None = None
    preparation_reused: bool = False
    """Whether the artifact and its preparation time come from an earlier run."""


@dataclass(frozen=True)
class BenchResult(Tabular):
    ok: bool
    """Whether opcarve's own build was measured."""
    model: str
    inputs: Mapping[str, tuple[int, ...]]
    threads: int
    rounds: int
    precision: str
    cpu: str
    processor: str
    work: Work
    roofline: Roofline
    runtimes: Mapping[str, RuntimeResult]


@dataclass(frozen=True, kw_only=True)
class TaskRuntimeResult:
    """One runtime's figures at a task, or the reason that it has none."""

    version: str | None = None
    settings: str | None = None
    reason: str | None = None
    per_second: float | None = None
    """The benchmark's `amount` over the median of `round_seconds`."""
    round_seconds: tuple[float, ...] = ()
    first_token_ms: float | None = None
    """From a prompt to its reply's first token."""
    contention: float | None = None
    """The share of its turns that its threads spent waiting for a core; near zero on a quiet machine."""
    cold_start_ms: float | None = None
    """From starting Python to the first answer."""
    peak_rss_bytes: int | None = None
    imports_torch: bool | None = None
    difference: float | None = None
    """Of its answers from the reference's. None if the reference was not measured."""


@dataclass(frozen=True, kw_only=True)
class TaskBenchResult(Tabular):
    ok: bool
    """Whether opcarve's own build was measured."""
    model: str
    task: str
    precision: str
    threads: int
    rounds: int
    processor: str
    amount: float
    """The work of one turn, in `unit`."""
    unit: str
    reference: str
    """The runtime whose answers the others' are compared with."""
    difference: str
    """What a runtime's `difference` is."""
    runtimes: Mapping[str, TaskRuntimeResult]
