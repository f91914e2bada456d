"""Lowerings of `torch.special`. What C's math library lacks is in special.h, and is computed in float64."""

import math

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.dtypes import DOUBLE, FLOATS, FULL_FLOATS, computed_in
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Operand, Value, apply, constant, equal, where
from opcarve.native.lowering.registry import aten, lowers, pointwise


def _special(name: str, *operands: Operand) -> Value:
    """Call a function of special.h."""
    return apply(f"special_{name}", *(constant(operand, DOUBLE) for operand in operands))


def _exp(x: Value) -> Value:
    return apply("exp", x.to(DOUBLE))


def _lower_unary(name: str, op: object) -> None:
    @pointwise(op, dtypes=FLOATS)
    def function(x: Value) -> Value:
        return _special(name, x)


_lower_unary("digamma", aten.digamma)
_lower_unary("erfinv", aten.erfinv)
_lower_unary("erfcx", aten.special_erfcx)
_lower_unary("ndtri", aten.special_ndtri)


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
def lower_incomplete_gamma(a: Value, x: Value) -> Value:
    return _special("incomplete_gamma", 0, a, x)


@pointwise(aten.igammac, dtypes=FLOATS)
def upper_incomplete_gamma(a: Value, x: Value) -> Value:
    return _special("incomplete_gamma", 1, a, x)


def _lower_modified_bessel(order: int, *first_kind_ops: object) -> None:
    """Declare the modified Bessel functions I and K of one order, each scaled by an exponential and not."""

    @pointwise(getattr(aten, f"special_i{order}e"), dtypes=FLOATS)
    def scaled_i(x: Value) -> Value:
        return _special("scaled_bessel_i", order, x)

    @pointwise(getattr(aten, f"special_scaled_modified_bessel_k{order}"), dtypes=FLOATS)
    def scaled_k(x: Value) -> Value:
        return _special("scaled_bessel_k", order, x)

    @pointwise(*first_kind_ops, dtypes=FLOATS)
    def unscaled_i(x: Value) -> Value:
        # The exponential is in the input's dtype, so that the result overflows where eager's does.
        return scaled_i(x).to(x.dtype) * apply("exp", apply("abs", x))

    @pointwise(getattr(aten, f"special_modified_bessel_k{order}"), dtypes=FLOATS)
    def unscaled_k(x: Value) -> Value:
        return scaled_k(x) * _exp(-x)


_lower_modified_bessel(0, aten.i0, aten.special_modified_bessel_i0)
_lower_modified_bessel(1, aten.special_i1, aten.special_modified_bessel_i1)


@pointwise(aten.special_spherical_bessel_j0, dtypes=FLOATS)
def spherical_bessel(x: Value) -> Value:
    return where(equal(x, 0), 1, where(equal(apply("abs", x), math.inf), 0, apply("sin", x) / x))


def _lower_chebyshev(kind: str, slope: int, offset: int) -> None:
    """Declare one kind of Chebyshev polynomial. The kinds differ only in degree 1, which is `slope * x + offset`."""

    @pointwise(getattr(aten, f"special_chebyshev_polynomial_{kind}"), dtypes=FLOATS)
    def polynomial(x: Value, degree: Value) -> Value:
        return _special("chebyshev", x, degree, x.to(DOUBLE) * slope + offset)

    @pointwise(getattr(aten, f"special_shifted_chebyshev_polynomial_{kind}"), dtypes=FLOATS)
    def shifted(x: Value, degree: Value) -> Value:
        return polynomial(2 * x.to(DOUBLE) - 1, degree)


_lower_chebyshev("t", slope=1, offset=0)
_lower_chebyshev("u", slope=2, offset=0)
_lower_chebyshev("v", slope=2, offset=-1)
_lower_chebyshev("w", slope=2, offset=1)


@pointwise(aten.nextafter, dtypes=FULL_FLOATS)
def nextafter(x: Value, towards: Value) -> Value:
    return apply("nextafter", x, towards)


@lowers(aten.frexp.Tensor, dtypes=FLOATS)
def frexp(x: Buffer) -> list[Buffer]:
    def exponent(*index: Index) -> Value:
        magnitude = apply("abs", x[index].to(computed_in(x.dtype)))
        return where((magnitude > 0) & (magnitude < math.inf), apply("logb", magnitude) + 1, 0).to(DOUBLE)

    exponents = compute(x.shape, exponent)

    def mantissa(*index: Index) -> Value:
        half = apply("floor", exponents[index] / 2)  # The whole power of two may be past a double's range.
        return x[index].to(DOUBLE) * apply("exp2", -half) * apply("exp2", half - exponents[index])

    return [compute(x.shape, mantissa), exponents]
