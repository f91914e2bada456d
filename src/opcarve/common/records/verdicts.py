"""Where a call is in the model, and what a target says of it."""

import os
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import PurePath
from typing import Literal

Status = Literal["supported", "decomposed", "unsupported", "unknown"]
Evidence = Literal["declared", "converted", "executed"]
Stage = Literal["convert", "load", "run", "wrong"]

_TORCH_IN_ANY_ENVIRONMENT = re.compile(r"(?:site|dist)-packages[/\\]torch[/\\]")


@cache
def _torchs_folders() -> tuple[str, ...]:
    found = find_spec("torch")
    return tuple(f"{folder}{os.sep}" for folder in (found and found.submodule_search_locations) or ())


def is_torch_file(file: str) -> bool:
    """Of this torch wherever it lies, or of that on the machine that saved a `.pt2`."""
    return bool(_TORCH_IN_ANY_ENVIRONMENT.search(file)) or file.startswith(_torchs_folders())


@dataclass(frozen=True)
class Site:
    """A line of the model. The file and line are None when the program does not record them."""

    file: str | None
    line: int | None
    module: str

    def __str__(self) -> str:
        if not self.file:
            return "(no source line)"
        whose = " (in torch)" if is_torch_file(self.file) else ""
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
    partial: bool = False
    """The target takes only some calls of the operator, and `reason` says which."""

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
