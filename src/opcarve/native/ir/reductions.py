"""Reductions over some axes of a buffer, as lowerings and the plain drivers use them."""

from collections.abc import Callable, Sequence

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index, interval, product
from opcarve.native.ir.values import Combine, Value, apply, constant, reduce
from opcarve.native.ir.views import axis_of

Dims = int | Sequence[int] | None


def axes_of(x: Buffer, dims: Dims) -> list[int]:
    """No axes, to torch, means all of them."""
    chosen = {axis_of(x, dim) for dim in ([dims] if isinstance(dims, int) else dims or range(x.rank))}
    return [axis for axis in range(x.rank) if axis in chosen]


def over(
    x: Buffer, axes: Sequence[int], combine: Combine, element: Callable[[Sequence[Index]], Value] | None = None
) -> Buffer:
    """Reduce `element(index)`, or `x` itself, keeping the reduced axes at size 1."""

    def reduced(*kept: Index) -> Value:
        def term(*inner: Index) -> Value:
            index = [inner[axes.index(axis)] if axis in axes else kept[axis] for axis in range(x.rank)]
            return element(index) if element else x[index].to(dtypes.computed_in(x.dtype))

        return reduce(combine, [x.shape[axis] for axis in axes], term)

    return compute([1 if axis in axes else size for axis, size in enumerate(x.shape)], reduced)


def mean_over(x: Buffer, axes: Sequence[int]) -> Buffer:
    sums = over(x, axes, "add")
    return compute(sums.shape, lambda *index: sums[index] / product(x.shape[axis] for axis in axes))


def mean_without_overflow(x: Buffer, axes: Sequence[int]) -> Buffer:
    """Masks put the lowest float in a row, and two of those have no sum. Scaling by a power of two rounds nothing."""
    terms, dtype = product(x.shape[axis] for axis in axes), dtypes.computed_in(x.dtype)
    scale = 2.0 ** -min(interval(terms)[1].bit_length(), 32)
    sums = over(x, axes, "add", lambda index: x[index].to(dtype) * scale)
    return compute(sums.shape, lambda *index: sums[index] / (constant(terms, dtype) * scale))


def moments(x: Buffer, axes: Sequence[int], correction: float = 0) -> tuple[Buffer, Buffer]:
    """The mean and the variance, in two passes so that a large mean costs no precision."""
    mean = mean_without_overflow(x, axes)

    def squared(index: Sequence[Index]) -> Value:
        deviation = x[index].to(mean.dtype) - views.broadcast(mean, index)
        return deviation * deviation

    squares = over(x, axes, "add", squared)
    freedom = apply("maximum", constant(product(x.shape[axis] for axis in axes), mean.dtype) - correction, 0)
    return mean, compute(squares.shape, lambda *index: squares[index] / freedom)


def standardized(x: Buffer, axes: Sequence[int], epsilon: float) -> tuple[Buffer, Buffer, Buffer]:
    """(x - mean) / deviation, the mean, and 1 / deviation."""
    mean, variance = moments(x, axes)
    inverse = compute(mean.shape, lambda *index: 1 / apply("sqrt", variance[index] + epsilon))

    def element(*index: Index) -> Value:
        return (x[index].to(mean.dtype) - views.broadcast(mean, index)) * views.broadcast(inverse, index)

    return compute(x.shape, element), mean, inverse
