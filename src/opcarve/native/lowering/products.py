"""Lowerings of matrix products and attention."""

import math
from collections.abc import Sequence

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, result_of
from opcarve.native.ir.index import Index
from opcarve.native.ir.steps import Attention, MatMul, RoutedMatMul
from opcarve.native.ir.values import Value
from opcarve.native.ir.views import broadcast
from opcarve.native.lowering.registry import Result, aten, lowers


def _routed_product(rows: Buffer, stack: Buffer, indices: Buffer) -> Buffer:
    """Return `rows @ stack[indices]`, without copying the chosen matrices."""
    items, height, depth = rows.shape
    routes = compute((items * height,), lambda row: indices[row // height])
    products = result_of(RoutedMatMul(views.reshape(rows, (items * height, depth)), stack, routes))
    return views.reshape(products, (items, height, stack.shape[2]))


def _product(a: Buffer, b: Buffer, shape: Sequence[Index]) -> Buffer:
    """Return `a @ b`, which has `shape`, before it is rounded to a 16-bit dtype."""
    if a.rank == b.rank == 3 and a.shape[0] == b.shape[0]:
        if b.gathered_from:
            return _routed_product(a, *b.gathered_from)
        if a.gathered_from:
            stack, indices = a.gathered_from
            transposed = _routed_product(views.move_axis(b, 1, 2), views.move_axis(stack, 1, 2), indices)
            return views.move_axis(transposed, 1, 2)
    # The result has an axis of rows if `a` is no vector, and one of columns if `b` is none.
    matrix_axes = (a.rank > 1) + (b.rank > 1)
    batch = shape[: len(shape) - matrix_axes]
    left = views.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    right = views.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    return views.reshape(result_of(MatMul(left, right, tuple(batch))), shape)


@lowers(aten.matmul.default, aten.mm.default, aten.bmm.default)
def matmul(a: Buffer, b: Buffer, *, out: Result) -> Buffer:
    return views.convert(_product(a, b, out.shape), out.dtype)


@lowers(aten.addmm.default)
def addmm(bias: Buffer | None, a: Buffer, b: Buffer, beta: float = 1, alpha: float = 1, *, out: Result) -> Buffer:
    result = _product(a, b, out.shape)

    def element(*index: Index) -> Value:
        value = result[index] * alpha
        # With beta = 0 the bias is not read at all, so a NaN in it does not spread.
        if bias and beta:
            value = value + broadcast(bias, index).to(value.dtype) * beta
        return value.to(out.dtype)

    return compute(out.shape, element)


@lowers(aten.addbmm.default)
def addbmm(bias: Buffer, a: Buffer, b: Buffer, beta: float = 1, alpha: float = 1, *, out: Result) -> Buffer:
    """The sum over the batch is lowered as one deeper product."""
    depth = b.shape[0] * b.shape[1]
    left = views.reshape(views.move_axis(a, 0, 1), (a.shape[1], depth))
    right = views.reshape(b, (depth, b.shape[2]))
    return addmm(bias, left, right, beta, alpha, out=out)


@lowers(aten.linear.default)
def linear(x: Buffer, weight: Buffer, bias: Buffer | None, *, out: Result) -> Buffer:
    return addmm(bias, x, views.move_axis(weight, 0, -1), out=out)


@lowers(aten.bilinear.default)
def bilinear(a: Buffer, b: Buffer, weight: Buffer, bias: Buffer | None, *, out: Result) -> Buffer:
    """This is a linear layer over the outer product of the two inputs."""
    dtype = dtypes.computed_in(out.dtype)
    depth = a.shape[-1] * b.shape[-1]

    def outer_element(*index: Index) -> Value:
        *batch, i, j = index
        return a[(*batch, i)].to(dtype) * b[(*batch, j)].to(dtype)

    outer = compute((*a.shape, b.shape[-1]), outer_element)
    matrix = views.reshape(weight, (weight.shape[0], depth))
    return linear(views.reshape(outer, (*a.shape[:-1], depth)), matrix, bias, out=out)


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
    if dropout:
        raise Unsupported("dropout is random")
    depth = query.shape[-1]
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(max(depth, 1))
    if not isinstance(scale, int | float):
        raise Unsupported("a scale that depends on a dynamic size is not supported")
    return result_of(Attention(query, key, value, mask, out.shape[:-2], scale=scale, latest=0 if causal else None))
