"""What to do instead, for the kinds of quantised model that torch.export cannot capture."""

import re
from traceback import walk_tb

import torch

_CONVERTED = re.compile(r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!reference)")
_OTHER_ROUTES = (
    "build the float model with --precision int8 --samples, or quantise it with torchao's prepare_pt2e and "
    "convert_pt2e, which keeps your own scales"
)


def quantisation_route(model: torch.nn.Module, error: Exception) -> str | None:
    """Why export raised `error` and what works, if it was inside one of torch.ao's layers."""
    running = [frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__)]
    for name, layer in model.named_modules():
        called = f"{name or 'it'} ({type(layer).__name__})"
        # Their packed weights fail before any layer runs.
        if _CONVERTED.match(type(layer).__module__) and not isinstance(layer, torch.ao.nn.quantized.FloatFunctional):
            return f"{called} is one of torch.ao's converted layers, which keep their weights opaque; {_OTHER_ROUTES}"
        if isinstance(layer, torch.ao.quantization.FakeQuantize) and any(layer is each for each in running):
            return (
                f"{called} reads its switches in Python; prepare the model with FusedMovingAvgObsFakeQuantize, as "
                f"get_default_qat_qconfig(version=1) does, or {_OTHER_ROUTES}"
            )
    return None
