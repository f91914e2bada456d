"""What a compiler generated, and what it costs."""

from dataclasses import dataclass, field, fields
from typing import Any

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Site
from opcarve.common.records.weights import WeightInfo

KIND = "metrics"


@dataclass(frozen=True)
class KernelCost:
    """One generated function. `flops` and `bytes_moved` are summed over its `uses` steps."""

    name: str
    kind: str
    operators: tuple[str, ...]
    sites: tuple[Site, ...]
    uses: int
    flops: int | None
    bytes_moved: int
    code_bytes: int
    weight_bytes: dict[str, int] = field(default_factory=dict, hash=False)
    """By module. A weight that several kernels read counts for the first."""


@dataclass(frozen=True)
class CompilerMetrics(Tabular):
    counters: dict[str, Any]
    reasons: dict[str, str]
    """Why a counter is None."""
    kernels: tuple[KernelCost, ...] = ()
    shared_code: dict[str, int] = field(default_factory=dict)
    """The bytes of each function that belongs to no one kernel."""
    weights: tuple[WeightInfo, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("counters", ()):
            return self.counters[name]
        raise AttributeError(name)


@dataclass(frozen=True)
class CounterChange:
    compiler: str
    name: str
    before: float | None
    after: float | None


@dataclass(frozen=True)
class KernelGrowth:
    """The kernels of one kind that fuse the same operators. Each figure is the later one less the earlier."""

    names: tuple[str, ...]
    operators: tuple[str, ...]
    sites: tuple[Site, ...]
    uses: int
    flops: int
    bytes_moved: int
    code_bytes: int


@dataclass(frozen=True)
class Excess:
    compiler: str
    name: str
    value: float
    limit: float
    source: str
    """`--max`, or the baseline's file."""
    kernels: tuple[KernelGrowth, ...]
    """Those that grew since the baseline; without one, the largest."""


@dataclass(frozen=True)
class MetricsResult(Tabular):
    kind: str
    ok: bool
    model: str
    compilers: dict[str, CompilerMetrics]
    exceeded: tuple[Excess, ...]


def _kernel_from(document: dict[str, Any]) -> KernelCost:
    """Fields that a later release added are left out."""
    known = {each.name: document[each.name] for each in fields(KernelCost) if each.name in document}
    sites = tuple(Site(each["file"], each["line"], each["module"]) for each in document["sites"])
    known |= {"operators": tuple(document["operators"]), "sites": sites}
    return KernelCost(**known)


def metrics_from_json(document: dict[str, Any]) -> CompilerMetrics:
    kernels = map(_kernel_from, document["kernels"])
    shared = dict(document.get("shared_code", {}))
    names = [each.name for each in fields(WeightInfo)]
    weights = (WeightInfo(**{name: each[name] for name in names}) for each in document.get("weights", ()))
    return CompilerMetrics(
        dict(document["counters"]), dict(document["reasons"]), tuple(kernels), shared, tuple(weights)
    )
