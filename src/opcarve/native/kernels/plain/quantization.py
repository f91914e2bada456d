"""The drivers that quantise and dequantise a tensor, as plain loops that fuse with their neighbours."""

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.constants import calibrated_numbers
from opcarve.native.ir.index import Index
from opcarve.native.ir.quantization import Dequantize, Quantize
from opcarve.native.ir.values import Value, apply, where
from opcarve.native.ir.views import broadcast
from opcarve.native.kernels.driver import Driver

_ROUNDING_SHIFT = 1.5 * 2**23
"""Adding this rounds a float32 to an integer. Unlike `nearbyint`, the addition goes by vectors on every CPU."""


def _quantize(step: Quantize) -> Buffer:
    parameters = step.inverse_scale, step.zero_point
    numbers = calibrated_numbers([0 if isinstance(x, Buffer) else x for x in parameters], step.x.dtype)

    def element(*index: Index) -> Value:
        inverse_scale, zero_point = (
            broadcast(parameter, index).to(step.x.dtype) if isinstance(parameter, Buffer) else number
            for parameter, number in zip(parameters, numbers, strict=True)
        )
        scaled = step.x[index] * inverse_scale
        is_byte = scaled.dtype == torch.float32 and step.dtype() == torch.uint8
        if is_byte:  # A value too large for this to round is clamped anyway.
            code = scaled + _ROUNDING_SHIFT - (_ROUNDING_SHIFT - zero_point)
        else:
            code = apply("nearbyint", scaled) + zero_point
        clamped = apply("minimum", where(code > step.low, code, step.low), step.high)  # A NaN gives the lowest code.
        return apply("to_code", clamped) if is_byte else clamped.to(step.dtype())

    step.stored_codes = compute(step.shape(), element, watched=True)
    return step.stored_codes


def _dequantize(step: Dequantize) -> Buffer:
    scale, zero_point = calibrated_numbers([step.qparams.scale, step.qparams.zero_point])

    def element(*index: Index) -> Value:
        return (step.codes[index].to(torch.float32) - zero_point) * scale

    return compute(step.shape(), element)


DRIVERS = Driver(Quantize, _quantize), Driver(Dequantize, _dequantize)
