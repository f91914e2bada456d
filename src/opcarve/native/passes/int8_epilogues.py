"""Match what lies between a product and the rounding of its result: bias, batch norm, a residual and a clamp."""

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
    head: Convolution | MatMul
    parts: list[Map]
    """Each is the only reader of the one before it."""
    epilogue: ChannelEpilogue
    addend: Buffer | None
    requantize: Quantize


class _Mismatch(Exception):
    pass


class _Follower:
    """Takes in one loop after another."""

    def __init__(self, head: Convolution | MatMul) -> None:
        self.result, self.axis = head.out, 1 if isinstance(head, Convolution) else head.out.rank - 1
        channels = example(head.out.shape[self.axis])
        self.ones = torch.ones(channels, dtype=torch.float64)
        self.epilogue = ChannelEpilogue(
            scale=self.ones, shift=self.ones * 0, low=self.ones * -math.inf, high=self.ones * math.inf
        )
        self.addend: Buffer | None = None
        self.is_clamped = False

    def follow(self, loop: Map) -> None:
        out = loop.out
        if (out.shape, out.dtype, out.role, out.pinned) != (self.result.shape, torch.float32, "temporary", False):
            raise _Mismatch
        self._take(loop.store.value, positions(loop.store.variables))
        self.result = out

    def _by_channel(self, value: Value, index: Sequence[Index]) -> torch.Tensor | None:
        """Its value for each channel, if it is known and depends on nothing else."""
        if isinstance(value, Constant):
            return self.ones * value.number
        if not isinstance(value, Load) or value.buffer.known is None:
            return None
        axes = zip(value.index, value.buffer.shape, strict=True)
        if [(at, size) for at, size in axes if size != 1] not in ([], [(index[self.axis], len(self.ones))]):
            return None
        return self.ones * value.buffer.known.flatten()

    def _take(self, value: Value, index: Sequence[Index]) -> None:
        if value is self.result[index]:
            return
        if not isinstance(value, Apply) or value.name not in ("add", "mul", "div", "maximum", "minimum"):
            raise _Mismatch
        own, other = value.operands
        if value.name != "div" and not _reads(own, self.result):
            own, other = other, own
        if _reads(other, self.result):
            raise _Mismatch
        self._take(own, index)
        if value.name in ("maximum", "minimum"):
            self._clamp(value.name, other)
        elif value.name == "add":
            self._add(other, index)
        elif (known := self._by_channel(other, index)) is not None:
            self._multiply(1 / known if value.name == "div" else known)
        else:
            raise _Mismatch

    def _clamp(self, name: str, limit: Value) -> None:
        if not isinstance(limit, Constant) or math.isnan(limit.number):
            raise _Mismatch
        self.is_clamped = True
        choose, limits = torch.maximum if name == "maximum" else torch.minimum, self.ones * limit.number
        self.epilogue = replace(
            self.epilogue, low=choose(self.epilogue.low, limits), high=choose(self.epilogue.high, limits)
        )

    def _add(self, other: Value, index: Sequence[Index]) -> None:
        if self.is_clamped:
            raise _Mismatch
        if (known := self._by_channel(other, index)) is not None and known.isfinite().all():
            self.epilogue = replace(self.epilogue, shift=self.epilogue.shift + known)
        elif (
            not self.addend
            and isinstance(other, Load)
            and (other.buffer.shape, other.index) == (self.result.shape, index)
        ):
            self.addend = other.buffer
        else:
            raise _Mismatch

    def _multiply(self, known: torch.Tensor) -> None:
        if self.addend or not known.isfinite().all() or (self.is_clamped and not (known > 0).all()):
            raise _Mismatch
        epilogue = replace(self.epilogue, scale=self.epilogue.scale * known, shift=self.epilogue.shift * known)
        self.epilogue = (
            replace(epilogue, low=epilogue.low * known, high=epilogue.high * known) if self.is_clamped else epilogue
        )


def _reads(value: Value, buffer: Buffer) -> bool:
    return any(isinstance(term, Load) and term.buffer is buffer for term in walk(value))


def chain_after(head: Convolution | MatMul, readers: Mapping[Buffer, list[Step]]) -> Chain | None:
    """None unless all that becomes of the product is a `ChannelEpilogue`, rounded to one grid."""
    follower, parts = _Follower(head), list[Map]()
    while len(found := readers.get(follower.result, [])) == 1:
        (step,) = found
        if not isinstance(step, Map | Quantize) or step.region != head.region:
            return None
        if isinstance(step, Quantize):
            is_plain = (
                isinstance(step.inverse_scale, float)
                and isinstance(step.zero_point, int)
                and step.dtype() == torch.uint8
            )
            chain = Chain(head=head, parts=parts, epilogue=follower.epilogue, addend=follower.addend, requantize=step)
            # A driver has one clamp for all channels.
            return chain if is_plain and all(len(each.unique()) == 1 for each in chain.epilogue.limits(step)) else None
        try:
            follower.follow(step)
        except _Mismatch:
            return None
        parts.append(step)
    return None
