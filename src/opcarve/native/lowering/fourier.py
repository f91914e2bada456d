"""Lowerings of Fourier transforms, as matrix products, and of overlap-add.

A short transform is one product. A long one is split into two sets of shorter ones (Cooley-Tukey), or, where its
length has no small factor or is dynamic, becomes a convolution whose length is a power of two (Bluestein).

Throughout, a transform of `length` is given some first samples, which zeros extend, and computes only the first
`wanted` frequencies.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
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
from opcarve.native.ir.values import Value, apply, branch, constant, count, inside, ordered, reduce, same, where
from opcarve.native.lowering.registry import Result, aten, lowers, lowers_complex, rewrites

LONGEST_PRODUCT = 128
"""Up to this length, the multiplications that splitting saves take less time than the transpositions that it adds."""
LARGEST_FACTOR = 64
LONGEST_CONVOLUTION = 2**22
"""A dynamic length costs what the top of its range does. Past this, the range is taken to have no top."""

Signal = Buffer | Complex
"""Real or complex samples, along the last axis."""
_FORWARD, _INVERSE = -1, 1
"""The sign of the exponent."""
_UNSCALED, _BY_ROOT_OF_LENGTH, _BY_LENGTH = range(3)
"""torch's numbers for what the sums are divided by."""


def _parts(x: Signal) -> list[Buffer]:
    return [x.real, x.imag] if isinstance(x, Complex) else [x]


def _map_parts(x: Signal, view: Callable[[Buffer], Buffer]) -> Signal:
    return x.map(view) if isinstance(x, Complex) else view(x)


def _move_axis(x: Complex, source: int, destination: int) -> Complex:
    return x.map(partial(views.move_axis, source=source, destination=destination))


def _zero_extended(x: Signal, length: Index) -> Signal:
    if x.shape[-1] == length:
        return x
    return _map_parts(x, lambda part: views.pad(part, (0,) * part.rank, (*part.shape[:-1], length)))


def _known_roots(rows: int, columns: int, length: int, sign: int) -> Tensor:
    """Return the table of `exp(sign * 2πi * row * column / length)`, in double precision."""
    angles = torch.outer(torch.arange(rows), torch.arange(columns)).remainder(length).double() * (2 * math.pi / length)
    return torch.complex(angles.cos(), sign * angles.sin())


def _root(power: Index, length: Index, sign: int, dtype: torch.dtype) -> Pair:
    """Compute `exp(sign * 2πi * power / length)` at run time. Whole circles are taken off in integers, exactly."""
    fraction = count(power % length).to(torch.float64) / length
    return on_unit_circle(fraction * (sign * 2 * math.pi)).to(dtype)


def _dft_matrix(parts: int, samples: Index, wanted: Index, length: Index, sign: int, dtype: torch.dtype) -> Buffer:
    """Return a transform as a real matrix. Both its rows and its columns have the real parts before the imaginary."""
    if isinstance(samples, int) and isinstance(wanted, int) and isinstance(length, int):
        roots = _known_roots(samples, wanted, length, sign)
        rows = torch.cat([roots, 1j * roots][:parts])
        return known(torch.cat([rows.real, rows.imag], 1).to(dtype))
    table = compute_pairs((samples, wanted), lambda row, column: _root(row * column, length, sign, dtype))

    def element(from_imag: Index, row: Index, to_imag: Index, column: Index) -> Value:
        root = table[row, column]
        return branch(same(to_imag, from_imag), root.real, root.imag * (to_imag - from_imag))

    return views.reshape(compute((parts, samples, 2, wanted), element), (parts * samples, 2 * wanted))


def _by_product(x: Signal, length: Index, sign: int, wanted: Index) -> Complex:
    *outer, samples = x.shape
    parts = _parts(x)

    def side_by_side(*index: Index) -> Value:
        *row, part, sample = index
        return branch(ordered(1, part), parts[-1][(*row, sample)], parts[0][(*row, sample)])

    rows = compute((*outer, len(parts), samples), side_by_side, pinned=True)
    matrix = _dft_matrix(len(parts), samples, wanted, length, sign, rows.dtype)
    left = views.reshape(rows, (product(outer), len(parts) * samples))
    result = views.reshape(result_of(MatMul(left, matrix, (), exact=True)), (*outer, 2 * wanted))

    def element(*index: Index) -> Pair:
        *row, frequency = index
        return Pair(result[index], result[(*row, wanted + frequency)])

    return compute_pairs((*outer, wanted), element)


