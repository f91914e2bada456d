"""The plan of `run`: which handler runs each call."""

from dataclasses import dataclass

from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Site


@dataclass(frozen=True)
class PlannedCall:
    """One call of the model, with the handler that runs it."""

    op: str
    site: Site
    handler: str
    piece: int | None
    """The index of its partition in `pieces`. None for a call that is computed once beforehand, or whose result nothing
    needs."""
    declined: dict[str, str]
    """Why each earlier handler declined it."""
    revised_from: str | None
    """The overload that the model calls, if that holds a scalar and `op` took its place."""


@dataclass(frozen=True)
class PlannedPiece:
    """A partition of the model: the calls that one handler runs together."""

    handler: str
    calls: int
    """The number of its calls."""


@dataclass(frozen=True)
class RunPlan(Tabular):
    """How a model's calls are shared among the handlers."""

    handlers: tuple[str, ...]
    """The handlers, in the order in which each call is offered to them."""
    calls: tuple[PlannedCall, ...]
    pieces: tuple[PlannedPiece, ...]
    """The partitions."""
