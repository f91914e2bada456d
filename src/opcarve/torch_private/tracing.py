"""Adjustments to how `torch.export` traces."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any
from unittest.mock import Mock, patch

import torch
from torch.fx.experimental.proxy_tensor import _ModuleStackTracer
from torch.fx.experimental.symbolic_shapes import ShapeEnv

_TORCH = str(PurePath(torch.__file__).parent / "_")[:-1]
exporting = threading.RLock()
"""Held while a module is exported: the adjustments here, and torch's own, are global."""


def _model_frames(_tracer: object, stack: traceback.StackSummary) -> traceback.StackSummary:
    first = next((place for place, frame in enumerate(stack) if frame.name == "forward"), len(stack))
    frames = [frame for frame in stack[first:] if frame.name == "forward" or not frame.filename.startswith(_TORCH)]
    return traceback.StackSummary.from_list(frames)


@contextmanager
def full_stack_traces() -> Iterator[None]:
    """Record the frames of helper functions too. torch keeps only those named `forward`."""
    with exporting, patch.object(_ModuleStackTracer, "_filter_traceback_frames", _model_frames):
        yield


@contextmanager
def buffer_assignments_ignored() -> Iterator[None]:
    """torch records those of the outermost module only, and overwrites an old value that the model returns."""
    with exporting, patch("torch.export._trace.register_buffer_assignment_hook", Mock()):
        yield


@contextmanager
def fixed_sizes() -> Iterator[list[tuple[str, int, traceback.StackSummary]]]:
    """Each input's size that tracing fixes, such as `L['x'].size()[0]`, with its value and the stack that fixed it."""
    found, replace = [], ShapeEnv._set_replacement

    def record(environment: ShapeEnv, size: Any, value: Any, reason: str) -> None:
        if value.is_Integer and size not in environment.replacements and environment.var_to_sources.get(size):
            found.append((environment.var_to_sources[size][0].name, int(value), traceback.extract_stack()))
        replace(environment, size, value, reason)

    with exporting, patch.object(ShapeEnv, "_set_replacement", record):
        yield found
