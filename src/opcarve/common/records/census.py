"""What PyTorch's dispatcher holds: every registration, and the counts that `census` prints."""

from dataclasses import dataclass, field

from opcarve.common.records.diff import SnapshotDiff
from opcarve.common.records.tabular import Tabular


@dataclass(frozen=True, slots=True)
class Kernel:
    """A function that is registered with the dispatcher for one dispatch key."""

    key: str
    """The dispatch key, such as `CPU`."""
    source: str | None
    """Where it was registered, as `file:line` within its package. None if torch does not record that."""
    python: bool = False
    """Whether it was registered from Python."""
    active: bool = True
    """False if a later registration for the same key has overridden it."""
    fallthrough: bool = False
    """Whether it only passes the call on to the next key."""


@dataclass(frozen=True, slots=True)
class Operator:
    """An operator in the dispatcher, with its registered kernels."""

    schema: str | None
    """Its schema, or None for a name that has kernels and was never defined."""
    source: str | None
    """Where it was defined."""
    python: bool
    """Whether it was defined from Python."""
    kernels: tuple[Kernel, ...]

    @property
    def keys(self) -> set[str]:
        """The dispatch keys for which it has an active kernel."""
        return {kernel.key for kernel in self.kernels if kernel.active}


@dataclass(frozen=True)
class Snapshot:
    """Every registration in one process's dispatcher, as `census -o` saves it."""

    versions: dict[str, str]
    imports: tuple[str, ...]
    """The modules that were imported first."""
    libraries: tuple[str, ...]
    """The shared libraries that were loaded first."""
    fallbacks: tuple[Kernel, ...]
    """The kernels that serve every operator for their dispatch key."""
    operators: dict[str, Operator]


@dataclass(frozen=True)
class Coverage:
    """How one dispatch key serves the schemas. The four parts add up to the number of schemas."""

    key: str
    kernel: int
    """The number of schemas that have a kernel for the key."""
    composite: int
    """The number that are served by a composite of other operators."""
    fallback: int
    """The number that are served by the key's fallback."""
    missing: tuple[str, ...]
    """The operators that it does not serve."""


@dataclass(frozen=True)
class Census(Tabular):
    """The counts of the schemas and the kernels in PyTorch's dispatcher."""

    versions: dict[str, str]
    imports: tuple[str, ...]
    """The modules that `--import` loaded."""
    libraries: tuple[str, ...]
    """The shared libraries that `--load-library` loaded."""
    schemas: int
    """The number of operators that have a schema."""
    implementations: int
    """The number of active kernels."""
    by_dispatch_key: dict[str, int]
    """The active kernels of each dispatch key."""
    by_namespace: dict[str, int]
    """The schemas of each namespace."""
    python_implementations: int
    """The number of active kernels that were registered from Python."""
    python_by_dispatch_key: dict[str, int]
    python_schemas: int
    """The number of schemas that were defined from Python."""
    python_by_namespace: dict[str, int]
    inactive_implementations: int
    """The number of kernels that a later registration has overridden."""
    inactive_by_dispatch_key: dict[str, int]
    backend_fallbacks: tuple[str, ...]
    """The dispatch keys that have a fallback."""
    without_schema: tuple[str, ...]
    """The names that have kernels and were never defined."""
    changes: SnapshotDiff | None
    """What the imports and the libraries changed, or None if there were none."""
    coverage: Coverage | None
    """How the key given with `--key` serves the schemas, or None without it."""
    snapshot: Snapshot = field(repr=False)
