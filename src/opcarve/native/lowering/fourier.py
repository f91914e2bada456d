"""Fourier transforms, as matrix products.

A short transform is one product. A long one is split into two sets of shorter ones (Cooley and Tukey), or, where its
length has no small factor or is dynamic, becomes a convolution whose length is a power of two (Bluestein).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opcarve.common.torch_private.decompositions import every_decomposition
from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import compute, result_of
from opcarve.native.ir.constants import known
from opcarve.native.ir.index import Index, ceil_divide, interval, minimum, product
from opcarve.native.ir.pairs import Complex, Pair, compute_pairs, known_pairs, on_unit_circle
from opcarve.native.ir.steps import MatMul
from opcarve.native.ir.values import Value, apply, branch, constant, count, inside, ordered, reduce, where
from opcarve.native.lowering.registry import Result, aten, lowers, lowers_complex, rewrites

LONGEST_PRODUCT = 128
"""Up to this length, the multiplications that splitting saves take less time than the transpositions that it adds."""
LARGEST_FACTOR = 64
LONGEST_CONVOLUTION = 2**22
"""A dynamic length costs what the top of its range does. Past this, the range is taken to have no top."""

Signal = Buffer | Complex
"""Real or complex, along the last axis."""
_FORWARD, _INVERSE = -1, 1
"""The sign of the exponent."""


def _parts(x: Signal) -> list[Buffer]:
    return [x.real, x.imag] if isinstance(x, Complex) else [x]


def _viewed(x: Signal, view: Callable[[Buffer], Buffer]) -> Signal:
    return x.map(view) if isinstance(x, Complex) else view(x)


def _extended(x: Signal, length: Index) -> Signal:
    if x.shape[-1] == length:
        return x
    return _viewed(x, lambda part: views.pad(part, (0,) * part.rank, (*part.shape[:-1], length)))


def _roots(rows: int, columns: int, length: int, sign: int) -> Tensor:
    """exp(sign 2πi row column / length), in double precision."""
    angles = torch.outer(torch.arange(rows), torch.arange(columns)).remainder(length).double() * (2 * math.pi / length)
    return torch.complex(angles.cos(), sign * angles.sin())


def _root(turns: Index, length: Index, sign: int, dtype: torch.dtype) -> Pair:
    """The same while the model runs. Whole turns are taken off in integers, where that is exact."""
    fraction = count(turns % length).to(torch.float64) / length
    return on_unit_circle(fraction * (sign * 2 * math.pi)).to(dtype)


def _matrix(parts: int, given: Index, wanted: Index, length: Index, sign: int, dtype: torch.dtype) -> Buffer:
    """From the real parts and then any imaginary ones, to the real parts and then the imaginary ones."""
    if isinstance(given, int) and isinstance(wanted, int) and isinstance(length, int):
        roots = _roots(given, wanted, length, sign)
        rows = torch.cat([roots, 1j * roots][:parts])
        return known(torch.cat([rows.real, rows.imag], 1).to(dtype))
    table = compute_pairs((given, wanted), lambda row, column: _root(row * column, length, sign, dtype))

    def element(from_imag: Index, row: Index, to_imag: Index, column: Index) -> Value:
        root = table[row, column]
        return branch(inside([from_imag - to_imag], [1]), root.real, root.imag * (to_imag - from_imag))

    return views.reshape(compute((parts, given, 2, wanted), element), (parts * given, 2 * wanted))


def _by_product(x: Signal, length: Index, sign: int, wanted: Index) -> Complex:
    (*outer, given), parts = x.shape, _parts(x)

    def side_by_side(*index: Index) -> Value:
        *row, part, place = index
        return branch(ordered(1, part), parts[-1][(*row, place)], parts[0][(*row, place)])

    rows = compute((*outer, len(parts), given), side_by_side, pinned=True)
    matrix = _matrix(len(parts), given, wanted, length, sign, rows.dtype)
    left = views.reshape(rows, (product(outer), len(parts) * given))
    result = views.reshape(result_of(MatMul(left, matrix, (), exact=True)), (*outer, 2 * wanted))
    return compute_pairs((*outer, wanted), lambda *at: Pair(result[at], result[(*at[:-1], wanted + at[-1])]))


def _factor(length: int) -> int | None:
    """The factor that comes nearest to splitting the length evenly, in the fewest rounds."""
    even = length ** (1 / math.ceil(math.log(length, LARGEST_FACTOR)))
    factors = (each for each in range(2, LARGEST_FACTOR + 1) if length % each == 0)
    return min(factors, key=lambda each: abs(math.log(each / even)), default=None)


def _by_splitting(x: Signal, first: int, second: int, sign: int, wanted: Index) -> Complex:
    outer, length = x.shape[:-1], first * second
    columns = _viewed(
        _extended(x, length), lambda part: views.move_axis(views.reshape(part, (*outer, first, second)), -1, -2)
    )
    inner = _transform(columns, first, sign, first)
    twiddles = known_pairs(_roots(second, first, length, sign).to(inner.real.dtype.to_complex()))
    turned = compute_pairs(inner.shape, lambda *at: inner[at] * twiddles[at[-2:]])
    rows = turned.map(lambda part: views.move_axis(part, -1, -2))
    result = _transform(rows, second, sign, ceil_divide(wanted, first))
    return compute_pairs((*outer, wanted), lambda *at: result[(*at[:-1], at[-1] % first, at[-1] // first)])


def _by_convolution(x: Signal, length: Index, sign: int, wanted: Index) -> Complex:
    """2jk is j² + k² - (k - j)², so the sum is a convolution with a chirp, between two products by it."""
    size, dtype = 1 << (2 * interval(length)[1] - 2).bit_length(), _parts(x)[0].dtype
    chirp = compute_pairs((length,), lambda place: _root(place * place, 2 * length, sign, dtype))

    def chirped(*at: Index) -> Pair:
        return x[at] * chirp[at[-1]] if isinstance(x, Complex) else chirp[at[-1]].scaled(x[at])

    def around_zero(part: Buffer) -> Buffer:
        extended = views.pad(part, (0,), (size,))
        return compute((size,), lambda place: extended[minimum(place, size - place)])

    opposite = compute_pairs((length,), lambda place: chirp[place].conjugate().scaled(1 / size))
    response = _transform(opposite.map(around_zero), size, _FORWARD, size)
    spectrum = _transform(compute_pairs(x.shape, chirped), size, _FORWARD, size)
    filtered = compute_pairs(spectrum.shape, lambda *at: spectrum[at] * response[at[-1]])
    result = _transform(filtered, size, _INVERSE, interval(wanted)[1])
    return compute_pairs((*x.shape[:-1], wanted), lambda *at: result[at] * chirp[at[-1]])


def _transform(x: Signal, length: Index, sign: int, wanted: Index) -> Complex:
    """The first `wanted` frequencies of `x`, which zeros extend to `length`."""
    longest = interval(length)[1]
    if longest <= LONGEST_PRODUCT or (longest > LONGEST_CONVOLUTION and not isinstance(length, int)):
        return _by_product(x, length, sign, wanted)
    if isinstance(length, int) and (factor := _factor(length)):
        return _by_splitting(x, factor, length // factor, sign, wanted)
    return _by_convolution(x, length, sign, wanted)


def _along(x: Complex, dims: Sequence[int], sign: int) -> Complex:
    for dim in dims:
        rows = x.map(lambda part, dim=dim: views.move_axis(part, dim, -1))  # type: ignore[misc]
        x = _transform(rows, x.shape[dim], sign, x.shape[dim])
        x = x.map(lambda part, dim=dim: views.move_axis(part, -1, dim))  # type: ignore[misc]
    return x


def _normalised(x: Buffer, lengths: Sequence[Index], normalization: int) -> Buffer:
    """torch's 0 leaves the sums as they are, 1 divides them by the root of the length, and 2 by the length."""
    total = constant(product(lengths), x.dtype)
    divisor = total if normalization == 2 else apply("sqrt", total)
    return compute(x.shape, lambda *at: x[at] * (1 / divisor)) if normalization else x


