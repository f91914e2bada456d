"""Which handler runs each call."""

from dataclasses import dataclass

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Site


@dataclass(frozen=True)
class PlannedCall:
    op: str
    site: Site
    handler: str
    piece: int | None
    """None for a call that is computed once beforehand, or whose result nothing needs."""
    declined: dict[str, str]
    """Each earlier handler's reason."""
    revised_from: str | None
    """The overload in the model, where it held a scalar and `op` took its place."""


@dataclass(frozen=True)
class PlannedPiece:
    handler: str
    calls: int


@dataclass(frozen=True)
class RunPlan(Tabular):
    handlers: tuple[str, ...]
    calls: tuple[PlannedCall, ...]
    pieces: tuple[PlannedPiece, ...]
