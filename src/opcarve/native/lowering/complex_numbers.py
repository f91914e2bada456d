"""Lowerings of the operators on complex tensors, in terms of their real and imaginary parts."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcarve.common.torch_private.graphs import OpOverload, pytree
from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute
from opcarve.native.ir.index import Index
from opcarve.native.ir.pairs import Complex, Pair, compute_pairs, on_unit_circle, pair_where
from opcarve.native.ir.values import Value, apply, branch, constant, equal, is_constant, is_nan, ordered, where
from opcarve.native.lowering import products, reductions
from opcarve.native.lowering.arithmetic import isinf
from opcarve.native.lowering.registry import COMPLEX_LOWERINGS, LOWERINGS, Function, Result, aten, lowers_complex, prims

_LINEAR = {
    *("alias", "clone", "detach", "lift_fresh_copy", "view_of", "_to_copy", "convert_element_type", "copy"),
    *("view", "squeeze", "unsqueeze", "expand", "broadcast_in_dim", "permute", "transpose", "repeat", "flip", "rev"),
    *("slice", "select", "split_with_sizes", "cat", "diagonal", "unfold", "unfold_backward", "as_strided"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "masked_scatter", "scatter_add", "where"),
    *("index", "_unsafe_index", "index_select", "gather", "take", "index_put", "_unsafe_index_put", "put"),
    *("constant_pad_nd", *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3))),
    *("full", "full_like", "fill", "scalar_tensor", "empty", "empty_strided", "empty_permuted"),
    *("neg", "_neg_view", "sum", "mean", "cumsum"),
}
"""The operators that treat the two parts alike and independently, so their real lowering serves both."""
_ELEMENTS = {"self", "a", "b", "other", "tensors", "src", "source", "values", "value", "fill_value", "s", "grad_in"}
"""The parameters of those operators that hold elements, as against sizes and indices."""


def _part(which: str, argument: Any) -> Any:
    """Return an argument's "real" or "imag" part. The imaginary part of a real argument is zero."""
    if isinstance(argument, Complex | complex):
        return getattr(argument, which)
    if which == "real":
        return argument
    return views.filled(argument.shape, 0, argument.dtype) if isinstance(argument, Buffer) else 0


def _on_part(op: OpOverload, which: str, arguments: dict[str, Any], out: Result) -> Any:
    take_part = functools.partial(_part, which)
    part_arguments = {
        name: pytree.tree_map(take_part, argument) if name in _ELEMENTS else argument
        for name, argument in arguments.items()
    }
    return LOWERINGS[op](part_arguments, replace(out, dtype=out.dtype.to_real()))


def _by_parts(op: OpOverload, arguments: dict[str, Any], out: Result) -> Any:
    """Lower one of the `_LINEAR` operators by running its real lowering on each part."""
    real = _on_part(op, "real", arguments, out)
    if not out.dtype.is_complex and out.dtype != torch.bool:  # A conversion drops the imaginary part.
        return real
    imag = _on_part(op, "imag", arguments, out)
    if out.dtype == torch.bool:
        return compute(real.shape, lambda *index: real[index] | imag[index])
    return pytree.tree_map(Complex, real, imag)


def operators_on_complex_numbers() -> list[OpOverload]:
    return [*COMPLEX_LOWERINGS, *(op for op in LOWERINGS if op.overloadpacket.__name__ in _LINEAR)]


def _is_complex(value: Any) -> bool:
    return isinstance(value, Complex | complex) or (isinstance(value, Buffer | torch.Tensor) and value.dtype.is_complex)


def lowering_for(op: OpOverload, values: Sequence[Any]) -> Callable[..., Any] | None:
    """Return the real or the complex lowering of a call whose arguments and results are `values`, if it has one."""
    if not any(map(_is_complex, values)):
        return LOWERINGS.get(op)
    if op in COMPLEX_LOWERINGS or op not in LOWERINGS:
        return COMPLEX_LOWERINGS.get(op)
    if op.overloadpacket.__name__ not in _LINEAR:
        raise Unsupported("it is not supported on complex numbers; compute with the real and imaginary parts")
    return functools.partial(_by_parts, op)


def _pair_at(argument: Any, index: Sequence[Index], dtype: torch.dtype) -> Pair:
    """Return the element of a tensor or a number, real or complex, that broadcasts to `index`."""
    if isinstance(argument, Complex):
        return Pair(views.broadcast(argument.real, index), views.broadcast(argument.imag, index)).to(dtype)
    if isinstance(argument, complex):
        return Pair(constant(argument.real, dtype), constant(argument.imag, dtype))
    real = views.broadcast(argument, index) if isinstance(argument, Buffer) else argument
    return Pair(constant(real, dtype), constant(0, dtype))


