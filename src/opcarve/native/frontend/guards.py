"""Translate torch's guards, which are Python source, to conditions on the sizes."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opcarve.native.ir import index as indices
from opcarve.native.ir.formulas import rounded
from opcarve.native.ir.index import Index
from opcarve.native.ir.values import Value, apply, constant, equal, ordered, same, where


class UnreadableGuard(Exception):
    """A guard names something that is no input's size, or uses a function that the IR lacks."""


def _real(number: Any) -> Value:
    return constant(number, torch.float64)


_ON_EITHER: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
}
_ON_INTEGERS: dict[type | str, Callable[..., Any]] = {
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LtE: ordered,
    ast.GtE: lambda a, b: ordered(b, a),
    ast.Lt: lambda a, b: ordered(a + 1, b),
    ast.Gt: lambda a, b: ordered(b + 1, a),
    ast.Eq: same,
    ast.NotEq: lambda a, b: ordered(a + 1, b) | ordered(b + 1, a),
    "max": lambda *numbers: functools.reduce(indices.maximum, numbers),
    "min": lambda *numbers: functools.reduce(indices.minimum, numbers),
    "abs": lambda number: indices.maximum(number, -number),
}
_ON_REALS: dict[type | str, Callable[..., Any]] = {
    ast.Div: operator.truediv,
    ast.Pow: functools.partial(apply, "pow"),
    ast.LtE: operator.le,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
    ast.Eq: equal,
    ast.NotEq: lambda a, b: ~equal(a, b),
    "max": lambda *numbers: functools.reduce(functools.partial(apply, "maximum"), numbers),
    "min": lambda *numbers: functools.reduce(functools.partial(apply, "minimum"), numbers),
    "abs": lambda number: apply("maximum", number, -number),
    "float": lambda number: number,
    "sqrt": functools.partial(apply, "sqrt"),
    "log2": functools.partial(apply, "log2"),
    "floor": lambda number: rounded(apply("floor", number)),
    "ceil": lambda number: rounded(apply("ceil", number)),
    "trunc": lambda number: rounded(apply("trunc", number)),
    "int": lambda number: rounded(apply("trunc", number)),
    "round": lambda number: rounded(apply("rint", number)),
}


def _operate(operation: Any, *operands: Any) -> Any:
    """Apply an `ast` operator, or a function by its name. Integers are indices here, and floats are values."""
    on_integers = _ON_EITHER | _ON_INTEGERS
    if operation in on_integers and not any(isinstance(operand, Value) for operand in operands):
        return on_integers[operation](*operands)
    return (_ON_EITHER | _ON_REALS)[operation](*map(_real, operands))


def _input_name(node: ast.expr) -> str:
    """Return the name of an input that a guard writes as `L['cache'][0].keys`, which is `cache_0_keys`."""
    match node:
        case ast.Subscript(ast.Name("L"), ast.Constant(key)):
            return str(key)
        case ast.Subscript(inner, ast.Constant(key)) | ast.Attribute(inner, key):
            return f"{_input_name(inner)}_{key!s}"
    raise KeyError(node)


def guard_condition(guard: str, lengths: Mapping[str, Index]) -> Value:
    """Translate one guard. `lengths` has every axis of every input, as `x:0`, and each input that is a number."""

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Constant(bool(truth)):
                return constant(truth, torch.bool)
            case ast.Constant(int(number) | float(number)):
                return number if isinstance(number, int) else _real(number)
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                return lengths[f"{_input_name(tensor)}:{axis}"]
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if power >= 0:
                return functools.reduce(functools.partial(_operate, ast.Mult), [read(left)] * power, 1)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _operate(type(op), read(left), read(right))
            case ast.Compare(left, ops, rights):
                links = zip([left, *rights], ops, rights, strict=False)  # A chain, such as `2 <= n <= 9`.
                return functools.reduce(operator.and_, (read(ast.Compare(a, [op], [b])) for a, op, b in links))
            case ast.UnaryOp(ast.Not(), operand):
                return ~read(operand)
            case ast.UnaryOp(op, operand):
                return _operate(type(op), read(operand))
            case ast.BoolOp(op, values):
                return functools.reduce(operator.and_ if isinstance(op, ast.And) else operator.or_, map(read, values))
            case ast.IfExp(test, then, otherwise):
                sides = read(then), read(otherwise)
                chosen = where(read(test), *map(_real, sides))
                return chosen if any(isinstance(side, Value) for side in sides) else rounded(chosen)
            case ast.Call(ast.Name(function) | ast.Attribute(ast.Name("math" | "torch"), function), arguments):
                return _operate(function.removeprefix("_").removeprefix("sym_"), *map(read, arguments))
        return lengths[_input_name(node)]

    try:
        condition: Value = read(ast.parse(guard, mode="eval").body)
    except (KeyError, SyntaxError, TypeError) as error:
        raise UnreadableGuard(guard) from error
    return condition
