"""Each primitive of the IR as a C expression, on scalars and, where there is one, on vectors."""

import math
from collections.abc import Sequence

import torch

from opcarve.native.ir import dtypes
from opcarve.native.ir.lanes import VECTOR_FUNCTIONS
from opcarve.native.ir.values import Apply, Constant, Value
from opcarve.native.lowering.functions import gelu

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_HELPERS = {
    "quotient",
    "rem",
    "shift_left",
    "shift_right",
    "integer_power",
    "gcd",
    "mix",
    "sort_key",
    "float_of",
    "level",
}
"""In csrc/. Names that start with `special_` are in csrc/special.h, and any other is in the math library."""


def scalar_type(dtype: torch.dtype) -> str:
    return dtypes.C_TYPES[dtypes.computed_in(dtype)]


def vector_type(dtype: torch.dtype) -> str | None:
    return {torch.float32: "oc_vector", torch.bool: "oc_mask"}.get(dtypes.computed_in(dtype))


def literal(constant: Constant) -> str:
    number, dtype = constant.number, constant.dtype
    if dtype == torch.bool:
        return "true" if number else "false"
    if not dtype.is_floating_point:
        return "INT64_MIN" if number == -(2**63) else f"({number})" if number < 0 else str(number)
    if math.isnan(number):
        return "NAN"
    size = "INFINITY" if math.isinf(number) else repr(abs(number)) if dtype == torch.float64 else f"{abs(number):#.9g}f"
    return f"(-{size})" if math.copysign(1, number) < 0 else size


def from_storage(dtype: torch.dtype, text: str) -> str:
    return f"oc_from_{dtypes.name_of(dtype)}({text})" if dtype in dtypes.HALVES else text


def to_storage(dtype: torch.dtype, text: str) -> str:
    return f"oc_to_{dtypes.name_of(dtype)}({text})" if dtype in dtypes.HALVES else text


def _cast(source: torch.dtype, target: torch.dtype, x: str) -> str:
    if target == torch.bool:
        return f"{x} != 0"
    if source in dtypes.FLOATS and target in dtypes.INTEGRAL:
        return f"({scalar_type(target)})oc_to_int{64 if target in (torch.int64, torch.uint8) else 32}({x})"
    return f"({scalar_type(target)}){x}"


def combination(name: str, dtype: torch.dtype, a: str, b: str) -> str:
    """add, mul, maximum or minimum. The last two pass NaN on, as eager does."""
    if name in _INFIX:
        return f"{a} {_INFIX[name]} {b}"
    unordered = f" || {b} != {b}" if dtype in dtypes.FLOATS else ""
    return f"{b} {'>' if name == 'maximum' else '<'} {a}{unordered} ? {b} : {a}"


def _unrounded(node: Apply, operands: Sequence[str]) -> str:
    name, dtype, x = node.name, node.operands[-1].dtype, operands[0]
    if name == "cast":
        return _cast(dtype, node.dtype, x)
    if name in ("real", "imag"):
        return f"{x}.{name}"
    if name == "complex":
        return f"({scalar_type(node.dtype)}){{{x}, {operands[1]}}}"
    if name == "where":
        return "{} ? {} : {}".format(*operands)
    if name in _INFIX or name in ("maximum", "minimum"):
        return combination(name, dtype, *operands)
    if name in ("neg", "not"):
        return ("-" if name == "neg" else "!" if dtype == torch.bool else "~") + x
    if name == "abs" and dtype in dtypes.INTEGRAL:
        return f"{x} < 0 ? -{x} : {x}"
    arguments = ", ".join(operands)
    if name in _HELPERS or name.startswith("special_"):
        return f"oc_{name}({arguments})"
    function = "fabs" if name == "abs" else name
    return f"{function}({arguments})" if dtype == torch.float64 else f"{function}f({arguments})"


def scalar(node: Apply, operands: Sequence[str]) -> str:
    """A 16-bit float is held as the float32 that it rounds to."""
    return from_storage(node.dtype, to_storage(node.dtype, _unrounded(node, operands)))


def vector_combination(name: str, a: str, b: str) -> str:
    return f"{a} {_INFIX[name]} {b}" if name in _INFIX else f"oc_{name}({a}, {b})"


def power_beside_one(node: Apply) -> Value | None:
    """`x`, if the node is `1 + exp(x)` in float32, which has a faster function of its own."""
    if node.name == "add" and node.dtype == torch.float32:
        for one, other in (node.operands, node.operands[::-1]):
            if isinstance(one, Constant) and one.number == 1 and isinstance(other, Apply) and other.name == "exp":
                return other.operands[0]
    return None


def argument_of_gelu(node: Apply) -> Value | None:
    """`x`, if the node is GELU of `x` in float32, which has a faster function of its own."""
    half = node.operands[0]
    if node.dtype == torch.float32 and isinstance(half, Apply) and (node.name, half.name) == ("mul", "mul"):
        return next((x for x in half.operands if not isinstance(x, Constant) and node is gelu(x, "none")), None)
    return None


def vector(node: Apply, operands: Sequence[str]) -> str | None:
    name, last, x = node.name, node.operands[-1], operands[0]
    if name == "cast" and node.dtype in dtypes.HALVES and last.dtype == torch.float32:
        return f"oc_round_to_{dtypes.name_of(node.dtype)}({x})"
    if node.dtype in dtypes.HALVES and name != "where":
        return None
    if last.dtype == torch.bool:
        masks = {
            "not": "~{}",
            "and": "{} & {}",
            "or": "{} | {}",
            "xor": "{} ^ {}",
            "cast": "oc_select({}, oc_splat(1), oc_splat(0))",
        }
        return masks[name].format(*operands) if name in masks else None
    if name in ("maximum", "minimum") and isinstance(last, Constant) and not math.isnan(last.number):
        return f"{'oc_larger' if name == 'maximum' else 'oc_smaller'}({operands[1]}, {x})"
    if name in _INFIX or name in ("maximum", "minimum"):
        return vector_combination(name, *operands)
    if name in VECTOR_FUNCTIONS:
        return f"oc_{name}({x})"
    forms = {"neg": "-{}", "where": "oc_select({}, {}, {})", "cast": "{} != 0" if node.dtype == torch.bool else "{}"}
    return forms[name].format(*operands) if name in forms else None
