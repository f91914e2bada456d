"""What a model needs of a runtime, and what `select` reports."""

from dataclasses import dataclass, field

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Site


@dataclass(frozen=True)
class Need:
    """One entry that a runtime's list must hold. A name may have several, one for each reason."""

    name: str
    why: str
    root: bool = True
    types: frozenset[str] = frozenset()
    """In the notation of the runtime's list format."""
    usual: bool = True
    """False if only other inputs, settings or build options than the default ones need it."""
    sites: tuple[Site, ...] = ()


@dataclass(frozen=True)
class Requirements:
    needs: tuple[Need, ...]
    covered: tuple[str, ...] = ()
    """The runs or graphs that the needs were read from."""
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class SelectedOperator:
    name: str
    root: bool
    types: tuple[str, ...]
    models: tuple[str, ...]


@dataclass(frozen=True)
class GeneratedFile:
    name: str
    kept: int
    total: int


@dataclass(frozen=True)
class ProvedRunner:
    """A runner that was built from the list, and that gave eager's answers. Both are stripped, and built for size."""

    bytes: int
    full_bytes: int
    """Of the same runner with every portable kernel."""


@dataclass(frozen=True)
class Selection(Tabular):
    runtime: str
    platform: str | None
    models: tuple[str, ...]
    operators: tuple[SelectedOperator, ...]
    covered: dict[str, tuple[str, ...]]
    """By model, the traces or graphs that were read."""
    proved: tuple[str, ...]
    not_proved: tuple[str, ...]
    output: str | None
    """The file that was written."""
    generated: tuple[GeneratedFile, ...]
    """Empty without `--generate`."""
    text: str = field(repr=False)
    """The list as it is written."""
    settings: tuple[str, ...] = ()
    """What makes the runtime's build use the list: arguments for `cmake`, or for ONNX Runtime's `build.sh`."""
    runner: ProvedRunner | None = None
    """None without `--prove`."""