def _best_factor(length: int) -> int | None:
    """Return the factor that comes nearest to splitting a length evenly, in the fewest rounds."""
    rounds = math.ceil(math.log(length, LARGEST_FACTOR))
    ideal = length ** (1 / rounds)
    factors = [factor for factor in range(2, LARGEST_FACTOR + 1) if length % factor == 0]
    return min(factors, key=lambda factor: abs(math.log(factor / ideal)), default=None)


def _cooley_tukey(x: Signal, first: int, second: int, sign: int, wanted: Index) -> Complex:
    """Transform a length of `first * second` as a matrix: along its columns, by the twiddle factors, along its rows."""
    outer = x.shape[:-1]
    length = first * second

    def as_columns(part: Buffer) -> Buffer:
        return views.move_axis(views.reshape(part, (*outer, first, second)), -1, -2)

    columns = _transform(_map_parts(_zero_extended(x, length), as_columns), first, sign, first)
    twiddles = known_pairs(_known_roots(second, first, length, sign).to(columns.real.dtype.to_complex()))
    twiddled = compute_pairs(columns.shape, lambda *index: columns[index] * twiddles[index[-2:]])
    rows = _transform(_move_axis(twiddled, -1, -2), second, sign, ceil_divide(wanted, first))
    return compute_pairs((*outer, wanted), lambda *index: rows[(*index[:-1], index[-1] % first, index[-1] // first)])


def _bluestein(x: Signal, length: Index, sign: int, wanted: Index) -> Complex:
    """Transform by a convolution with a chirp, between two products by it, which works as 2jk = j² + k² - (k - j)²."""
    longest = interval(length)[1]
    padded_length = 1 << (2 * longest - 2).bit_length()
    dtype = _parts(x)[0].dtype
    chirp = compute_pairs((length,), lambda k: _root(k * k, 2 * length, sign, dtype))

    def chirped(*index: Index) -> Pair:
        return x[index] * chirp[index[-1]] if isinstance(x, Complex) else chirp[index[-1]].scaled(x[index])

    def mirrored(part: Buffer) -> Buffer:
        """The convolution is circular, so the filter's negative positions lie at its end."""
        extended = views.pad(part, (0,), (padded_length,))
        return compute((padded_length,), lambda k: extended[minimum(k, padded_length - k)])

    chirp_filter = compute_pairs((length,), lambda k: chirp[k].conjugate().scaled(1 / padded_length))
    response = _transform(chirp_filter.map(mirrored), padded_length, _FORWARD, padded_length)
    spectrum = _transform(compute_pairs(x.shape, chirped), padded_length, _FORWARD, padded_length)
    filtered = compute_pairs(spectrum.shape, lambda *index: spectrum[index] * response[index[-1]])
    result = _transform(filtered, padded_length, _INVERSE, interval(wanted)[1])
    return compute_pairs((*x.shape[:-1], wanted), lambda *index: result[index] * chirp[index[-1]])


def _transform(x: Signal, length: Index, sign: int, wanted: Index) -> Complex:
    """Transform along the last axis, by whichever method suits the length."""
    longest = interval(length)[1]
    is_unbounded = longest > LONGEST_CONVOLUTION and not isinstance(length, int)
    if longest <= LONGEST_PRODUCT or is_unbounded:
        return _by_product(x, length, sign, wanted)
    if isinstance(length, int) and (factor := _best_factor(length)):
        return _cooley_tukey(x, factor, length // factor, sign, wanted)
    return _bluestein(x, length, sign, wanted)


def _transform_along(x: Complex, dims: Sequence[int], sign: int) -> Complex:
    for dim in dims:
        length = x.shape[dim]
        x = _move_axis(_transform(_move_axis(x, dim, -1), length, sign, length), -1, dim)
    return x


def _normalised(x: Buffer, lengths: Sequence[Index], normalization: int) -> Buffer:
    if normalization == _UNSCALED:
        return x
    length = constant(product(lengths), x.dtype)
    divisor = length if normalization == _BY_LENGTH else apply("sqrt", length)
    return compute(x.shape, lambda *index: x[index] * (1 / divisor))


def _is_self_conjugate(frequency: Index, length: Index) -> Value:
    """Return whether a frequency is 0 or Nyquist's. A real signal's are real, and every other has a conjugate twin."""
    return ordered(frequency, 0) | same(length, 2 * frequency)


@lowers_complex(aten._fft_c2c.default)
def complex_to_complex(x: Complex, dims: Sequence[int], normalization: int, forward: bool) -> Complex:
    result = _transform_along(x, dims, _FORWARD if forward else _INVERSE)
    return result.map(lambda part: _normalised(part, [x.shape[dim] for dim in dims], normalization))


@lowers_complex(aten._fft_r2c.default)
def real_to_complex(x: Buffer, dims: Sequence[int], normalization: int, _onesided: bool, *, out: Result) -> Complex:
    *other_dims, last_dim = dims
    length = x.shape[last_dim]
    spectrum = _transform(views.move_axis(x, last_dim, -1), length, _FORWARD, out.shape[last_dim])
    # Rounding must not choose the sign of a zero, which `angle` turns into π or -π.
    imag = compute(spectrum.shape, lambda *index: where(_is_self_conjugate(index[-1], length), 0, spectrum.imag[index]))
    result = _transform_along(_move_axis(Complex(spectrum.real, imag), -1, last_dim), other_dims, _FORWARD)
    return result.map(lambda part: _normalised(part, [x.shape[dim] for dim in dims], normalization))


@lowers_complex(aten._fft_c2r.default)
def complex_to_real(x: Complex, dims: Sequence[int], normalization: int, length: Index, *, out: Result) -> Buffer:
    *other_dims, last_dim = dims
    half = _move_axis(_transform_along(x, other_dims, _INVERSE), last_dim, -1)

    def with_twin(*index: Index) -> Pair:
        """A frequency's conjugate twin adds as much to the real result as the frequency does."""
        has_no_twin = _is_self_conjugate(index[-1], length)
        value = half[index]
        return Pair(where(has_no_twin, value.real, value.real * 2), where(has_no_twin, 0, value.imag * 2))

    doubled = compute_pairs((*half.shape[:-1], minimum(half.shape[-1], length // 2 + 1)), with_twin)
    result = views.move_axis(_transform(doubled, length, _INVERSE, length).real, -1, last_dim)
    return _normalised(result, [out.shape[dim] for dim in dims], normalization)


@lowers(aten.unfold_backward.default)
def overlap_add(frames: Buffer, shape: Sequence[Index], dim: int, size: Index, step: Index) -> Buffer:
    """Each element gathers from the frames that cover it, so that threads and vectors can share the work."""
    if not shape:
        return views.reshape(frames, ())
    axis = dim % len(shape)
    dtype = dtypes.computed_in(frames.dtype)

    def element(*index: Index) -> Value:
        before, after = index[:axis], index[axis + 2 :]
        hop, offset = index[axis], index[axis + 1]

        def term(hops_back: Index) -> Value:
            frame, position = hop - hops_back, offset + hops_back * step
            is_covered = inside([frame, position], [frames.shape[axis], size])
            return branch(is_covered, frames[(*before, frame, *after, position)].to(dtype), 0)

        return reduce("add", [ceil_divide(size, step)], term)

    # The axis is split into hops and offsets within a hop, so that the loops need no division.
    hop_count = ceil_divide(shape[axis], step)
    by_hop = compute((*shape[:axis], hop_count, step, *shape[axis + 1 :]), element, pinned=True)
    padded = views.reshape(by_hop, views.with_item(shape, axis, hop_count * step))
    return compute(shape, lambda *index: padded[index])


@rewrites(aten.col2im.default)
def fold(
    x: Tensor,
    area: Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Any:
    """Without dilation, this is an overlap-add along the width and then another along the height."""
    if any(gap != 1 for gap in dilation):
        return every_decomposition()[aten.col2im.default](x, area, kernel, dilation, padding, stride)
    height, width = (size + 2 * margin for size, margin in zip(area, padding, strict=True))
    block_rows = (height - kernel[0]) // stride[0] + 1
    block_columns = (width - kernel[1]) // stride[1] + 1
    channels = x.shape[-2] // (kernel[0] * kernel[1])
    outer = *x.shape[:-2], channels
    blocks = x.reshape(*outer, *kernel, block_rows, block_columns).movedim((-4, -3), (-2, -1))
    strips = aten.unfold_backward(blocks, (*outer, block_rows, width, kernel[0]), len(outer) + 1, kernel[1], stride[1])
    padded = aten.unfold_backward(strips, (*outer, height, width), len(outer), kernel[0], stride[0])
    return padded.narrow(-2, padding[0], area[0]).narrow(-1, padding[1], area[1]).contiguous()
