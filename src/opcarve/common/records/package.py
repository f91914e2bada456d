"""The result of `package`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PackageResult:
    """A package that has been written."""

    ok: bool
    kind: str
    """It is `wheel` or `npm`."""
    name: str
    version: str
    path: str
    """The wheel's file, or the npm package's folder."""
    module: str
    """The name that a program imports."""
    requires: tuple[str, ...]
    """The package's dependencies."""
    notes: tuple[str, ...] = ()
    """What to know before publishing it."""
