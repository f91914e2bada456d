"""This module adjusts how `torch.export` traces, and looks into a trace while it runs."""

import operator
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any
from unittest.mock import Mock, patch

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import _ModuleStackTracer, get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

_TORCH_FOLDER = f"{PurePath(torch.__file__).parent}{os.sep}"
_OPCARVE_FOLDER = f"{PurePath(__file__).parents[2]}{os.sep}"
exporting = threading.RLock()
"""This lock is held while a module is exported, since the adjustments here, and torch's own, are global."""


def _is_own_mode(frame: traceback.FrameSummary) -> bool:
    """Return whether a frame is that of one of opcarve's own `TorchFunctionMode`s."""
    return frame.name == "__torch_function__" and frame.filename.startswith(_OPCARVE_FOLDER)


def _model_frames(_tracer: object, stack: traceback.StackSummary) -> traceback.StackSummary:
    """Return the model's frames: from the first `forward` on, without torch's own helpers."""
    first = next((index for index, frame in enumerate(stack) if frame.name == "forward"), len(stack))
    # What follows a call's entry into a mode is the work of that mode, and not of the model.
    last = next((index for index, frame in enumerate(stack) if index > first and _is_own_mode(frame)), len(stack))
    frames = [
        frame for frame in stack[first:last] if frame.name == "forward" or not frame.filename.startswith(_TORCH_FOLDER)
    ]
    return traceback.StackSummary.from_list(frames)


class _Stacks:
    """This stands in for torch's `CapturedTraceback`, and summarises a stack once for all the layers that have it."""

    def __init__(self) -> None:
        self._summaries: dict[tuple[tuple[int, int], ...], traceback.StackSummary] = {}
        self._codes: list[CodeType] = []
        """The code whose addresses are in the keys, kept so that no other gets them."""

    def extract(self) -> "_Stacks":
        return self

    def summary(self) -> traceback.StackSummary:
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame:
            frames.append(frame)
            frame = frame.f_back
        key = tuple([(id(frame.f_code), frame.f_lasti) for frame in frames])
        if key not in self._summaries:
            self._codes += [frame.f_code for frame in frames]
            self._summaries[key] = traceback.StackSummary.from_list(
                traceback.FrameSummary(
                    frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, lookup_line=False
                )
                for frame in reversed(frames)
            )
        return self._summaries[key]


@contextmanager
def full_stack_traces() -> Iterator[None]:
    """Record the frames of helper functions too. torch keeps only those named `forward`."""
    with (
        exporting,
        patch.object(_ModuleStackTracer, "_filter_traceback_frames", _model_frames),
        patch("torch.fx.proxy.CapturedTraceback", _Stacks()),
    ):
        yield


@contextmanager
def buffer_assignments_ignored() -> Iterator[None]:
    """Stop torch from recording assignments to buffers.

    It records those of the outermost module only, and overwrites an old value that the model returns.
    """
    with exporting, patch("torch.export._trace.register_buffer_assignment_hook", Mock()):
        yield


@contextmanager
def seeming_to_compile() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that an eager call takes the branches that its export does."""
    with exporting, patch.object(torch.compiler, "_is_compiling_flag", True):
        yield


@contextmanager
def fixed_sizes() -> Iterator[list[tuple[str, int, traceback.StackSummary]]]:
    """Yield a list of the sizes that tracing fixes, such as `L['x'].size()[0]`, with their values and stacks."""
    fixed = []
    set_replacement = ShapeEnv._set_replacement

    def record(environment: ShapeEnv, size: Any, value: Any, reason: str) -> None:
        if value.is_Integer and size not in environment.replacements and environment.var_to_sources.get(size):
            fixed.append((environment.var_to_sources[size][0].name, int(value), traceback.extract_stack()))
        set_replacement(environment, size, value, reason)

    with exporting, patch.object(ShapeEnv, "_set_replacement", record):
        yield fixed


def traced_node(tensor: torch.Tensor) -> Node | None:
    """Return the node that gave a tensor, in the graph that is being traced."""
    mode: Any = get_proxy_mode()
    slot = mode and get_proxy_slot(tensor, mode.tracer, None)
    return slot.proxy.node if slot else None


def stored_value(node: Node, weights: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Return the real tensor behind a node of the graph that is being traced, or None if the node is an input.

    `weights` are the module's parameters and then its buffers, with duplicates, which are the graph's first inputs.
    """
    if node.op == "get_attr":
        mode: Any = get_proxy_mode()
        value = operator.attrgetter(str(node.target))(mode.tracer.root)
        return value if type(value) in (torch.Tensor, torch.nn.Parameter) else None
    inputs = dict(zip(node.graph.find_nodes(op="placeholder"), weights, strict=False))
    if node not in inputs:
        return None
    # The body of a loop or a branch has other inputs in those positions.
    traced = node.meta["val"]
    with untraced():
        fake_weight = traced.fake_mode.from_tensor(inputs[node], static_shapes=True)
    return inputs[node] if fake_weight.untyped_storage()._cdata == traced.untyped_storage()._cdata else None


@contextmanager
def untraced() -> Iterator[None]:
    """Make operators compute real values in the middle of a trace, and leave nothing in the graph."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
