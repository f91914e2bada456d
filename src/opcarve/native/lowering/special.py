"""`torch.special`. What C's math library lacks is in csrc/special.h, and is computed in float64."""

import math

import torch

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.dtypes import FLOATS, computed_in
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Operand, Value, apply, constant, equal, where
from opcarve.native.lowering.registry import aten, lowers, pointwise

DOUBLE = torch.float64
WIDE = torch.float32, DOUBLE


def _special(name: str, *operands: Operand) -> Value:
    return apply(f"special_{name}", *(constant(each, DOUBLE) for each in operands))


def _exp(x: Value) -> Value:
    return apply("exp", x.to(DOUBLE))


def _unary(name: str, op: object) -> None:
    @pointwise(op, dtypes=FLOATS)
    def function(x: Value) -> Value:
        return _special(name, x)


_unary("digamma", aten.digamma)
_unary("erfinv", aten.erfinv)
_unary("erfcx", aten.special_erfcx)
_unary("ndtri", aten.special_ndtri)


@pointwise(aten.special_zeta, dtypes=FLOATS)
def zeta(s: Value, q: Value) -> Value:
    return _special("zeta", s, q)


@pointwise(aten.polygamma, dtypes=FLOATS)
def polygamma(order: int, x: Value) -> Value:
    if order == 0:
        return _special("digamma", x)
    factorial = _exp(constant(math.lgamma(order + 1), DOUBLE))
    return _special("zeta", order + 1, x) * (factorial if order % 2 else -factorial)


@pointwise(aten.igamma, dtypes=FLOATS)
def lower_gamma(a: Value, x: Value) -> Value:
    return _special("incomplete_gamma", 0, a, x)


@pointwise(aten.igammac, dtypes=FLOATS)
def upper_gamma(a: Value, x: Value) -> Value:
    return _special("incomplete_gamma", 1, a, x)


def _bessel(order: int, *first_kind: object) -> None:
    @pointwise(getattr(aten, f"special_i{order}e"), dtypes=FLOATS)
    def scaled_i(x: Value) -> Value:
        return _special("scaled_bessel_i", order, x)

    @pointwise(getattr(aten, f"special_scaled_modified_bessel_k{order}"), dtypes=FLOATS)
    def scaled_k(x: Value) -> Value:
        return _special("scaled_bessel_k", order, x)

    @pointwise(*first_kind, dtypes=FLOATS)
    def plain_i(x: Value) -> Value:
        """As in eager, it overflows where the exponential does."""
        return scaled_i(x).to(x.dtype) * apply("exp", apply("abs", x))

    @pointwise(getattr(aten, f"special_modified_bessel_k{order}"), dtypes=FLOATS)
    def plain_k(x: Value) -> Value:
        return scaled_k(x) * _exp(-x)


_bessel(0, aten.i0, aten.special_modified_bessel_i0)
_bessel(1, aten.special_i1, aten.special_modified_bessel_i1)


@pointwise(aten.special_spherical_bessel_j0, dtypes=FLOATS)
def spherical_bessel(x: Value) -> Value:
    return where(equal(x, 0), 1, where(equal(apply("abs", x), math.inf), 0, apply("sin", x) / x))


def _chebyshev(kind: str, slope: int, offset: int) -> None:
    """The four kinds differ only in the polynomial of degree 1."""

    @pointwise(getattr(aten, f"special_chebyshev_polynomial_{kind}"), dtypes=FLOATS)
    def polynomial(x: Value, degree: Value) -> Value:
        return _special("chebyshev", x, degree, x.to(DOUBLE) * slope + offset)

    @pointwise(getattr(aten, f"special_shifted_chebyshev_polynomial_{kind}"), dtypes=FLOATS)
    def shifted(x: Value, degree: Value) -> Value:
        return polynomial(2 * x.to(DOUBLE) - 1, degree)


_chebyshev("t", 1, 0)
_chebyshev("u", 2, 0)
_chebyshev("v", 2, -1)
_chebyshev("w", 2, 1)


@pointwise(aten.nextafter, dtypes=WIDE)
def nextafter(x: Value, towards: Value) -> Value:
    return apply("nextafter", x, towards)


@lowers(aten.frexp.Tensor, dtypes=FLOATS)
def frexp(x: Buffer) -> list[Buffer]:
    def exponent(*index: Index) -> Value:
        size = apply("abs", x[index].to(computed_in(x.dtype)))
        return where((size > 0) & (size < math.inf), apply("logb", size) + 1, 0).to(DOUBLE)

    def mantissa(*index: Index) -> Value:
        half = apply("floor", exponents[index] / 2)  # The whole power of two may be past a double's range.
        return x[index].to(DOUBLE) * apply("exp2", -half) * apply("exp2", half - exponents[index])

    exponents = compute(x.shape, exponent)
    return [compute(x.shape, mantissa), exponents]
