"""Finds the float tensors that hold only dequantised values, and computes their codes without the floats.

Views, padding with zeros, concatenation, ReLU and max pooling only choose among values, so their result is still a
quantised tensor with the same parameters.
"""

import math

import torch

from opcarve.native.ir.buffers import Buffer, Load
from opcarve.native.ir.building import compute, shared
from opcarve.native.ir.constants import calibrated_numbers
from opcarve.native.ir.program import Map, Program
from opcarve.native.ir.quantization import Dequantize, QuantParams
from opcarve.native.ir.terms import substitute
from opcarve.native.ir.values import Apply, Branch, Constant, Reduce, Value, apply, branch, constant


def _chosen_among(value: Value, in_maximum: bool = False) -> set[Buffer] | None:
    """Return the buffers that `value` is an element of wherever it is not zero, or None if it may be anything else."""
    match value:
        case Load(buffer):
            return {buffer}
        case Constant(number):
            return set() if number == 0 or (in_maximum and number == -math.inf) else None
        case Reduce("maximum", _, body):
            return _chosen_among(body, in_maximum=True)
        case Branch(_, first, second) | Apply("maximum" | "minimum", _, (first, second)):
            left, right = _chosen_among(first, in_maximum), _chosen_among(second, in_maximum)
            return None if left is None or right is None else left | right
    return None


class QuantisedTensors:
    """QuantisedTensors knows which float buffers of a program are quantised, and with which parameters."""

    def __init__(self, program: Program) -> None:
        self._qparams: dict[Buffer, QuantParams] = {}
        self._producers: dict[Buffer, Dequantize | Map] = {}
        for step in program.steps:
            if isinstance(step, Dequantize):
                self._qparams[step.out], self._producers[step.out] = step.qparams, step
            elif isinstance(step, Map) and (qparams := self._inherited(step)):
                self._qparams[step.out], self._producers[step.out] = qparams, step

    def _inherited(self, step: Map) -> QuantParams | None:
        """Return the parameters that all the tensors share among whose values a loop chooses."""
        if step.out.dtype != torch.float32 or step.out.pinned or step.out.role != "temporary":
            return None
        of_sources = {self.qparams(source) for source in _chosen_among(step.store.value) or ()}
        return of_sources.pop() if len(of_sources) == 1 else None

    def qparams(self, buffer: Buffer) -> QuantParams | None:
        """Return a buffer's quantisation parameters, or None if it is not quantised."""
        return self._qparams.get(buffer)

    def codes(self, buffer: Buffer) -> Buffer:
        """Return the codes of a quantised buffer, adding the steps that compute them."""
        producer = self._producers[buffer]
        if isinstance(producer, Dequantize):
            return producer.codes

        def make() -> Buffer:
            store = producer.store
            (zero_point,) = calibrated_numbers([self._qparams[buffer].zero_point])
            code = apply("to_code", self._on_codes(store.value, zero_point))
            return compute(buffer.shape, lambda *at: substitute(code, dict(zip(store.variables, at, strict=True))))

        return shared(("codes of", buffer), make)

    def _on_codes(self, value: Value, zero_point: Value) -> Value:
        """Return the same choice made among codes. It is computed in floats, so that it can be vectorised."""
        match value:
            case Load(buffer, index):
                return self.codes(buffer)[index].to(torch.float32)
            case Constant(number):
                return zero_point if number == 0 else constant(0, torch.float32)
            case Reduce(combine, variables, body):
                return Reduce(combine, variables, self._on_codes(body, zero_point))
            case Branch(condition, then, otherwise):
                return branch(condition, self._on_codes(then, zero_point), self._on_codes(otherwise, zero_point))
        assert isinstance(value, Apply)
        return apply(value.name, *(self._on_codes(operand, zero_point) for operand in value.operands))
