"""All that is known of one operator."""

from dataclasses import dataclass
from typing import Literal

from opcarve.common.records.census import Kernel
from opcarve.common.records.tabular import Tabular
from opcarve.common.records.verdicts import Verdict

Route = Literal["kernel", "composite", "autograd", "fallback", "fallthrough", "error"]


@dataclass(frozen=True)
class Dispatch:
    """What runs for one key."""

    route: Route
    source: str | None
    python: bool


@dataclass(frozen=True)
class Decomposition:
    kind: Literal["composite", "core", "optional"]
    """Always applied; applied on the way to core ATen; or there for a compiler that asks."""
    source: str | None
    into: tuple[str, ...]
    """For float32 matrices and default arguments; for a sample call where the operator takes no such one."""


@dataclass(frozen=True)
class Overload:
    op: str
    schema: str | None
    source: str | None
    tags: tuple[str, ...]
    registrations: tuple[Kernel, ...]
    dispatch: dict[str, Dispatch]
    decomposition: Decomposition | None
    targets: dict[str, Verdict]


@dataclass(frozen=True)
class Explanation(Tabular):
    op: str
    overloads: tuple[Overload, ...]
    torchscript_only: tuple[str, ...]
    """Schemas of the same name that the dispatcher does not hold."""
    skipped: dict[str, str]
    """Targets whose extra is missing, with the command that installs it."""
