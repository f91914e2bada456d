"""Lowerings of elementary functions and activations."""

import math

from opcarve.native.ir.dtypes import FLOATS
from opcarve.native.ir.values import Value, apply, is_nan, where
from opcarve.native.lowering.registry import aten, pointwise


def _lower_to_math_library(name: str, arity: int) -> None:
    """Declare the lowering of an operator that C's math library has under the same name."""

    def unary(x: Value) -> Value:
        return apply(name, x)

    def binary(a: Value, b: Value) -> Value:
        return apply(name, a, b)

    pointwise(getattr(aten, name), dtypes=FLOATS)(unary if arity == 1 else binary)


for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    _lower_to_math_library(_name, arity=1)
for _name in ("atan2", "hypot", "copysign"):
    _lower_to_math_library(_name, arity=2)


def _round_with(function: str, x: Value) -> Value:
    """Apply one of C's rounding functions. An integer is already whole."""
    return apply(function, x) if x.dtype in FLOATS else x


@pointwise(aten.floor)
def floor(x: Value) -> Value:
    return _round_with("floor", x)


@pointwise(aten.ceil)
def ceil(x: Value) -> Value:
    return _round_with("ceil", x)


@pointwise(aten.trunc)
def trunc(x: Value) -> Value:
    return _round_with("trunc", x)


@pointwise(aten.round)
def round_to_even(x: Value, decimals: int = 0) -> Value:
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return _round_with("nearbyint", x * scale) / scale
    if decimals < 0:
        return _round_with("nearbyint", x / scale) * scale
    return _round_with("nearbyint", x)


@pointwise(aten.rsqrt, dtypes=FLOATS)
def rsqrt(x: Value) -> Value:
    return 1 / apply("sqrt", x)


@pointwise(aten.angle, dtypes=FLOATS)
def angle(x: Value) -> Value:
    return where(is_nan(x), x, (x < 0).to(x.dtype) * math.pi)


@pointwise(aten.relu)
def relu(x: Value) -> Value:
    return apply("maximum", x, 0)


@pointwise(aten.leaky_relu, dtypes=FLOATS)
def leaky_relu(x: Value, negative_slope: Value) -> Value:
    return where(x > 0, x, x * negative_slope)


@pointwise(aten.elu, dtypes=FLOATS)
def elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


@pointwise(aten.sigmoid, dtypes=FLOATS)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + apply("exp", -x))


@pointwise(aten.silu, dtypes=FLOATS)
def silu(x: Value) -> Value:
    return x / (1 + apply("exp", -x))


@pointwise(aten.gelu, dtypes=FLOATS)
def gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))
