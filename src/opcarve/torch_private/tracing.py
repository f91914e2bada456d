"""Adjustments to how `torch.export` traces."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from unittest.mock import patch

import torch
from torch.fx.experimental.proxy_tensor import _ModuleStackTracer

_TORCH = str(PurePath(torch.__file__).parent / "_")[:-1]
_exporting = threading.RLock()


def _model_frames(_tracer: object, stack: traceback.StackSummary) -> traceback.StackSummary:
    first = next((place for place, frame in enumerate(stack) if frame.name == "forward"), len(stack))
    frames = [frame for frame in stack[first:] if frame.name == "forward" or not frame.filename.startswith(_TORCH)]
    return traceback.StackSummary.from_list(frames)


@contextmanager
def full_stack_traces() -> Iterator[None]:
    """Record the frames of helper functions too. torch keeps only those named `forward`."""
    with _exporting, patch.object(_ModuleStackTracer, "_filter_traceback_frames", _model_frames):
        yield