def _compared_in(arguments: Sequence[Any]) -> torch.dtype:
    """Return the dtype of the parts in which a comparison takes its operands."""
    parts = [argument.real if isinstance(argument, Complex) else argument for argument in arguments]
    is_double = any(isinstance(part, Buffer) and part.dtype == torch.float64 for part in parts)
    return torch.float64 if is_double else torch.float32


def pairwise(*ops: Any) -> Callable[[Function], Function]:
    """Declare a pointwise lowering on complex numbers: a function of `Pair`s that gives a pair or a real value."""

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def lowering(*arguments: Any, out: Result) -> Buffer | Complex:
            dtype = _compared_in(arguments) if out.dtype == torch.bool else out.dtype.to_real()

            def element(*index: Index) -> Any:
                return function(*(_pair_at(argument, index, dtype) for argument in arguments))

            gives_pairs = inspect.signature(function).return_annotation is Pair
            return compute_pairs(out.shape, element) if gives_pairs else compute(out.shape, element)

        lowers_complex(*ops)(lowering)
        return function

    return register


def _number(value: float, like: Pair) -> Pair:
    return _pair_at(value, (), like.real.dtype)


def _is_constant(z: Pair, number: float) -> bool:
    return is_constant(z.real, number) and is_constant(z.imag, 0)


@pairwise(aten.complex.default)
def from_parts(real: Pair, imag: Pair) -> Pair:
    return Pair(real.real, imag.real)


@pairwise(aten.polar.default)
def polar(magnitude: Pair, angle: Pair) -> Pair:
    return on_unit_circle(angle.real).scaled(magnitude.real)


@pairwise(aten._conj, aten._conj_physical, prims.conj, prims.conj_physical)
def conjugate(z: Pair) -> Pair:
    return z.conjugate()


@pairwise(aten.add)
def add(a: Pair, b: Pair, alpha: Pair | None = None) -> Pair:
    return a + (b if alpha is None or _is_constant(alpha, 1) else b * alpha)


@pairwise(aten.sub)
def sub(a: Pair, b: Pair, alpha: Pair | None = None) -> Pair:
    return a - (b if alpha is None or _is_constant(alpha, 1) else b * alpha)


@pairwise(aten.mul)
def mul(a: Pair, b: Pair) -> Pair:
    return a * b


@pairwise(aten.div.Tensor, aten.div.Scalar)
def div(a: Pair, b: Pair) -> Pair:
    """Use Smith's algorithm, as eager does: dividing through by the larger part of `b` keeps its square finite."""
    real_is_larger = apply("abs", b.real) >= apply("abs", b.imag)
    larger = where(real_is_larger, b.real, b.imag)
    smaller = where(real_is_larger, b.imag, b.real)
    ratio = smaller / larger
    numerator = a * Pair(where(real_is_larger, 1, ratio), -where(real_is_larger, ratio, 1))
    by_zero = Pair(a.real / apply("abs", larger), a.imag / apply("abs", larger))
    return pair_where(equal(larger, 0), by_zero, numerator.scaled(1 / (larger + smaller * ratio)))


@pairwise(aten.reciprocal)
def reciprocal(z: Pair) -> Pair:
    return div(_number(1, z), z)


@pairwise(aten.abs, prims.abs)
def absolute(z: Pair) -> Value:
    if z.real.dtype == torch.float64:
        return apply("hypot", z.real, z.imag)
    # Unlike hypot this goes by vectors. A power of two keeps the squares within float32, and rounds nothing.
    estimate = apply("abs", z.real) + apply("abs", z.imag)
    scale = where(estimate > 2.0**50, 2.0**-70, where(estimate < 2.0**-50, 2.0**90, constant(1, estimate.dtype)))
    scaled = z.scaled(scale)
    return apply("sqrt", scaled.real * scaled.real + scaled.imag * scaled.imag) / scale


@pairwise(aten.angle)
def angle(z: Pair) -> Value:
    return apply("atan2", z.imag, z.real)


@pairwise(aten.exp)
def exp(z: Pair) -> Pair:
    return on_unit_circle(z.imag).scaled(apply("exp", z.real))


@pairwise(aten.log)
def log(z: Pair) -> Pair:
    return Pair(apply("log", absolute(z)), angle(z))


