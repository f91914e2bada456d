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
def _torch_folders() -> tuple[str, ...]:
    """Return where torch is installed, without importing it."""
    spec = find_spec("torch")
    if spec is None or spec.submodule_search_locations is None:
        return ()
    return tuple(f"{folder}{os.sep}" for folder in spec.submodule_search_locations)


def is_torch_file(file: str) -> bool:
    """Return whether a source file is part of torch: the one installed here, or the one that saved a `.pt2`."""
    return bool(_TORCH_IN_ANY_ENVIRONMENT.search(file)) or file.startswith(_torch_folders())


@dataclass(frozen=True)
class Site:
    """The line of the model that a call comes from. The file and the line are None if the program lacks them."""

    file: str | None
    line: int | None
    module: str
    """The name of the submodule that makes the call."""

    def __str__(self) -> str:
        if not self.file:
            return "(no source line)"
        origin = " (in torch)" if is_torch_file(self.file) else ""
        return f"{PurePath(self.file).name}:{self.line}{origin}"


@dataclass(frozen=True)
class Verdict:
    """What a target says of an operator or a call."""

    status: Status
    evidence: Evidence = "declared"
    """`declared` means that a registry lists it, `converted` that the real tool took it, and `executed` that it ran and
    matched eager PyTorch."""
    reason: str = ""
    into: tuple[str, ...] = ()
    """The operators that a `decomposed` call becomes."""
    stage: Stage = "convert"
    """The stage at which an `unsupported` call fails."""
    partial: bool = False
    """Whether the target takes only some calls of the operator. `reason` then says which."""

    @property
    def ok(self) -> bool:
        """Whether the target takes it, as it is or decomposed."""
        return self.status in ("supported", "decomposed")


@dataclass(frozen=True)
class Gap:
    """A group of calls of one operator that fail at one stage for one reason."""

    op: str
    stage: Stage
    reason: str
    evidence: Evidence
    sites: tuple[Site, ...]
    """The line of every call. It may be empty if `op` is `(whole model)`."""
    written: str | None = None
    """The function as the user wrote it, such as `torch.erfinv`."""
    fix: str | None = None
    """What to write instead, if that is known."""