def _is_own_mirror(frequency: Index, length: Index) -> Value:
    """Of a real signal, these frequencies are real, and every other has a conjugate twin."""
    return ordered(frequency, 0) | inside([2 * frequency - length], [1])


@lowers_complex(aten._fft_c2c.default)
def complex_to_complex(x: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    result = _along(x, dims, _FORWARD if forward else _INVERSE)
    return result.map(lambda part: _normalised(part, [x.shape[dim] for dim in dims], normalization))


@lowers_complex(aten._fft_r2c.default)
def real_to_complex(x: Buffer, dims: Sequence[int], normalization: int, _onesided: bool, *, out: Result) -> Complex:
    *others, last = dims
    length = x.shape[last]
    rough = _transform(views.move_axis(x, last, -1), length, _FORWARD, out.shape[last])
    # Rounding must not choose the sign of a zero, which `angle` turns into π or -π.
    imag = compute(rough.shape, lambda *at: where(_is_own_mirror(at[-1], length), 0, rough.imag[at]))
    result = _along(Complex(rough.real, imag).map(lambda part: views.move_axis(part, -1, last)), others, _FORWARD)
    return result.map(lambda part: _normalised(part, [x.shape[dim] for dim in dims], normalization))


@lowers_complex(aten._fft_c2r.default)
def complex_to_real(x: Complex, dims: Sequence[int], normalization: int, length: Index, *, out: Result) -> Buffer:
    *others, last = dims
    half = _along(x, others, _INVERSE).map(lambda part: views.move_axis(part, last, -1))

    def with_twin(*at: Index) -> Pair:
        alone = _is_own_mirror(at[-1], length)
        return Pair(where(alone, half.real[at], half.real[at] * 2), where(alone, 0, half.imag[at] * 2))

    doubled = compute_pairs((*half.shape[:-1], minimum(half.shape[-1], length // 2 + 1)), with_twin)
    result = views.move_axis(_transform(doubled, length, _INVERSE, length).real, -1, last)
    return _normalised(result, [out.shape[dim] for dim in dims], normalization)


@lowers(aten.unfold_backward.default)
def overlap_add(frames: Buffer, shape: Sequence[Index], dim: int, size: Index, step: Index) -> Buffer:
    """Each element gathers from the frames that cover it, so that threads and vectors can share the work."""
    if not shape:
        return views.reshape(frames, ())
    axis, dtype = dim % len(shape), dtypes.computed_in(frames.dtype)

    def element(*index: Index) -> Value:
        before, (hop, offset), after = index[:axis], index[axis : axis + 2], index[axis + 2 :]

        def term(back: Index) -> Value:
            frame, place = hop - back, offset + back * step
            covered = inside([frame, place], [frames.shape[axis], size])
            return branch(covered, frames[(*before, frame, *after, place)].to(dtype), 0)

        return reduce("add", [ceil_divide(size, step)], term)

    hops = compute((*shape[:axis], ceil_divide(shape[axis], step), step, *shape[axis + 1 :]), element, pinned=True)
    whole = views.reshape(hops, views.with_item(shape, axis, hops.shape[axis] * step))
    return compute(shape, lambda *index: whole[index])


@rewrites(aten.col2im.default)
def fold(
    x: Tensor,
    area: Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Any:
    """Overlapping and adding, along one axis and then the other."""
    if any(each != 1 for each in dilation):
        return every_decomposition()[aten.col2im.default](x, area, kernel, dilation, padding, stride)
    height, width = (size + 2 * margin for size, margin in zip(area, padding, strict=True))
    down, across = (height - kernel[0]) // stride[0] + 1, (width - kernel[1]) // stride[1] + 1
    channels = x.shape[-2] // (kernel[0] * kernel[1])
    outer = *x.shape[:-2], channels
    blocks = x.reshape(*outer, *kernel, down, across).movedim((-4, -3), (-2, -1))
    strips = aten.unfold_backward(blocks, (*outer, down, width, kernel[0]), len(outer) + 1, kernel[1], stride[1])
    padded = aten.unfold_backward(strips, (*outer, height, width), len(outer), kernel[0], stride[0])
    return padded.narrow(-2, padding[0], area[0]).narrow(-1, padding[1], area[1]).contiguous()
