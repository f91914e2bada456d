"""Which float tensors hold nothing but dequantised levels, and how to compute those levels without the floats.

Views, padding with zeros, joining, ReLU and max pooling only choose among values, so they keep a tensor on its grid.
"""

import math

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.building import compute, shared
from opcarve.native.ir.program import Map, Program
from opcarve.native.ir.quantization import Dequantize, QuantParams
from opcarve.native.ir.terms import substitute
from opcarve.native.ir.values import Apply, Branch, Constant, Reduce, Value, apply, branch, constant


def _chosen_among(value: Value, in_maximum: bool = False) -> set[Buffer] | None:
    """The buffers that `value` is an element of, unless it is zero. None if it may be anything else."""
    match value:
        case Load(buffer):
            return {buffer}
        case Constant(number):
            return set() if number == 0 or (in_maximum and number == -math.inf) else None
        case Reduce("maximum", _, body):
            return _chosen_among(body, in_maximum=True)
        case Branch(_, first, second) | Apply("maximum" | "minimum", _, (first, second)):
            one, other = _chosen_among(first, in_maximum), _chosen_among(second, in_maximum)
            return None if one is None or other is None else one | other
    return None


class Grids:
    def __init__(self, program: Program) -> None:
        self._grids: dict[Buffer, QuantParams] = {}
        self._producers: dict[Buffer, Dequantize | Map] = {}
        for step in program.steps:
            if isinstance(step, Dequantize):
                self._grids[step.out], self._producers[step.out] = step.qparams, step
            elif isinstance(step, Map) and step.out.dtype == torch.float32 and not step.out.pinned:
                grids = {self.of(source) for source in _chosen_among(step.store.value) or ()}
                if step.out.role == "temporary" and len(grids) == 1 and (qparams := grids.pop()):
                    self._grids[step.out], self._producers[step.out] = qparams, step

    def of(self, buffer: Buffer) -> QuantParams | None:
        return self._grids.get(buffer)

    def codes(self, buffer: Buffer) -> Buffer:
        """Of a buffer that is on a grid. It adds the steps that they take."""
        producer = self._producers[buffer]
        if isinstance(producer, Dequantize):
            return producer.codes

        def make() -> Buffer:
            store = producer.store
            value = apply("level", self._translated(store.value, self._grids[buffer].zero_point))
            return compute(buffer.shape, lambda *i: substitute(value, dict(zip(store.variables, i, strict=True))))

        return shared(("levels of", buffer), make)

    def _translated(self, value: Value, zero_point: int) -> Value:
        """The level, as a float, so that it goes by vectors."""
        match value:
            case Load(buffer, index):
                return self.codes(buffer)[index].to(torch.float32)
            case Constant(number):
                return constant(zero_point if number == 0 else 0, torch.float32)
            case Reduce(combine, variables, body):
                return Reduce(combine, variables, self._translated(body, zero_point))
            case Branch(condition, then, otherwise):
                return branch(condition, self._translated(then, zero_point), self._translated(otherwise, zero_point))
        assert isinstance(value, Apply)
        return apply(value.name, *(self._translated(each, zero_point) for each in value.operands))
