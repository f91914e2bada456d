"""Matrix products and attention. Floats up to 32 bits go to the templates, and the rest to plain loops."""

import math
from collections.abc import Sequence

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.index import Index, example
from opcarve.native.ir.program import Buffer, Unsupported, arithmetic, compute
from opcarve.native.ir.values import Value, constant, equal, ordered, reduce, where
from opcarve.native.ir.views import broadcast
from opcarve.native.kernels import attention as attention_kernel
from opcarve.native.kernels import int8
from opcarve.native.kernels import matmul as matmul_kernel
from opcarve.native.lowering.normalization import softmax
from opcarve.native.lowering.reductions import over
from opcarve.native.lowering.registry import Result, aten, lowers


def fits_template(*operands: Buffer) -> bool:
    return all(dtypes.computed_in(x.dtype) == torch.float32 and x.count != 0 for x in operands)


def _product(a: Buffer, b: Buffer, shape: Sequence[Index]) -> Buffer:
    """`a @ b` before it is rounded to a 16-bit type."""
    vectors = (a.rank == 1) + (b.rank == 1)
    batch = shape[: len(shape) - 2 + vectors]
    a = views.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    b = views.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    if arithmetic().int8 and fits_template(a, b) and int8.suits(b, example(a.shape[-1])):
        return views.reshape(int8.matmul(a, b), shape)
    if fits_template(a, b) and b.shape[-1] != 1:
        return views.reshape(matmul_kernel.matmul(a, b, batch), shape)
    dtype = dtypes.computed_in(a.dtype)

    def element(*index: Index) -> Value:
        *item, row, column = index
        return reduce(
            "add",
            a.shape[-1:],
            lambda k: broadcast(a, (*item, row, k)).to(dtype) * broadcast(b, (*item, k, column)).to(dtype),
        )

    return views.reshape(compute((*batch, a.shape[-2], b.shape[-1]), element), shape)


@lowers(aten.matmul.default, aten.mm.default, aten.bmm.default)
def matmul(a: Buffer, b: Buffer, *, out: Result) -> Buffer:
    return views.convert(_product(a, b, out.shape), out.dtype)


@lowers(aten.addmm.default)
def addmm(bias: Buffer | None, a: Buffer, b: Buffer, beta: float = 1, alpha: float = 1, *, out: Result) -> Buffer:
    result = _product(a, b, out.shape)

    def element(*index: Index) -> Value:
        value = result[index] * alpha
        # With beta = 0 the bias is not read at all, so a NaN in it does not spread.
        return (value + broadcast(bias, index).to(value.dtype) * beta if bias and beta else value).to(out.dtype)

    return compute(out.shape, element)


@lowers(aten.addbmm.default)
def addbmm(bias: Buffer, a: Buffer, b: Buffer, beta: float = 1, alpha: float = 1, *, out: Result) -> Buffer:
    """The sum over the batch is one longer product."""
    depth = b.shape[0] * b.shape[1]
    left, right = views.reshape(views.move_axis(a, 0, 1), (a.shape[1], depth)), views.reshape(b, (depth, b.shape[2]))
    return addmm(bias, left, right, beta, alpha, out=out)


@lowers(aten.linear.default)
def linear(x: Buffer, weight: Buffer, bias: Buffer | None, *, out: Result) -> Buffer:
    return addmm(bias, x, views.move_axis(weight, 0, -1), out=out)


@lowers(aten.bilinear.default)
def bilinear(a: Buffer, b: Buffer, weight: Buffer, bias: Buffer | None, *, out: Result) -> Buffer:
    """A linear layer over the outer product of the two inputs."""
    dtype, depth = dtypes.computed_in(out.dtype), a.shape[-1] * b.shape[-1]
    pairs = compute((*a.shape, b.shape[-1]), lambda *i: a[i[:-1]].to(dtype) * b[(*i[:-2], i[-1])].to(dtype))
    matrix = views.reshape(weight, (weight.shape[0], depth))
    return linear(views.reshape(pairs, (*a.shape[:-1], depth)), matrix, bias, out=out)


def _for_each_head(x: Buffer, batch: Sequence[Index]) -> Buffer:
    """Broadcast over the batch axes. With fewer heads than the query, each serves a run of the query's."""

    def element(*index: Index) -> Value:
        if x.rank < 3:
            return x[index[-2:]]
        return broadcast(x, (*index[:-3], index[-3] // (batch[-1] // x.shape[-3]), *index[-2:]))

    return compute((*batch, *x.shape[-2:]), element)


@lowers(aten.scaled_dot_product_attention.default, dtypes=dtypes.FLOATS)
def attention(
    query: Buffer,
    key: Buffer,
    value: Buffer,
    mask: Buffer | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    _grouped_heads: bool,
    *,
    out: Result,
) -> Buffer:
    depth = query.shape[-1]
    if dropout or not isinstance(depth if scale is None else scale, int | float):
        raise Unsupported("dropout is random" if dropout else "a scale that depends on a dynamic size is not supported")
    if scale is None:
        assert isinstance(depth, int)
        scale = 1 / math.sqrt(max(depth, 1))
    dtype = dtypes.computed_in(out.dtype)
    query, key, value = (_for_each_head(x, out.shape[:-2]) for x in (query, key, value))

    def bias(index: Sequence[Index]) -> Value:
        entry = broadcast(mask, index) if mask else constant(True, torch.bool)
        return where(entry, constant(0, dtype), -math.inf) if entry.dtype == torch.bool else entry.to(dtype)

    if fits_template(query, key, value):
        return views.convert(
            attention_kernel.attention(query, key, value, bias if mask else None, scale, causal), out.dtype
        )

    products = _product(query, views.move_axis(key, -1, -2), (*query.shape[:-1], key.shape[-2]))
    scores = compute(
        products.shape,
        lambda *i: where(ordered(i[-1], i[-2]) | (not causal), products[i] * scale + bias(i), -math.inf),
    )
    best, weights = over(scores, [scores.rank - 1], "maximum"), softmax(scores, -1)
    safe = compute(scores.shape, lambda *i: where(equal(broadcast(best, i), -math.inf), 0, weights[i]))
    return matmul(safe, views.convert(value, dtype), out=out)
