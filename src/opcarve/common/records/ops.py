"""What `ops` reports: a model's operators, or the support table."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Site, Verdict


@dataclass(frozen=True)
class OperatorUse:
    op: str
    count: int
    dtypes: tuple[str, ...]
    """Of the tensors that its calls take and give."""
    sites: tuple[Site, ...]
    support: Mapping[str, Verdict] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelOperators(Tabular):
    model: str
    core: bool
    calls: int
    targets: tuple[str, ...]
    operators: tuple[OperatorUse, ...]
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of opcarve, torch and the targets' tools."""


@dataclass(frozen=True)
class Symbolic:
    """The parameters of a legacy ONNX symbolic function, which need not be the schema's."""

    required: tuple[str, ...]
    optional: tuple[str, ...]


@dataclass(frozen=True)
class SupportRow:
    op: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    returns: tuple[str, ...]
    schema: str | None
    """None for a name that only the legacy exporter knows; its arguments are then the symbolic function's."""
    support: Mapping[str, Verdict]
    opsets: Mapping[str, tuple[int, ...]]
    """By exporter, `onnx` and `onnx-legacy`, when some target is an ONNX one."""
    symbolic: Symbolic | None


@dataclass(frozen=True)
class SupportTable(Tabular):
    targets: tuple[str, ...]
    operators: tuple[SupportRow, ...]
    versions: Mapping[str, str] = field(default_factory=dict)
    """Of opcarve, torch and the targets' tools, which are what the table describes."""
