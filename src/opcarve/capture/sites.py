"""From a node's recorded stack to the line that the model's author wrote."""

import re
import sysconfig
from collections.abc import Iterable
from pathlib import PurePath

from opcarve.common.records.verdicts import Site, is_torch_file

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_QUOTED = re.compile(rf"{_FRAME.pattern}.*\n    (?!\s*File \")(.+)", re.MULTILINE)
_FILELESS = "<eval_with_key", "<frozen"
GENERATED = "<string>"
_OWN = str(PurePath(__file__).parents[1] / "_")[:-1]
_STANDARD = sysconfig.get_path("stdlib")


def is_model_code(file: str) -> bool:
    if file.startswith(_OWN):
        return PurePath(file).name == "demo.py"
    is_standard = file.startswith(_STANDARD) and "-packages" not in file
    return not (is_standard or is_torch_file(file) or file.startswith(_FILELESS))


def is_installed(file: str) -> bool:
    """Whether a file is a library's, which the user would not edit."""
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def model_frame(frames: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """The innermost frame outside torch, opcarve and the standard library."""
    return next((frame for frame in reversed(list(frames)) if is_model_code(frame[0])), None)


def frames_in(stack_trace: str | None) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in _FRAME.findall(stack_trace or "")]


def site_of(stack_trace: str | None, module: str) -> Site:
    """A model made only of torch's own layers has no line of its own, and gets the layer's."""
    frames = frames_in(stack_trace)
    written = [frame for frame in frames if frame[0] != GENERATED]
    frame = model_frame(written) or model_frame(frames) or (frames[-1] if frames else None)
    return Site(frame[0], frame[1], module) if frame else Site(None, None, module)


def quoted_line(stack_trace: str | None, site: Site) -> str | None:
    """The site's text as the trace quotes it. No file is read: a `.pt2` may name any, and it may have changed."""
    quoted = _QUOTED.findall(stack_trace or "")
    return next((text.strip() for file, line, text in quoted if (file, int(line)) == (site.file, site.line)), None)
