"""The results of `metrics`: what a compiler generated, and what it costs."""

from dataclasses import dataclass, field, fields
from typing import Any

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Site
from opcarve.common.records.weights import WeightInfo

KIND = "metrics"
"""The `kind` of a saved metrics file."""


@dataclass(frozen=True)
class KernelCost:
    """The cost of one generated function."""

    name: str
    kind: str
    """The kind of computation, such as `matmul` or `pointwise`."""
    operators: tuple[str, ...]
    """The operators that it computes."""
    sites: tuple[Site, ...]
    """The lines of the model that it comes from."""
    uses: int
    """The number of steps that share it."""
    flops: int | None
    """Its floating-point operations, summed over those steps. None if they cannot be counted."""
    bytes_moved: int
    """The bytes that it reads and writes, summed over those steps."""
    code_bytes: int
    """The size of its machine code."""
    weight_bytes: dict[str, int] = field(default_factory=dict, hash=False)
    """The bytes of the weights that it reads, by module. A weight that several kernels read counts for the first."""


@dataclass(frozen=True)
class CompilerMetrics(Tabular):
    """What one compiler generated for a model. In Python, each counter is also an attribute."""

    counters: dict[str, Any]
    """The compiler's figures, by name."""
    reasons: dict[str, str]
    """For each counter that is None, the reason."""
    kernels: tuple[KernelCost, ...] = ()
    shared_code: dict[str, int] = field(default_factory=dict)
    """The size in bytes of each function that belongs to no one kernel."""
    weights: tuple[WeightInfo, ...] = ()
    """How each weight is stored."""

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("counters", ()):
            return self.counters[name]
        raise AttributeError(name)


@dataclass(frozen=True)
class CounterChange:
    """A counter that differs between two results."""

    compiler: str
    name: str
    before: float | None
    after: float | None


@dataclass(frozen=True)
class KernelGrowth:
    """The change in the kernels of one kind that fuse the same operators. A figure is the later minus the earlier."""

    names: tuple[str, ...]
    operators: tuple[str, ...]
    sites: tuple[Site, ...]
    uses: int
    flops: int
    bytes_moved: int
    code_bytes: int


@dataclass(frozen=True)
class Excess:
    """A counter that is above its limit."""

    compiler: str
    name: str
    value: float
    limit: float
    source: str
    """Where the limit came from: `--max`, or the baseline's file."""
    kernels: tuple[KernelGrowth, ...]
    """The kernels that grew since the baseline or, without a baseline, the largest."""


@dataclass(frozen=True)
class MetricsResult(Tabular):
    """The costs of a model's generated code, and the limits that they exceed."""

    kind: str
    """It is always `metrics`."""
    ok: bool
    """Whether every counter is within its limit."""
    model: str
    compilers: dict[str, CompilerMetrics]
    """The metrics, by the compiler's name."""
    exceeded: tuple[Excess, ...]


def _known_fields(record: type[Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Return the stored fields that the record has, leaving out any that a later release added."""
    return {known.name: stored[known.name] for known in fields(record) if known.name in stored}


def _kernel_from_json(stored: dict[str, Any]) -> KernelCost:
    values = _known_fields(KernelCost, stored)
    values["operators"] = tuple(stored["operators"])
    values["sites"] = tuple(Site(**_known_fields(Site, site)) for site in stored["sites"])
    return KernelCost(**values)


def metrics_from_json(stored: dict[str, Any]) -> CompilerMetrics:
    """Return one compiler's metrics from their JSON form."""
    return CompilerMetrics(
        counters=dict(stored["counters"]),
        reasons=dict(stored["reasons"]),
        kernels=tuple(map(_kernel_from_json, stored["kernels"])),
        shared_code=dict(stored["shared_code"]),
        weights=tuple(WeightInfo(**_known_fields(WeightInfo, weight)) for weight in stored["weights"]),
    )
