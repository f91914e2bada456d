"""Prints each primitive of the IR as a C expression: on scalars, and where it has such a form, on vectors."""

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
    "to_code",
}
"""The primitives that are `oc_NAME` in csrc/, as are those named `special_*`. Any other is in the math library."""
_ON_MASKS = {
    "not": "~{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "cast": "oc_select({}, oc_splat(1), oc_splat(0))",
}


def scalar_type(dtype: torch.dtype) -> str:
    """Return the C type in which values of a dtype are computed."""
    return dtypes.C_TYPES[dtypes.computed_in(dtype)]


def vector_type(dtype: torch.dtype) -> str | None:
    """Return the C type of a vector of a dtype, or None if it has none."""
    return {torch.float32: "oc_vector", torch.bool: "oc_mask"}.get(dtypes.computed_in(dtype))


def literal(constant: Constant) -> str:
    """Return a constant as a C literal that reads back to the same bits."""
    number, dtype = constant.number, constant.dtype
    if dtype == torch.bool:
        return "true" if number else "false"
    if not dtype.is_floating_point:
        if number == -(2**63):  # C has no literal for it: 2**63 would overflow before it was negated.
            return "INT64_MIN"
        return f"({number})" if number < 0 else str(number)
    if math.isnan(number):
        return "NAN"
    if math.isinf(number):
        magnitude = "INFINITY"
    else:
        magnitude = repr(abs(number)) if dtype == torch.float64 else f"{abs(number):#.9g}f"
    return f"(-{magnitude})" if math.copysign(1, number) < 0 else magnitude


def from_storage(dtype: torch.dtype, text: str) -> str:
    """Return the C that widens an element as memory holds it to the type in which it is computed."""
    return f"oc_from_{dtypes.name_of(dtype)}({text})" if dtype in dtypes.HALVES else text


def to_storage(dtype: torch.dtype, text: str) -> str:
    """Return the C that rounds a computed value to an element as memory holds it."""
    return f"oc_to_{dtypes.name_of(dtype)}({text})" if dtype in dtypes.HALVES else text


def _cast(source: torch.dtype, target: torch.dtype, x: str) -> str:
    if target == torch.bool:
        return f"{x} != 0"
    if source in dtypes.FLOATS and target in dtypes.INTEGRAL:
        return f"({scalar_type(target)})oc_to_int{64 if target in (torch.int64, torch.uint8) else 32}({x})"
    return f"({scalar_type(target)}){x}"


def combination(name: str, dtype: torch.dtype, a: str, b: str) -> str:
    """Return an infix operation, a maximum or a minimum of two scalars. The last two pass NaN on, as eager does."""
    if name in _INFIX:
        return f"{a} {_INFIX[name]} {b}"
    unordered = f" || {b} != {b}" if dtype in dtypes.FLOATS else ""
    return f"{b} {'>' if name == 'maximum' else '<'} {a}{unordered} ? {b} : {a}"


def _unrounded(node: Apply, operands: Sequence[str]) -> str:
    name, x = node.name, operands[0]
    dtype = node.operands[-1].dtype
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
    if name == "neg":
        return f"-{x}"
    if name == "not":
        return f"!{x}" if dtype == torch.bool else f"~{x}"
    if name == "abs" and dtype in dtypes.INTEGRAL:
        return f"{x} < 0 ? -{x} : {x}"
    arguments = ", ".join(operands)
    if name in _HELPERS or name.startswith("special_"):
        return f"oc_{name}({arguments})"
    function = "fabs" if name == "abs" else name
    return f"{function}({arguments})" if dtype == torch.float64 else f"{function}f({arguments})"


def scalar(node: Apply, operands: Sequence[str]) -> str:
    """Return an operation on scalars. A 16-bit float is held as the float32 that it rounds to."""
    return from_storage(node.dtype, to_storage(node.dtype, _unrounded(node, operands)))


def vector_combination(name: str, a: str, b: str) -> str:
    """Return an infix operation, a maximum or a minimum of two vectors."""
    return f"{a} {_INFIX[name]} {b}" if name in _INFIX else f"oc_{name}({a}, {b})"


def argument_of_one_plus_exp(node: Apply) -> Value | None:
    """Return `x` if the node is `1 + exp(x)` in float32, which has a faster function of its own."""
    if node.name == "add" and node.dtype == torch.float32:
        for addend, power in (node.operands, node.operands[::-1]):
            if isinstance(addend, Constant) and addend.number == 1 and isinstance(power, Apply) and power.name == "exp":
                return power.operands[0]
    return None


def argument_of_gelu(node: Apply) -> Value | None:
    """Return `x` if the node is GELU of `x` in float32, which has a faster function of its own."""
    half = node.operands[0]
    if node.dtype == torch.float32 and isinstance(half, Apply) and (node.name, half.name) == ("mul", "mul"):
        return next((x for x in half.operands if not isinstance(x, Constant) and node is gelu(x, "none")), None)
    return None


def vector(node: Apply, operands: Sequence[str]) -> str | None:
    """Return an operation on vectors, or None if it must go lane by lane."""
    name, x = node.name, operands[0]
    last = node.operands[-1]
    if name == "cast" and node.dtype in dtypes.HALVES and last.dtype == torch.float32:
        return f"oc_round_to_{dtypes.name_of(node.dtype)}({x})"
    if node.dtype in dtypes.HALVES and name != "where":
        return None
    if last.dtype == torch.bool:
        return _ON_MASKS[name].format(*operands) if name in _ON_MASKS else None
    if name in ("maximum", "minimum") and isinstance(last, Constant) and not math.isnan(last.number):
        return f"{'oc_larger' if name == 'maximum' else 'oc_smaller'}({operands[1]}, {x})"
    if name in _INFIX or name in ("maximum", "minimum"):
        return vector_combination(name, *operands)
    if name in VECTOR_FUNCTIONS:
        return f"oc_{name}({x})"
    if name == "cast":
        return f"{x} != 0" if node.dtype == torch.bool else x
    if name == "where":
        return "oc_select({}, {}, {})".format(*operands)
    return f"-{x}" if name == "neg" else None
