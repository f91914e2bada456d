"""This module explains why `torch.export` failed, and what the user can do about it."""

import re
from collections.abc import Sequence
from traceback import StackSummary, walk_tb

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.utils.rnn import PackedSequence

from opcarve.capture.eager.failures import failed_at, failed_in_library, failure, in_input_names, location
from opcarve.capture.eager.model import EagerModel
from opcarve.capture.eager.runs import call_repeatably
from opcarve.capture.sizes import shape_text
from opcarve.capture.state.containers import Snapshot
from opcarve.capture.state.reachable import reachable_containers
from opcarve.common.torch_private.tracing import DataDependentOutputException
from opcarve.errors import InputError, listed

_FIXED_AXIS_MESSAGE = "specialized it to be a constant"
_CONVERTED_LAYER = re.compile(r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!reference)")
_QUANTISATION_REMEDY = (
    "build the float model with --precision int8 --samples, or quantise it with torchao's prepare_pt2e and "
    "convert_pt2e, which keeps your own scales"
)

FixedSizes = Sequence[tuple[str, int, StackSummary]]
"""A trace lists every size that it fixed, with its value and the stack that fixed it."""


class ExportError(InputError):
    """`torch.export` failed. It fails in the same way at all sizes that meet the `guards`."""

    def __init__(self, message: str, guards: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.guards = guards


class FixedAxisError(ExportError):
    """Tracing fixed an axis that was to be dynamic."""


def export_error(module: torch.nn.Module, error: Exception, fixed: FixedSizes, guards: Sequence[str]) -> ExportError:
    """Return the user's error for an exception that `torch.export` raised."""
    explanation = _quantisation_cause(module, error) or _tracing_cause(module, error, fixed)
    error_type = FixedAxisError if _FIXED_AXIS_MESSAGE in str(error) else ExportError
    return error_type(f"torch.export cannot capture the model: {explanation}; -v shows torch's log", guards)


def require_eager_accepts(model: EagerModel) -> None:
    """Refuse examples that eager rejects. After a failed export its message is the better one, having real sizes."""
    snapshot = Snapshot(reachable_containers(model.module))
    try:
        call_repeatably(model.module, (model.args, model.kwargs))
    except NotImplementedError:  # An operator may have a kernel only for tracing.
        pass
    except Exception as error:
        shapes = listed([f"{name}={shape_text(tensor.shape)}" for name, tensor in model.tensors().items()])
        raise InputError(
            f"the model fails in eager PyTorch on the example inputs ({shapes}): {failure(error)}; "
            "give inputs that it takes, by the examples, --shape or --dynamic, or change the model there"
        ) from error
    finally:
        snapshot.restore()


def _quantisation_cause(module: torch.nn.Module, error: Exception) -> str | None:
    """Return the cause and the remedy if one of torch.ao's quantised layers stopped the export."""
    running = [frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__)]
    for name, layer in module.named_modules():
        subject = f"{name or 'it'} ({type(layer).__name__})"
        # A converted layer need not be running: its packed weights fail before any layer does.
        is_converted = _CONVERTED_LAYER.match(type(layer).__module__)
        if is_converted and not isinstance(layer, torch.ao.nn.quantized.FloatFunctional):
            return (
                f"{subject} is one of torch.ao's converted layers, which keep their weights opaque; "
                f"{_QUANTISATION_REMEDY}"
            )
        if isinstance(layer, torch.ao.quantization.FakeQuantize) and any(layer is caller for caller in running):
            return (
                f"{subject} reads its switches in Python; prepare the model with FusedMovingAvgObsFakeQuantize, as "
                f"get_default_qat_qconfig(version=1) does, or {_QUANTISATION_REMEDY}"
            )
    return None


def _failed_on_packed_sequence(error: Exception) -> bool:
    frames = [frame for frame, _ in walk_tb(error.__traceback__) if frame.f_code.co_filename.endswith("rnn.py")]
    return any(isinstance(value, PackedSequence) for frame in frames for value in frame.f_locals.values())


def _tracing_cause(module: torch.nn.Module, error: Exception, fixed: FixedSizes) -> str:
    """Return the cause and the remedy of any other failure."""
    if _failed_on_packed_sequence(error):
        return (
            f"it cannot trace packed sequences{failed_at(error)}; run the layer on the padded batch and mask its "
            "output, or if it is bidirectional, on one sequence at a time with a --dynamic length"
        )
    if isinstance(error, DataDependentOutputException):
        return (
            f"a call needs {error.func}, which makes a Python value of a tensor's values{failed_at(error)}; "
            "write that line with operators that give tensors"
        )
    if isinstance(error, GuardOnDataDependentSymNode):
        remedy = "use torch.where or torch.cond there, or state what holds with torch._check"
        if failed_in_library(error):
            remedy = "that line is a library's, so override its method with one that uses torch.where or torch.cond"
        return f"its Python code depends on a tensor's values{failed_at(error)}; {remedy}"
    if fixed and _FIXED_AXIS_MESSAGE in str(error):
        size, value, stack = fixed[0]
        return (
            f"its code holds only where {in_input_names(size)} is {value}{location(stack)}; "
            "leave that axis out of --dynamic, or change the model"
        )
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            return f"{failure(error)}; if TorchScript is the cause, give {name} as the nn.Module that it was made from"
    return f"{failure(error)}; change the model there, or the example inputs"
