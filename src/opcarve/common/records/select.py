"""What a model needs of a runtime, and the results of `select`."""

from dataclasses import dataclass, field

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Site


@dataclass(frozen=True)
class Need:
    """One operator that a runtime's list must hold, with the reason. An operator may have several needs."""

    name: str
    why: str
    root: bool = True
    """Whether the model calls it directly, and not only through another operator."""
    types: frozenset[str] = frozenset()
    """The types that it is needed for, in the notation of the runtime's list format."""
    usual: bool = True
    """False if only other inputs, settings or build options than the default ones need it."""
    sites: tuple[Site, ...] = ()


@dataclass(frozen=True)
class Requirements:
    """All that one model needs of a runtime."""

    needs: tuple[Need, ...]
    covered: tuple[str, ...] = ()
    """The runs or graphs that the needs were read from."""
    caveats: tuple[str, ...] = ()
    """What the needs may miss."""


@dataclass(frozen=True)
class SelectedOperator:
    """One operator of the list."""

    name: str
    root: bool
    """Whether a model calls it directly, and not only through another operator."""
    types: tuple[str, ...]
    """The types that it is selected for, in the notation of the runtime's list format."""
    models: tuple[str, ...]
    """The models that need it."""


@dataclass(frozen=True)
class GeneratedFile:
    """A source file that the runtime's code generator wrote from the list."""

    name: str
    kept: int
    """The number of registrations that it holds."""
    total: int
    """The number that it would hold without the list."""


@dataclass(frozen=True)
class ProvedRunner:
    """A runner that was built from the list, and that gave eager PyTorch's answers."""

    bytes: int
    """Its size, stripped and built for size."""
    full_bytes: int
    """The size of the same runner with every portable kernel."""


@dataclass(frozen=True)
class Selection(Tabular):
    """The operators that a runtime must include to run the given models."""

    runtime: str
    platform: str | None
    models: tuple[str, ...]
    operators: tuple[SelectedOperator, ...]
    covered: dict[str, tuple[str, ...]]
    """The traces or graphs that were read, by model."""
    proved: tuple[str, ...]
    """What has been shown of the list."""
    not_proved: tuple[str, ...]
    """What has not been shown."""
    output: str | None
    """The file that was written."""
    generated: tuple[GeneratedFile, ...]
    """The files that `--generate` wrote."""
    text: str = field(repr=False)
    """The list as it is written."""
    settings: tuple[str, ...] = ()
    """The arguments that make the runtime's build use the list, for `cmake` or for ONNX Runtime's `build.sh`."""
    runner: ProvedRunner | None = None
    """The runner that `--prove` built, or None without it."""
