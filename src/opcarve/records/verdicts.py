"""Where a call is in the model, and what a target says of it."""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

Status = Literal["supported", "decomposed", "unsupported", "unknown"]
Evidence = Literal["declared", "converted", "executed"]
Stage = Literal["convert", "load", "run", "wrong"]

TORCHS_FILE = re.compile(r"(?:site|dist)-packages[/\\]torch[/\\]")


@dataclass(frozen=True)
class Site:
    """A line of the model. The file and line are None when the program does not record them."""

    file: str | None
    line: int | None
    module: str

    def __str__(self) -> str:
        if not self.file:
            return "(no source line)"
        whose = " (in torch)" if TORCHS_FILE.search(self.file) else ""
        return f"{PurePath(self.file).name}:{self.line}{whose}"


@dataclass(frozen=True)
class Verdict:
    status: Status
    evidence: Evidence = "declared"
    reason: str = ""
    into: tuple[str, ...] = ()
    """The operators that a `decomposed` call becomes."""
    stage: Stage = "convert"
    """Where an `unsupported` call fails."""

    @property
    def ok(self) -> bool:
        return self.status in ("supported", "decomposed")


@dataclass(frozen=True)
class Gap:
    """The calls of one operator that fail at one stage for one reason."""

    op: str
    stage: Stage
    reason: str
    evidence: Evidence
    sites: tuple[Site, ...]
    """Of every call. It may be empty for the `op` `(whole model)`."""
    written: str | None = None
    """The function as the user wrote it, such as `torch.erfinv`."""
    fix: str | None = None
