"""The fallback drivers, which expand a typed step into plain loops for the dtypes and shapes that no other takes."""

import math

from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, origin, result_of
from opcarve.native.ir.index import Index
from opcarve.native.ir.lookups import lookup
from opcarve.native.ir.reductions import axes_of, over, standardized
from opcarve.native.ir.steps import Attention, Convolution, Embedding, LayerNorm, MatMul, RmsNorm, Rotary, Softmax
from opcarve.native.ir.values import Value, apply, branch, count, equal, inside, ordered, reduce, where
from opcarve.native.ir.views import broadcast
from opcarve.native.kernels.attention.scaled_dot_product import mask_bias, repeat_for_heads
from opcarve.native.kernels.driver import Driver


def _matmul(step: MatMul) -> Buffer:
    def element(*index: Index) -> Value:
        *item, row, column = index

        def term(k: Index) -> Value:
            left, right = broadcast(step.left, (*item, row, k)), broadcast(step.right, (*item, k, column))
            return left.to(step.dtype()) * right.to(step.dtype())

        return reduce("add", step.left.shape[-1:], term)

    return compute(step.shape(), element)


def _convolution(step: Convolution) -> Buffer:
    image, filters, dtype = step.image, step.filters, step.dtype()

    def element(item: Index, output: Index, *position: Index) -> Value:
        first_channel = output // (filters.shape[0] // step.groups) * filters.shape[1]

        def term(channel: Index, *tap: Index) -> Value:
            source = step.window.source(position, tap)
            pixel = image[(item, first_channel + channel, *source)].to(dtype)
            weight = filters[(output, channel, *tap)].to(dtype)
            return branch(inside(source, image.shape[2:]), pixel * weight, 0)

        return reduce("add", filters.shape[1:], term)

    return compute(step.shape(), element)


def _embedding(step: Embedding) -> Buffer:
    def element(*index: Index) -> Value:
        row = lookup(step.ids[index[:-1]], step.table.shape[0], False, origin())
        return step.table[row, index[-1]]

    return compute(step.shape(), element)


def _attention(step: Attention) -> Buffer:
    query, key, value = (repeat_for_heads(x, step.batch) for x in (step.query, step.key, step.value))
    products = result_of(MatMul(query, views.move_axis(key, -1, -2), step.batch))

    def score(*index: Index) -> Value:
        distance = index[-1] - index[-2]
        earliest = distance if step.earliest is None else step.earliest
        latest = distance if step.latest is None else step.latest
        visible = ordered(earliest, distance) & ordered(distance, latest)
        return where(visible, products[index] * step.scale + mask_bias(step, index), -math.inf)

    scores = compute(products.shape, score)
    maxima = over(scores, [scores.rank - 1], "maximum")
    softmax = result_of(Softmax(scores, -1))

    def weight(*index: Index) -> Value:
        is_fully_masked = equal(broadcast(maxima, index), -math.inf)
        return where(is_fully_masked, step.fully_masked_value, softmax[index])

    weights = compute(scores.shape, weight)
    return result_of(MatMul(weights, views.convert(value, step.dtype()), step.batch))


def _softmax(step: Softmax) -> Buffer:
    x = step.x
    axes = axes_of(x, step.dim)
    maxima = over(x, axes, "maximum")
    shifted = compute(x.shape, lambda *index: x[index].to(maxima.dtype) - broadcast(maxima, index))
    sums = over(x, axes, "add", lambda index: apply("exp", shifted[index]))

    def element(*index: Index) -> Value:
        total = broadcast(sums, index)
        return shifted[index] - apply("log", total) if step.logarithm else apply("exp", shifted[index]) / total

    return compute(x.shape, element)


def _layer_norm(step: LayerNorm) -> Buffer:
    return standardized(step.x, range(step.x.rank - step.axes, step.x.rank), step.epsilon)[0]


def _rms_norm(step: RmsNorm) -> Buffer:
    x = views.convert(step.x, step.dtype())
    squares = over(x, [x.rank - 1], "add", lambda index: x[index] * x[index])
    inverse = compute(squares.shape, lambda *index: 1 / apply("sqrt", squares[index] / x.shape[-1] + step.epsilon))
    return compute(x.shape, lambda *index: x[index] * broadcast(inverse, index))


def _rotary(step: Rotary) -> Buffer:
    """Apply a rotary embedding. With the two halves as an axis, neither needs a branch, and both go by vectors."""
    *outer, width = step.x.shape
    halves = *outer, 2, width // 2
    x, cos, sin = (
        views.reshape(views.convert(tensor, step.dtype()), halves) for tensor in (step.x, step.cos, step.sin)
    )

    def element(*index: Index) -> Value:
        *row, half, column = index
        sign = count(2 * half - 1).to(step.dtype())
        return x[index] * cos[index] + x[(*row, 1 - half, column)] * sign * sin[index]

    return views.reshape(compute(halves, element, kind="rotary", pinned=True), step.shape())


DRIVERS = (
    Driver(MatMul, _matmul),
    Driver(Convolution, _convolution),
    Driver(Embedding, _embedding),
    Driver(Attention, _attention),
    Driver(Softmax, _softmax),
    Driver(LayerNorm, _layer_norm),
    Driver(RmsNorm, _rms_norm),
    Driver(Rotary, _rotary),
)
