"""This module finds, in a stack trace, the line that the model's author wrote."""

import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import PurePath

from opcarve.common.records.verdicts import Site, is_torch_file

Frame = tuple[str, int]
"""A frame is a file and a line in it."""

GENERATED = "<string>"
"""Python gives this file name to code that `exec` made, such as a dataclass's `__init__`."""

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_FRAME_WITH_TEXT = re.compile(rf"{_FRAME.pattern}.*\n    (?!\s*File \")(.+)", re.MULTILINE)
_FILELESS = "<eval_with_key", "<frozen"
_OPCARVE_FOLDER = f"{PurePath(__file__).parents[1]}{os.sep}"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_model_code(file: str) -> bool:
    """Return whether a file is outside torch, the standard library and opcarve, whose demo model does count."""
    if file.startswith(_OPCARVE_FOLDER):
        return PurePath(file).name == "demo.py"
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not (is_standard or is_torch_file(file) or file.startswith(_FILELESS))


def is_installed(file: str) -> bool:
    """Return whether a file is a library's, which the user would not edit."""
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def model_frame(frames: Iterable[Frame]) -> Frame | None:
    """Return the innermost frame that is in the model's code."""
    return next(((file, line) for file, line in reversed(list(frames)) if is_model_code(file)), None)


def frames_in(stack_trace: str | None) -> list[Frame]:
    """Return the frames of a printed stack trace, outermost first."""
    return [(file, int(line)) for file, line in _FRAME.findall(stack_trace or "")]


def site_of(stack_trace: str | None, module: str) -> Site:
    """Return a call's site. A model made only of torch's layers has no line of its own, and gets the layer's."""
    frames = frames_in(stack_trace)
    if not frames:
        return Site(None, None, module)
    in_files = [(file, line) for file, line in frames if file != GENERATED]
    file, line = model_frame(in_files) or model_frame(frames) or frames[-1]
    return Site(file, line, module)


def quoted_line(stack_trace: str | None, site: Site) -> str | None:
    """Return the site's text as the trace quotes it. No file is read: a `.pt2` may name any, and it may be stale."""
    quoted = _FRAME_WITH_TEXT.findall(stack_trace or "")
    return next((text.strip() for file, line, text in quoted if (file, int(line)) == (site.file, site.line)), None)
