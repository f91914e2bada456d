"""The errors that users see. Each message names the cause and the remedy."""

import logging
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opcarve.common.records.build import Verification
    from opcarve.common.records.verdicts import Gap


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


_FOR_TORCHS_DEVELOPERS = re.compile(
    r"(For more information, run with|Set TORCHDYNAMO_VERBOSE|Please file an issue).*"
    r"|\n\s*(The error above occurred when calling|While executing %|Exception raised from)(?s:.*)"
    r"|\n\s*(Original traceback:|Traceback \(most recent call last\):)(?s:.*)"
)
MAX_CAUSE = 2000


def _labelled(error: BaseException, text: str, limit: int) -> str:
    line = text if isinstance(error, OpcarveError) else f"{type(error).__name__}: {text}".removesuffix(": ")
    return line if len(line) <= limit else line[: limit - 3] + "..."


def cause_of(error: BaseException) -> str:
    """All that another library's exception says to a user, run together to go into a message of ours."""
    text = " ".join(_FOR_TORCHS_DEVELOPERS.sub("", str(error)).split())
    verbose = logging.getLogger("opcarve").isEnabledFor(logging.DEBUG)
    return _labelled(error, text.removesuffix("."), sys.maxsize if verbose else MAX_CAUSE)


def first_line(error: BaseException, limit: int = 300) -> str:
    """An exception for a row of a table. A line that ends in a colon takes the next with it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    count = next((number for number, line in enumerate(lines, 1) if not line.endswith(":")), len(lines))
    return _labelled(error, " ".join(lines[:count]), limit)


def listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
