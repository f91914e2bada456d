"""What `verify` found of a build where it is deployed."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    ok: bool | None
    """None if nothing is seen to be wrong with a build that has no checksums."""
    folder: str
    files: int = 0
    """How many were compared with their checksums."""
    samples: int = 0
    """How many stored calls were repeated."""
    cpu: str | None = None
    """Whose kernels were opened."""
    problems: tuple[str, ...] = ()
    remedy: str | None = None
    unchecked: tuple[str, ...] = ()
    """What was not checked, and why."""
