"""Complex numbers as pairs of real ones. The parts are interleaved only in inputs, outputs and state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.building import compute, current_program, folded
from opcarve.native.ir.constants import known, without_repeats
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Operand, Value, apply, where


@dataclass(frozen=True)
class Pair:
    """One complex value."""

    real: Value
    imag: Value

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Pair) -> Pair:
        return Pair(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def scaled(self, factor: Operand) -> Pair:
        return Pair(self.real * factor, self.imag * factor)

    def conjugate(self) -> Pair:
        return Pair(self.real, -self.imag)

    def to(self, part_dtype: torch.dtype) -> Pair:
        return Pair(self.real.to(part_dtype), self.imag.to(part_dtype))


def pair_where(condition: Value, then: Pair, otherwise: Pair) -> Pair:
    return Pair(where(condition, then.real, otherwise.real), where(condition, then.imag, otherwise.imag))


def on_unit_circle(angle: Value) -> Pair:
    """Return `exp(i * angle)`."""
    return Pair(apply("cos", angle), apply("sin", angle))


@dataclass(frozen=True)
class Complex:
    """A complex tensor, as one buffer for each part."""

    real: Buffer
    imag: Buffer

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def __getitem__(self, index: Index | Sequence[Index]) -> Pair:
        return Pair(self.real[index], self.imag[index])

    def map(self, change: Callable[[Buffer], Buffer]) -> Complex:
        """Apply one function to both parts."""
        return Complex(change(self.real), change(self.imag))


def compute_pairs(shape: Sequence[Index], element: Callable[..., Pair]) -> Complex:
    """Return a new complex tensor whose element at `index` is `element(*index)`."""
    real = compute(shape, lambda *index: element(*index).real)
    imag = compute(shape, lambda *index: element(*index).imag)
    return Complex(real, imag)


def known_pairs(tensor: torch.Tensor) -> Complex:
    """Return a known complex tensor. Its parts are stored as vectors, which no `--precision` quantises."""

    def part(values: torch.Tensor) -> Buffer:
        core = without_repeats(values, current_program().lineages.of(values))
        flat = known(folded(torch.ravel, core))
        return views.expand(views.reshape(flat, tuple(core.shape)), tuple(values.shape))

    resolved = folded(torch.resolve_conj, tensor.detach())
    return Complex(part(resolved.real), part(resolved.imag))


def split(x: Buffer) -> Complex:
    """Take apart a buffer of a complex dtype."""
    return compute_pairs(x.shape, lambda *index: Pair(apply("real", x[index]), apply("imag", x[index])))


def joined(x: Complex) -> Buffer:
    """Interleave the parts in a buffer of a complex dtype."""
    return compute(x.shape, lambda *index: apply("complex", x.real[index], x.imag[index]))
