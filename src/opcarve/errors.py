"""The errors that users see. Each message names the cause and the remedy."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opcarve.records.build import Verification
    from opcarve.records.verdicts import Gap


class OpcarveError(Exception):
    """Base of every error that opcarve raises on purpose. Raised as it is, it means "the answer is no"."""

    exit_code = 1


class InputError(OpcarveError, ValueError):
    """Bad usage, bad input or a missing tool."""

    exit_code = 2


class UnservedError(OpcarveError):
    """Some calls have no handler; `gaps` lists them all."""

    def __init__(self, gaps: "tuple[Gap, ...]") -> None:
        lines = [f"  {gap.op}  {site}  {site.module}  {gap.reason}" for gap in gaps for site in gap.sites]
        count = "1 call has" if len(lines) == 1 else f"{len(lines)} calls have"
        super().__init__("\n".join([f"{count} no kernel:", *lines]))
        self.gaps = gaps


class VerificationError(OpcarveError):
    """A build disagrees with eager PyTorch."""

    def __init__(self, message: str, verification: "Verification") -> None:
        super().__init__(message)
        self.verification = verification


def first_line(error: BaseException, limit: int = 300) -> str:
    """Another library's exception as one line of a message of ours."""
    text = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    line = text if isinstance(error, OpcarveError) else f"{type(error).__name__}: {text}".removesuffix(": ")
    return line if len(line) <= limit else line[: limit - 3] + "..."
