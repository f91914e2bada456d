"""This module decodes weights of 8-bit floats, which have a scale for the tensor, for each row or for each block.

On a CPU transformers decodes the weights of the method `fp8` and leaves its activations in floats, and so do we.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opcarve.capture.sources.weights.quantisation import Quantisation

_EXPONENT_BIAS = 127


class Fp8(Quantisation):
    """Fp8 decodes the methods `fp8`, `mxfp8` and `fbgemm_fp8`."""

    parts = ("", "_scale_inv", "_scale")
    """Despite its name, `weight_scale_inv` multiplies the weight just as `weight_scale` does."""

    def __init__(self, location: str, settings: Mapping[str, Any]) -> None:
        super().__init__(location, settings)
        if settings.get("expert_dtype", "fp8") != "fp8":
            self.refuse("expert_dtype", settings["expert_dtype"])
        if settings["quant_method"] == "fbgemm_fp8":
            self.note_unhonoured("activation_scale_ub", "activations")

    def weight_of(self, name: str, headers: Mapping[str, Tensor]) -> tuple[str, str] | None:
        is_fp8 = headers[name].is_floating_point() and headers[name].element_size() == 1
        return (name, name) if is_fp8 and not name.endswith(("_scale_inv", "_scale")) else None

    def _block_shape(self, shape: torch.Size, counts: torch.Size) -> list[int]:
        """Return how many elements share a scale along each axis. The last block of a stated size may be partial."""
        if stated := self.settings.get("weight_block_size"):
            block = [1] * (len(shape) - len(stated)) + list(stated)
            if [math.ceil(size / side) for size, side in zip(shape, block, strict=True)] == list(counts):
                return block
        if any(size % count for size, count in zip(shape, counts, strict=True)):
            raise ValueError(f"its scales of {list(counts)} do not divide its codes of {list(shape)} into blocks")
        return [size // count for size, count in zip(shape, counts, strict=True)]

    def decode(self, parts: Mapping[str, Tensor], layer_name: str, layer: nn.Module | None) -> Tensor:
        weight = parts[""].float()
        stored = parts["_scale"] if "_scale" in parts else parts["_scale_inv"]
        scales = (stored.float() - _EXPONENT_BIAS).exp2() if stored.dtype == torch.uint8 else stored.float()
        scales = scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
        for axis, side in enumerate(self._block_shape(weight.shape, scales.shape)):
            if scales.shape[axis] > 1:
                scales = scales.index_select(axis, torch.arange(weight.shape[axis]) // side)
        return weight.mul_(scales)
