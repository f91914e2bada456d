"""Floats to levels and back, as plain loops that fuse with their neighbours."""

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index
from opcarve.native.ir.quantization import Dequantize, Quantize
from opcarve.native.ir.values import Value, apply, where
from opcarve.native.ir.views import broadcast
from opcarve.native.kernels.driver import Driver

_ROUNDER = 1.5 * 2**23
"""Beside it a float32's last bit is worth 1. Unlike `nearbyint`, adding it goes by vectors on every CPU."""


def _quantize(step: Quantize) -> Buffer:
    def element(*index: Index) -> Value:
        inverse_scale, zero_point = (
            broadcast(each, index).to(step.x.dtype) if isinstance(each, Buffer) else each
            for each in (step.inverse_scale, step.zero_point)
        )
        steps, low, high = step.x[index] * inverse_scale, step.low - zero_point, step.high - zero_point
        steps = apply("minimum", where(steps > low, steps, low), high)
        if (steps.dtype, step.dtype()) == (torch.float32, torch.uint8):
            return apply("level", steps + _ROUNDER - (_ROUNDER - zero_point))
        return (apply("nearbyint", steps) + zero_point).to(step.dtype())

    step.stored_codes = compute(step.shape(), element, watched=True)
    return step.stored_codes


def _dequantize(step: Dequantize) -> Buffer:
    qparams = step.qparams
    return compute(
        step.shape(), lambda *index: (step.codes[index].to(torch.float32) - qparams.zero_point) * qparams.scale
    )


DRIVERS = Driver(Quantize, _quantize), Driver(Dequantize, _dequantize)
