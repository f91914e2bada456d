"""The result of `verify`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    """The result of checking a build where it is deployed."""

    ok: bool | None
    """Whether it passed. None if the build has no checksums and nothing is seen to be wrong with it."""
    folder: str
    files: int = 0
    """The number of files that were compared with their checksums."""
    samples: int = 0
    """The number of stored calls that were repeated."""
    cpu: str | None = None
    """The CPU whose kernels were used."""
    problems: tuple[str, ...] = ()
    remedy: str | None = None
    """What to do about the problems."""
    unchecked: tuple[str, ...] = ()
    """What was not checked, and why."""
