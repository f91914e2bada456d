"""Reduce a buffer over some of its axes, as lowerings and the plain drivers do. Reduced axes stay, at size 1."""

from collections.abc import Callable, Sequence

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute
from opcarve.native.ir.index import Index, interval, product
from opcarve.native.ir.values import Combine, Value, apply, constant, reduce
from opcarve.native.ir.views import axis_of

Dims = int | Sequence[int] | None

_MAX_SCALE_BITS = 32


def axes_of(x: Buffer, dims: Dims) -> list[int]:
    """Return the axes that a `dim` argument names, in order. To torch, naming none means all of them."""
    named = [dims] if isinstance(dims, int) else dims or range(x.rank)
    chosen = {axis_of(x, dim) for dim in named}
    return [axis for axis in range(x.rank) if axis in chosen]


def merged_index(kept: Sequence[Index], axes: Sequence[int], inner: Sequence[Index]) -> list[Index]:
    """Return the index of one term of a reduction: `inner` on the reduced `axes`, and `kept` on the others."""
    return [inner[axes.index(axis)] if axis in axes else position for axis, position in enumerate(kept)]


def over(
    x: Buffer, axes: Sequence[int], combine: Combine, element: Callable[[Sequence[Index]], Value] | None = None
) -> Buffer:
    """Reduce `x`, or `element(index)` over the shape of `x`, along some axes."""

    def reduced(*kept: Index) -> Value:
        def term(*inner: Index) -> Value:
            index = merged_index(kept, axes, inner)
            return element(index) if element else x[index].to(dtypes.computed_in(x.dtype))

        return reduce(combine, [x.shape[axis] for axis in axes], term)

    return compute([1 if axis in axes else size for axis, size in enumerate(x.shape)], reduced)


def term_count(x: Buffer, axes: Sequence[int]) -> Index:
    """Return how many elements a reduction over these axes combines into one."""
    return product(x.shape[axis] for axis in axes)


def mean_over(x: Buffer, axes: Sequence[int]) -> Buffer:
    sums = over(x, axes, "add")
    return compute(sums.shape, lambda *index: sums[index] / term_count(x, axes))


def mean_without_overflow(x: Buffer, axes: Sequence[int]) -> Buffer:
    """Return the mean, scaling each term down first by a power of two, which rounds nothing.

    Masks put the lowest float in a row, and the sum of two of those overflows.
    """
    terms = term_count(x, axes)
    dtype = dtypes.computed_in(x.dtype)
    scale = 2.0 ** -min(interval(terms)[1].bit_length(), _MAX_SCALE_BITS)
    sums = over(x, axes, "add", lambda index: x[index].to(dtype) * scale)
    return compute(sums.shape, lambda *index: sums[index] / (constant(terms, dtype) * scale))


def moments(x: Buffer, axes: Sequence[int], correction: float = 0) -> tuple[Buffer, Buffer]:
    """Return the mean and the variance, computed in two passes so that a large mean costs no precision."""
    mean = mean_without_overflow(x, axes)

    def squared_deviation(index: Sequence[Index]) -> Value:
        deviation = x[index].to(mean.dtype) - views.broadcast(mean, index)
        return deviation * deviation

    squares = over(x, axes, "add", squared_deviation)
    degrees_of_freedom = apply("maximum", constant(term_count(x, axes), mean.dtype) - correction, 0)
    return mean, compute(squares.shape, lambda *index: squares[index] / degrees_of_freedom)


def standardized(x: Buffer, axes: Sequence[int], epsilon: float) -> tuple[Buffer, Buffer, Buffer]:
    """Return `(x - mean) * rstd`, the mean, and `rstd`, which is `1 / sqrt(variance + epsilon)`."""
    mean, variance = moments(x, axes)
    rstd = compute(mean.shape, lambda *index: 1 / apply("sqrt", variance[index] + epsilon))

    def element(*index: Index) -> Value:
        return (x[index].to(mean.dtype) - views.broadcast(mean, index)) * views.broadcast(rstd, index)

    return compute(x.shape, element), mean, rstd
