"""What the dispatcher holds: every registration, and the counts that `census` prints."""

from dataclasses import dataclass, field

from opcarve.common.records.diff import SnapshotDiff
from opcarve.common.records.tabular import Tabular


@dataclass(frozen=True, slots=True)
class Kernel:
    key: str
    source: str | None
    """`file:line` within its package; None where torch does not record one."""
    python: bool = False
    active: bool = True
    """False once a later registration for the same key has overridden it."""
    fallthrough: bool = False


@dataclass(frozen=True, slots=True)
class Operator:
    schema: str | None
    """None for a name that has kernels and was never defined."""
    source: str | None
    python: bool
    kernels: tuple[Kernel, ...]

    @property
    def keys(self) -> set[str]:
        return {kernel.key for kernel in self.kernels if kernel.active}


@dataclass(frozen=True)
class Snapshot:
    versions: dict[str, str]
    imports: tuple[str, ...]
    libraries: tuple[str, ...]
    fallbacks: tuple[Kernel, ...]
    operators: dict[str, Operator]


@dataclass(frozen=True)
class Coverage:
    """How one dispatch key serves the schemas. The four parts add up to their number."""

    key: str
    kernel: int
    composite: int
    fallback: int
    missing: tuple[str, ...]


@dataclass(frozen=True)
class Census(Tabular):
    versions: dict[str, str]
    imports: tuple[str, ...]
    libraries: tuple[str, ...]
    schemas: int
    implementations: int
    by_dispatch_key: dict[str, int]
    by_namespace: dict[str, int]
    python_implementations: int
    python_by_dispatch_key: dict[str, int]
    python_schemas: int
    python_by_namespace: dict[str, int]
    inactive_implementations: int
    inactive_by_dispatch_key: dict[str, int]
    backend_fallbacks: tuple[str, ...]
    without_schema: tuple[str, ...]
    changes: SnapshotDiff | None
    """What the imports and libraries changed; None without any."""
    coverage: Coverage | None
    snapshot: Snapshot = field(repr=False)
