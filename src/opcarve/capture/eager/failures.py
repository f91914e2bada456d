"""An exception from a model or from torch, in the user's terms: their own line, and their inputs' names."""

import ast
import re
import traceback
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch.fx.traceback

from opcarve.capture.sites import GENERATED, frames_in, is_installed, model_frame
from opcarve.errors import cause_of

_INPUT = re.compile(r"\bL((?:\[(?:'[^']*'|\"[^\"]*\"|-?\d+)\]|\.(?!size\(|stride\(|storage_offset\()\w+)+)")
_KEY = re.compile(r"\['([^']*)'\]|\[\"([^\"]*)\"\]|\[(-?\d+)\]|\.(\w+)")
_FIXED_AXIS = re.compile(r"^(\w+\.shape\[\d+\]) == (\d+)$")


def in_input_names(text: str) -> str:
    """torch's `L['batch']['mask'].size()[1]` as `batch_mask.shape[1]`, the name by which flags and builds know it."""
    named = _INPUT.sub(lambda found: "_".join("".join(key) for key in _KEY.findall(found[1])), text)
    return named.replace(".size()[", ".shape[")


def readable_guard(guard: str) -> str:
    with suppress(SyntaxError):
        guard = ast.unparse(ast.parse(guard, mode="eval"))  # Without the brackets that it does not need.
    return _FIXED_AXIS.sub(r"\1 is \2", in_input_names(guard))


def _lines(frames: Sequence[tuple[str, int]]) -> str:
    written = [frame for frame in frames if frame[0] != GENERATED]
    found = model_frame(written), model_frame(frame for frame in written if not is_installed(frame[0]))
    lines = [f"{frame[0]}:{frame[1]}" for frame in dict.fromkeys(found) if frame]
    return f" (at {', called from '.join(lines)})" if lines else ""


def location(stack: Iterable[traceback.FrameSummary]) -> str:
    """The innermost line of the model, and if that is in a library, the user's own line that led there."""
    frames = [(frame.filename, frame.lineno or 0) for frame in stack]
    first = next((place for place, (file, _) in enumerate(frames) if "opcarve" in Path(file).parts), 0)
    return _lines(frames[first:])


def current_location() -> str:
    """The `location` of the model's code that is being traced now, or whose graph is."""
    if stack_trace := torch.fx.traceback.get_current_meta().get("stack_trace"):
        return _lines(frames_in(stack_trace))
    stack = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)[::-1]
    # The frames before the model's are those of opcarve's caller.
    first = next((place for place, frame in enumerate(stack) if frame.name == "forward"), len(stack))
    return _lines([(frame.filename, frame.lineno or 0) for frame in stack[first:]])


def failed_at(error: BaseException) -> str:
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return location(each for link in chain for each in traceback.extract_tb(link.__traceback__))


def failed_in_library(error: BaseException) -> bool:
    """Whether the innermost line of the model is one that the user would not edit."""
    frame = model_frame((frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__))
    return frame is not None and is_installed(frame[0])


def failure(error: BaseException) -> str:
    """An exception's cause, with the last line of the user's own code on the way to it."""
    return in_input_names(cause_of(error)) + failed_at(error)