@pairwise(aten.sqrt)
def sqrt(z: Pair) -> Pair:
    """The larger part is found first, since the other would come from a difference that cancels."""
    larger = apply("sqrt", (absolute(z) + apply("abs", z.real)) * 0.5)
    smaller = where(equal(larger, 0), 0, apply("abs", z.imag) / (larger + larger))
    return Pair(where(z.real < 0, smaller, larger), apply("copysign", where(z.real < 0, larger, smaller), z.imag))


@pairwise(aten.pow)
def power(base: Pair, exponent: Pair) -> Pair:
    if _is_constant(exponent, 0):
        return _number(1, base)
    for whole in (1, 2, 3):
        if _is_constant(exponent, whole):
            return functools.reduce(mul, [base] * whole)
    return sqrt(base) if _is_constant(exponent, 0.5) else exp(exponent * log(base))


@pairwise(aten.sin)
def sin(z: Pair) -> Pair:
    return Pair(apply("sin", z.real) * apply("cosh", z.imag), apply("cos", z.real) * apply("sinh", z.imag))


@pairwise(aten.cos)
def cos(z: Pair) -> Pair:
    return Pair(apply("cos", z.real) * apply("cosh", z.imag), -apply("sin", z.real) * apply("sinh", z.imag))


@pairwise(aten.eq)
def eq(a: Pair, b: Pair) -> Value:
    return equal(a.real, b.real) & equal(a.imag, b.imag)


@pairwise(aten.ne)
def ne(a: Pair, b: Pair) -> Value:
    return ~eq(a, b)


@pairwise(aten.isnan)
def isnan(z: Pair) -> Value:
    return is_nan(z.real) | is_nan(z.imag)


@pairwise(aten.isinf)
def is_infinite(z: Pair) -> Value:
    return isinf(z.real) | isinf(z.imag)


@lowers_complex(aten.view_as_real.default)
def view_as_real(z: Complex) -> Buffer:
    return compute((*z.shape, 2), lambda *index: branch(ordered(1, index[-1]), z.imag[index[:-1]], z.real[index[:-1]]))


@lowers_complex(aten.view_as_complex.default)
def view_as_complex(x: Buffer) -> Complex:
    return compute_pairs(x.shape[:-1], lambda *index: Pair(x[(*index, 0)], x[(*index, 1)]))


@lowers_complex(aten.view.dtype)
def view_as(x: Buffer | Complex, _dtype: torch.dtype, *, out: Result) -> Buffer | Complex:
    parts = view_as_real(x) if isinstance(x, Complex) else x
    if parts.dtype != out.dtype.to_real():
        raise Unsupported(f"the bits of {dtypes.name_of(parts.dtype)} cannot be read as {dtypes.name_of(out.dtype)}")
    if out.dtype.is_complex:
        return view_as_complex(views.reshape(parts, (*out.shape, 2)))
    return views.reshape(parts, out.shape)


@lowers_complex(aten.matmul.default, aten.mm.default, aten.bmm.default)
def matmul(a: Complex, b: Complex, *, out: Result) -> Complex:
    def times(right: Buffer) -> Complex:
        return a.map(lambda left: products.matmul(left, right, out=replace(out, dtype=left.dtype)))

    by_real, by_imag = times(b.real), times(b.imag)
    return compute_pairs(out.shape, lambda *index: by_real[index] + Pair(-by_imag.imag[index], by_imag.real[index]))


@lowers_complex(aten.linear.default)
def linear(x: Complex, weight: Complex, bias: Complex | None, *, out: Result) -> Complex:
    product = matmul(x, weight.map(lambda part: views.move_axis(part, 0, -1)), out=out)
    if bias is None:
        return product
    return compute_pairs(out.shape, lambda *index: product[index] + _pair_at(bias, index, product.real.dtype))


@lowers_complex(aten.var.correction)
def var(z: Complex, dims: Any, correction: float | None, _keepdim: bool, *, out: Result) -> Buffer:
    parts = z.map(lambda part: reductions.var(part, dims, correction, out=out))
    return compute(out.shape, lambda *index: parts.real[index] + parts.imag[index])


@lowers_complex(aten.std.correction)
def std(z: Complex, dims: Any, correction: float | None, keepdim: bool, *, out: Result) -> Buffer:
    variance = var(z, dims, correction, keepdim, out=out)
    return compute(out.shape, lambda *index: apply("sqrt", variance[index]))


@lowers_complex(aten.std_mean.correction)
def std_mean(z: Complex, dims: Any, correction: float | None, keepdim: bool, *, out: Result) -> list[Buffer | Complex]:
    mean = z.map(lambda part: reductions.mean(part, dims, out=out))
    return [std(z, dims, correction, keepdim, out=out), mean]
