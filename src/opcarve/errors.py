"""The errors that users see. Each message names the cause and the remedy."""

import logging
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .common.records.build import Verification
    from .common.records.verdicts import Gap


class OpcarveError(Exception):
    """The base of every error that opcarve raises on purpose. Raised as it is, it means that the answer is no."""

    exit_code = 1


class InputError(OpcarveError, ValueError):
    """The usage or the input is wrong, or a tool is missing."""

    exit_code = 2


class LoweringError(InputError):
    """A captured model cannot be lowered, for a reason that is no one call's."""


class UnservedError(OpcarveError):
    """Some calls of the model have no kernel. `gaps` lists them all."""

    def __init__(self, gaps: "tuple[Gap, ...]") -> None:
        lines = [f"  {gap.op}  {site}  {site.module}  {gap.reason}" for gap in gaps for site in gap.sites]
        count = "1 call has" if len(lines) == 1 else f"{len(lines)} calls have"
        super().__init__("\n".join([f"{count} no kernel:", *lines]))
        self.gaps = gaps


class VerificationError(OpcarveError):
    """A build disagrees with eager PyTorch. `verification` has the details."""

    def __init__(self, message: str, verification: "Verification") -> None:
        super().__init__(message)
        self.verification = verification


_TORCH_DEBUGGING_ADVICE = re.compile(
    r"(For more information, run with|Set TORCHDYNAMO_VERBOSE|Please file an issue).*"
    r"|\n\s*(The error above occurred when calling|While executing %|Exception raised from)(?s:.*)"
    r"|\n\s*(Original traceback:|Traceback \(most recent call last\):)(?s:.*)"
)
"""The parts of torch's messages that are meant for its own developers."""
_MAX_CAUSE_CHARACTERS = 2000


def _labelled(error: BaseException, text: str, limit: int) -> str:
    """Put the type of another library's exception before its text, and cut the result to `limit` characters."""
    if not isinstance(error, OpcarveError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text if len(text) <= limit else text[: limit - 3] + "..."


def cause_of(error: BaseException) -> str:
    """Return all that an exception says to a user, on one line, to quote in a message. With -v it is not cut."""
    text = " ".join(_TORCH_DEBUGGING_ADVICE.sub("", str(error)).split())
    verbose = logging.getLogger("opcarve").isEnabledFor(logging.DEBUG)
    return _labelled(error, text.removesuffix("."), sys.maxsize if verbose else _MAX_CAUSE_CHARACTERS)


def first_line(error: BaseException, limit: int = 300) -> str:
    """Return an exception's first line, short enough for a table. A line that ends in a colon brings the next."""
    kept = []
    for line in filter(None, map(str.strip, str(error).splitlines())):
        kept.append(line)
        if not line.endswith(":"):
            break
    return _labelled(error, " ".join(kept), limit)


def listed(names: Sequence[str], most: int = 4) -> str:
    """Return the first `most` names for a message, with a count of the rest."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
