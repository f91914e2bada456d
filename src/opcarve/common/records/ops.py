"""The results of `ops`: a model's operators, or the support table."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Site, Verdict


@dataclass(frozen=True)
class OperatorUse:
    """How a model uses one operator."""

    op: str
    count: int
    """The number of its calls."""
    dtypes: tuple[str, ...]
    """The dtypes of the tensors that its calls take and return."""
    sites: tuple[Site, ...]
    """The lines of the model that call it."""
    support: Mapping[str, Verdict] = field(default_factory=dict)
    """Each target's verdict on it."""


@dataclass(frozen=True)
class ModelOperators(Tabular):
    """The operators that a model calls."""

    model: str
    core: bool
    """Whether the model was first decomposed to core ATen."""
    calls: int
    """The number of calls in the model."""
    targets: tuple[str, ...]
    operators: tuple[OperatorUse, ...]
    versions: Mapping[str, str] = field(default_factory=dict)
    """The versions of opcarve, torch and the targets' tools."""


@dataclass(frozen=True)
class Symbolic:
    """The parameters of a legacy ONNX symbolic function, which may differ from those of the operator's schema."""

    required: tuple[str, ...]
    optional: tuple[str, ...]


@dataclass(frozen=True)
class SupportRow:
    """One operator's row of the support table."""

    op: str
    required: tuple[str, ...]
    """Its required arguments."""
    optional: tuple[str, ...]
    """Its optional arguments."""
    returns: tuple[str, ...]
    schema: str | None
    """Its schema. None for a name that only the legacy ONNX exporter knows, whose arguments are then the symbolic
    function's."""
    support: Mapping[str, Verdict]
    """Each target's verdict on it."""
    opsets: Mapping[str, tuple[int, ...]]
    """If any target is an ONNX one, the opsets in which each exporter, `onnx` and `onnx-legacy`, has it."""
    symbolic: Symbolic | None


@dataclass(frozen=True)
class SupportTable(Tabular):
    """Which operators each target supports, by the targets' own registries."""

    targets: tuple[str, ...]
    operators: tuple[SupportRow, ...]
    versions: Mapping[str, str] = field(default_factory=dict)
    """The versions of opcarve, torch and the targets' tools, which the table describes."""
