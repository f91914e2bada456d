"""This module words an exception from a model or from torch in the user's terms: their line, and their input names."""

import ast
import re
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch.fx.traceback

from opcarve.capture.sites import GENERATED, Frame, frames_in, is_installed, model_frame
from opcarve.errors import cause_of

_INPUT_PATH = re.compile(r"\bL((?:\[(?:'[^']*'|\"[^\"]*\"|-?\d+)\]|\.(?!size\(|stride\(|storage_offset\()\w+)+)")
"""This matches torch's way to write an input, such as `L['batch']['mask']`."""
_PATH_KEY = re.compile(r"\['([^']*)'\]|\[\"([^\"]*)\"\]|\[(-?\d+)\]|\.(\w+)")
_FIXED_AXIS = re.compile(r"^(\w+\.shape\[\d+\]) == (\d+)$")


def in_input_names(text: str) -> str:
    """Rewrite torch's `L['batch']['mask'].size()[1]` as `batch_mask.shape[1]`, the name that flags and builds use."""

    def input_name(path: re.Match[str]) -> str:
        return "_".join("".join(groups) for groups in _PATH_KEY.findall(path[1]))

    return _INPUT_PATH.sub(input_name, text).replace(".size()[", ".shape[")


def readable_guard(guard: str) -> str:
    """Return a guard on sizes in the inputs' names, without needless brackets."""
    with suppress(SyntaxError):
        guard = ast.unparse(ast.parse(guard, mode="eval"))
    return _FIXED_AXIS.sub(r"\1 is \2", in_input_names(guard))


def _frames(stack: Iterable[traceback.FrameSummary]) -> list[Frame]:
    return [(frame.filename, frame.lineno or 0) for frame in stack]


def _location_text(frames: Sequence[Frame]) -> str:
    in_files = [(file, line) for file, line in frames if file != GENERATED]
    innermost = model_frame(in_files)
    users_own = model_frame((file, line) for file, line in in_files if not is_installed(file))
    lines = [f"{file}:{line}" for file, line in filter(None, dict.fromkeys([innermost, users_own]))]
    return f" (at {', called from '.join(lines)})" if lines else ""


def location(stack: Iterable[traceback.FrameSummary]) -> str:
    """Return " (at FILE:LINE)" for the model's innermost line, or "" if the stack has none.

    If that line is a library's, the user's own line that led there is named too.
    """
    frames = _frames(stack)
    start = next((index for index, (file, _) in enumerate(frames) if "opcarve" in Path(file).parts), 0)
    return _location_text(frames[start:])


def current_location() -> str:
    """Return the `location` of the model's code that is being traced, or of the node that is being traced again."""
    if stack_trace := torch.fx.traceback.get_current_meta().get("stack_trace"):
        return _location_text(frames_in(stack_trace))
    stack = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)[::-1]
    # The frames before the model's are those of opcarve's caller.
    start = next((index for index, frame in enumerate(stack) if frame.name == "forward"), len(stack))
    return _location_text(_frames(stack[start:]))


def failed_at(error: BaseException) -> str:
    """Return the `location` at which an exception, or the first in its chain of causes, was raised."""
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return location(frame for link in chain for frame in traceback.extract_tb(link.__traceback__))


def failed_in_library(error: BaseException) -> bool:
    """Return whether the model's innermost line is one that the user would not edit."""
    frame = model_frame(_frames(traceback.extract_tb(error.__traceback__)))
    return frame is not None and is_installed(frame[0])


def failure(error: BaseException) -> str:
    """Return an exception's cause, with the last line of the user's own code on the way to it."""
    return in_input_names(cause_of(error)) + failed_at(error)
