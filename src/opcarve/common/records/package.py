"""What `package` wrote."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PackageResult:
    ok: bool
    kind: str
    """`wheel` or `npm`."""
    name: str
    version: str
    path: str
    """The wheel, or the npm package's folder."""
    module: str
    """What a program imports."""
    requires: tuple[str, ...]
    notes: tuple[str, ...] = ()
