"""The drivers that quantise and dequantise a tensor, as plain loops that fuse with their neighbours."""

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index
from opcarve.native.ir.quantization import Dequantize, Quantize
from opcarve.native.ir.values import Value, apply, where
from opcarve.native.ir.views import broadcast
from opcarve.native.kernels.driver import Driver

_ROUNDING_SHIFT = 1.5 * 2**23
"""Adding this rounds a float32 to an integer. Unlike `nearbyint`, the addition goes by vectors on every CPU."""


def _quantize(step: Quantize) -> Buffer:
    def element(*index: Index) -> Value:
        inverse_scale, zero_point = (
            broadcast(parameter, index).to(step.x.dtype) if isinstance(parameter, Buffer) else parameter
            for parameter in (step.inverse_scale, step.zero_point)
        )
        scaled = step.x[index] * inverse_scale
        low, high = step.low - zero_point, step.high - zero_point
        clamped = apply("minimum", where(scaled > low, scaled, low), high)  # A NaN gives the lowest code.
        if clamped.dtype == torch.float32 and step.dtype() == torch.uint8:
            return apply("to_code", clamped + _ROUNDING_SHIFT - (_ROUNDING_SHIFT - zero_point))
        return (apply("nearbyint", clamped) + zero_point).to(step.dtype())

    step.stored_codes = compute(step.shape(), element, watched=True)
    return step.stored_codes


def _dequantize(step: Dequantize) -> Buffer:
    def element(*index: Index) -> Value:
        return (step.codes[index].to(torch.float32) - step.qparams.zero_point) * step.qparams.scale

    return compute(step.shape(), element)


DRIVERS = Driver(Quantize, _quantize), Driver(Dequantize, _dequantize)
