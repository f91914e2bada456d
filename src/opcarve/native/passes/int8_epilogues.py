"""Matches the epilogue between a product and the quantisation of its result: bias, batch norm, residual and clamp."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.index import Index, example, positions
from opcarve.native.ir.program import Map, Step
from opcarve.native.ir.quantization import ChannelEpilogue, Quantize
from opcarve.native.ir.steps import Convolution, MatMul
from opcarve.native.ir.terms import walk
from opcarve.native.ir.values import Apply, Constant, Value


@dataclass(frozen=True, kw_only=True)
class Chain:
    """A Chain holds a product and all that follows it up to a `Quantize`, which one int8 driver call can do."""

    head: Convolution | MatMul
    loops: list[Map]
    """The loops in between. Each is the only reader of the one before it."""
    epilogue: ChannelEpilogue
    """What those loops compute together."""
    addend: Buffer | None
    """The residual that they add."""
    requantize: Quantize


class _Mismatch(Exception):
    """A loop computes something that a `ChannelEpilogue` cannot."""


def _reads(value: Value, buffer: Buffer) -> bool:
    return any(isinstance(term, Load) and term.buffer is buffer for term in walk(value))


class _EpilogueFolder:
    """An _EpilogueFolder folds the loops after a product, one by one, into a single `ChannelEpilogue`."""

    def __init__(self, head: Convolution | MatMul) -> None:
        self.result = head.out
        self.addend: Buffer | None = None
        self._channel_axis = 1 if isinstance(head, Convolution) else head.out.rank - 1
        self._ones = ones = torch.ones(example(head.out.shape[self._channel_axis]), dtype=torch.float64)
        self._is_clamped = False
        self.epilogue = ChannelEpilogue(
            scale=ones, shift=ones * 0, addend_scale=ones, low=ones * -math.inf, high=ones * math.inf
        )

    def fold(self, loop: Map) -> None:
        """Take in the loop that reads the result so far, or raise _Mismatch."""
        out = loop.out
        if out.shape != self.result.shape or out.dtype != torch.float32 or out.role != "temporary" or out.pinned:
            raise _Mismatch
        self._fold_value(loop.store.value, positions(loop.store.variables))
        self.result = out

    def _per_channel(self, value: Value, index: Sequence[Index]) -> torch.Tensor | None:
        """Return a value for each channel, if it is a constant that depends on nothing but the channel."""
        if isinstance(value, Constant):
            return self._ones * value.number
        if not isinstance(value, Load) or value.buffer.known is None:
            return None
        varying = [(at, size) for at, size in zip(value.index, value.buffer.shape, strict=True) if size != 1]
        if varying and varying != [(index[self._channel_axis], len(self._ones))]:
            return None
        return self._ones * value.buffer.known.flatten()

    def _fold_value(self, value: Value, index: Sequence[Index]) -> None:
        if value is self.result[index]:
            return
        if not isinstance(value, Apply) or value.name not in ("add", "mul", "div", "maximum", "minimum"):
            raise _Mismatch
        inner, operand = value.operands
        if value.name != "div" and not _reads(inner, self.result):
            inner, operand = operand, inner
        if _reads(operand, self.result):
            raise _Mismatch
        self._fold_value(inner, index)
        if value.name in ("maximum", "minimum"):
            self._clamp(value.name, operand)
        elif value.name == "add":
            self._add(operand, index)
        elif (factors := self._per_channel(operand, index)) is not None:
            self._multiply(1 / factors if value.name == "div" else factors)
        else:
            raise _Mismatch

    def _clamp(self, name: str, limit: Value) -> None:
        if not isinstance(limit, Constant) or math.isnan(limit.number):
            raise _Mismatch
        self._is_clamped = True
        choose = torch.maximum if name == "maximum" else torch.minimum
        limits, epilogue = self._ones * limit.number, self.epilogue
        self.epilogue = replace(epilogue, low=choose(epilogue.low, limits), high=choose(epilogue.high, limits))

    def _add(self, operand: Value, index: Sequence[Index]) -> None:
        if self._is_clamped:
            raise _Mismatch
        shifts = self._per_channel(operand, index)
        if shifts is not None and shifts.isfinite().all():
            self.epilogue = replace(self.epilogue, shift=self.epilogue.shift + shifts)
            return
        if self.addend or not isinstance(operand, Load):
            raise _Mismatch
        if operand.buffer.shape != self.result.shape or operand.index != index:
            raise _Mismatch
        self.addend = operand.buffer

    def _multiply(self, factors: torch.Tensor) -> None:
        if not factors.isfinite().all() or (self._is_clamped and not (factors > 0).all()):
            raise _Mismatch
        epilogue = replace(self.epilogue, scale=self.epilogue.scale * factors, shift=self.epilogue.shift * factors)
        if self.addend:
            epilogue = replace(epilogue, addend_scale=epilogue.addend_scale * factors)
        if self._is_clamped:
            epilogue = replace(epilogue, low=epilogue.low * factors, high=epilogue.high * factors)
        self.epilogue = epilogue


def _driver_can_requantize(epilogue: ChannelEpilogue, step: Quantize) -> bool:
    """Return whether the result is bytes with one scale, one zero point and one clamp for all channels."""
    is_per_tensor = isinstance(step.inverse_scale, float) and isinstance(step.zero_point, int)
    if not is_per_tensor or step.dtype() != torch.uint8:
        return False
    return all(len(limit.unique()) == 1 for limit in epilogue.limits(step))


def chain_after(head: Convolution | MatMul, readers: Mapping[Buffer, list[Step]]) -> Chain | None:
    """Return the chain after a product, or None unless its only use is an epilogue that ends in a `Quantize`."""
    folder = _EpilogueFolder(head)
    loops: list[Map] = []
    while len(readers.get(folder.result, [])) == 1:
        (step,) = readers[folder.result]
        if not isinstance(step, Map | Quantize) or step.region != head.region:
            return None
        if isinstance(step, Quantize):
            if not _driver_can_requantize(folder.epilogue, step):
                return None
            return Chain(head=head, loops=loops, epilogue=folder.epilogue, addend=folder.addend, requantize=step)
        try:
            folder.fold(step)
        except _Mismatch:
            return None
        loops.append(step)
    return None
