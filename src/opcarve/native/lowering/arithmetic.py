"""Lowerings of arithmetic, comparisons and logic."""

import functools
import math

import torch

from opcarve.native.ir.building import origin
from opcarve.native.ir.dtypes import FLOATS, INTEGRAL
from opcarve.native.ir.values import Checked, Constant, Value, apply, constant, equal, is_constant, is_nan, where
from opcarve.native.lowering.registry import Condition, aten, pointwise, prims


@pointwise(aten.add, prims.add)
def add(a: Value, b: Value, alpha: Value | None = None) -> Value:
    return a + (b if alpha is None else b * alpha)


@pointwise(aten.sub, prims.sub)
def sub(a: Value, b: Value, alpha: Value | None = None) -> Value:
    return a - (b if alpha is None else b * alpha)


@pointwise(aten.mul, prims.mul)
def mul(a: Value, b: Value) -> Value:
    return a * b


@pointwise(aten.neg, prims.neg)
def neg(x: Value) -> Value:
    return -x


@pointwise(aten.abs, prims.abs)
def absolute(x: Value) -> Value:
    return apply("abs", x)


@pointwise(aten.sign, prims.sign)
def sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _divisor(b: Value) -> Value:
    """Return `b`, checked against zero if it is an integer."""
    if b.dtype in FLOATS or (isinstance(b, Constant) and b.number):
        return b
    return Checked(~equal(b, 0), b, "integer division by zero", origin())


@pointwise(aten.fmod, prims.fmod)
def fmod(a: Value, b: Value) -> Value:
    return apply("fmod" if a.dtype in FLOATS else "rem", a, _divisor(b))


def _signs_differ(rest: Value, b: Value) -> Value:
    return ~equal(rest, 0) & ((rest < 0) ^ (b < 0))


@pointwise(aten.remainder, prims.remainder)
def remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


@pointwise(aten.floor_divide)
def floor_divide(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    correction = _signs_differ(rest, b).to(a.dtype)  # C rounds a negative quotient up.
    if a.dtype in INTEGRAL:
        return apply("quotient", a, _divisor(b)) - correction
    # floor(a / b) is wrong when the division rounds up to a whole number; this is Python's way around it.
    nearly_whole = (a - rest) / b - correction
    whole = apply("floor", nearly_whole)
    whole = where(nearly_whole - whole > 0.5, whole + 1, whole)
    signed_zero = apply("copysign", 0, a / b)
    return where(equal(b, 0), a / b, where(equal(nearly_whole, 0), signed_zero, whole))


@pointwise(aten.div)
def div(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    if a.dtype in INTEGRAL:
        return apply("quotient", a, _divisor(b))
    return apply("trunc", a / b) if rounding_mode else a / b


@pointwise(aten.reciprocal, prims.reciprocal, dtypes=FLOATS)
def reciprocal(x: Value) -> Value:
    return 1 / x


@pointwise(aten.pow, prims.pow)
def power(base: Value, exponent: Value) -> Value:
    """As in eager, the commonest constant exponents become products, roots and reciprocals."""
    for whole in (1, 2, 3):
        if is_constant(exponent, whole):
            return functools.reduce(mul, [base] * whole)
    if base.dtype in INTEGRAL:
        return apply("integer_power", base, exponent)
    if is_constant(exponent, 0.5):
        return apply("sqrt", base)
    if isinstance(exponent, Constant) and exponent.number in (-0.5, -1, -2):
        return 1 / power(base, constant(-exponent.number, base.dtype))
    return apply("pow", base, exponent)


@pointwise(aten.maximum, prims.maximum)
def maximum(a: Value, b: Value) -> Value:
    return apply("maximum", a, b)


@pointwise(aten.minimum, prims.minimum)
def minimum(a: Value, b: Value) -> Value:
    return apply("minimum", a, b)


@pointwise(aten.fmax, prims.fmax)
def fmax(a: Value, b: Value) -> Value:
    return where(is_nan(a) | (a < b), b, a)


@pointwise(aten.fmin, prims.fmin)
def fmin(a: Value, b: Value) -> Value:
    return where(is_nan(a) | (b < a), b, a)


@pointwise(aten.clamp, aten.hardtanh)
def clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@pointwise(aten.where.self, prims.where)
def choose(condition: Condition, then: Value, otherwise: Value) -> Value:
    return where(condition, then, otherwise)


@pointwise(aten.eq)
def eq(a: Value, b: Value) -> Value:
    return equal(a, b)


@pointwise(aten.ne, prims.ne)
def ne(a: Value, b: Value) -> Value:
    return ~equal(a, b)


@pointwise(aten.lt, prims.lt)
def lt(a: Value, b: Value) -> Value:
    return a < b


@pointwise(aten.le, prims.le)
def le(a: Value, b: Value) -> Value:
    return a <= b


@pointwise(aten.gt, prims.gt)
def gt(a: Value, b: Value) -> Value:
    return a > b


@pointwise(aten.ge, prims.ge)
def ge(a: Value, b: Value) -> Value:
    return a >= b


@pointwise(aten.isnan)
def isnan(x: Value) -> Value:
    return is_nan(x)


@pointwise(aten.isinf)
def isinf(x: Value) -> Value:
    return equal(absolute(x), math.inf) if x.dtype in FLOATS else constant(False, torch.bool)


@pointwise(aten.signbit, prims.signbit)
def signbit(x: Value) -> Value:
    return (apply("copysign", 1, x) if x.dtype in FLOATS else x) < 0


@pointwise(aten.logical_not)
def logical_not(x: Condition) -> Value:
    return ~x


@pointwise(aten.logical_and)
def logical_and(a: Condition, b: Condition) -> Value:
    return a & b


@pointwise(aten.logical_or)
def logical_or(a: Condition, b: Condition) -> Value:
    return a | b


@pointwise(aten.logical_xor)
def logical_xor(a: Condition, b: Condition) -> Value:
    return a ^ b


@pointwise(aten.bitwise_not, dtypes=INTEGRAL)
def bitwise_not(x: Value) -> Value:
    return ~x


@pointwise(aten.bitwise_and, dtypes=INTEGRAL)
def bitwise_and(a: Value, b: Value) -> Value:
    return a & b


@pointwise(aten.bitwise_or, dtypes=INTEGRAL)
def bitwise_or(a: Value, b: Value) -> Value:
    return a | b


@pointwise(aten.bitwise_xor, dtypes=INTEGRAL)
def bitwise_xor(a: Value, b: Value) -> Value:
    return a ^ b


@pointwise(aten.bitwise_left_shift, aten.__lshift__, dtypes=INTEGRAL)
def shift_left(a: Value, b: Value) -> Value:
    return apply("shift_left", a, b)


@pointwise(aten.bitwise_right_shift, aten.__rshift__, dtypes=INTEGRAL)
def shift_right(a: Value, b: Value) -> Value:
    return apply("shift_right", a, b)


@pointwise(aten.gcd, prims.gcd, dtypes=INTEGRAL)
def gcd(a: Value, b: Value) -> Value:
    return apply("gcd", a, b)
