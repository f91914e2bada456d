"""Floats to levels and back, as plain loops that fuse with their neighbours."""

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index
from opcarve.native.ir.levels import Dequantize, Quantize
from opcarve.native.ir.values import Value, apply, where
from opcarve.native.ir.views import broadcast
from opcarve.native.kernels.driver import Driver

_ROUNDER = 1.5 * 2**23
"""Beside it a float32's last bit is worth 1. Unlike `nearbyint`, adding it goes by vectors on every CPU."""


def _quantize(step: Quantize) -> Buffer:
    def element(*index: Index) -> Value:
        inverse, zero = (
            broadcast(each, index).to(step.x.dtype) if isinstance(each, Buffer) else each
            for each in (step.inverse, step.zero)
        )
        steps, low, high = step.x[index] * inverse, step.low - zero, step.high - zero
        steps = apply("minimum", where(steps > low, steps, low), high)
        if (steps.dtype, step.dtype()) == (torch.float32, torch.uint8):
            return apply("level", steps + _ROUNDER - (_ROUNDER - zero))
        return (apply("nearbyint", steps) + zero).to(step.dtype())

    step.held = compute(step.shape(), element, watched=True)
    return step.held


def _dequantize(step: Dequantize) -> Buffer:
    grid = step.grid
    return compute(step.shape(), lambda *index: (step.levels[index].to(torch.float32) - grid.zero) * grid.scale)


DRIVERS = Driver(Quantize, _quantize), Driver(Dequantize, _dequantize)
