"""The results of `explain`."""

from dataclasses import dataclass
from typing import Literal

from opcarve.common.records.census import Kernel
from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Verdict

Route = Literal["kernel", "composite", "autograd", "fallback", "fallthrough", "error"]


@dataclass(frozen=True)
class Dispatch:
    """What the dispatcher runs for one operator and one dispatch key."""

    route: Route
    source: str | None
    """Where that was registered."""
    python: bool
    """Whether it was registered from Python."""


@dataclass(frozen=True)
class Decomposition:
    """How an operator is rewritten as other operators."""

    kind: Literal["composite", "core", "optional"]
    """`composite` is always applied, `core` is applied on the way to core ATen, and `optional` only if a compiler
    asks."""
    source: str | None
    """Where the decomposition is defined."""
    into: tuple[str, ...]
    """The operators that it becomes on float32 matrices and default arguments, or on a sample call if it takes no such
    call."""


@dataclass(frozen=True)
class Overload:
    """All that is known of one overload of an operator."""

    op: str
    schema: str | None
    source: str | None
    """Where it was defined."""
    tags: tuple[str, ...]
    registrations: tuple[Kernel, ...]
    """Its kernels, the overridden ones included."""
    dispatch: dict[str, Dispatch]
    """What runs for each dispatch key."""
    decomposition: Decomposition | None
    targets: dict[str, Verdict]
    """Each target's verdict on it."""


@dataclass(frozen=True)
class Explanation(Tabular):
    """All that is known of one operator."""

    op: str
    overloads: tuple[Overload, ...]
    torchscript_only: tuple[str, ...]
    """The schemas of the same name that TorchScript has and the dispatcher does not."""
    skipped: dict[str, str]
    """The targets whose extra is missing, each with the command that installs it."""
