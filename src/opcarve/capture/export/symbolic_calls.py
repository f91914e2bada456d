"""This module rewrites the torch functions that fix a dynamic size when traced, with operators that keep it symbolic.

A substitute takes the arguments of torch's function, and returns NotImplemented for a call that it leaves to torch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

Function = TypeVar("Function", bound=Callable[..., Any])

_SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {}
_IGNORED_KEYWORDS = {"device", "layout", "pin_memory", "requires_grad", "out"}
"""Substitutes do not get these: the model is on the CPU, records no gradients, and `out` is None."""
_LEAST_ENVELOPE = 1e-11
"""Eager's `istft` raises where the windows' squares sum to less than this."""


def _substitutes(*originals: Callable[..., Any]) -> Callable[[Function], Function]:
    """Register the decorated function as the substitute of these torch functions."""

    def register(function: Function) -> Function:
        _SUBSTITUTES.update(dict.fromkeys(originals, function))
        return function

    return register


def call_symbolically(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the result of a call that would fix a size, or NotImplemented for any other call."""
    if function not in _SUBSTITUTES or kwargs.get("out") is not None:
        return NotImplemented
    keywords = {key: value for key, value in kwargs.items() if key not in _IGNORED_KEYWORDS}
    result = _SUBSTITUTES[function](*args, **keywords)
    return result.to(kwargs["device"]) if kwargs.get("device") and result is not NotImplemented else result


def _is_dynamic(*sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt) and size.node.expr.free_symbols for size in sizes)


def _as_float(values: Tensor, dtype: torch.dtype | None) -> Tensor:
    return values.to(dtype or torch.get_default_dtype())


@_substitutes(torch.linspace)
def _linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None) -> Any:
    """Count the first half up from the start and the second down from the end, as eager does."""
    dtype = dtype or torch.get_default_dtype()
    if not _is_dynamic(steps) or dtype.is_complex or isinstance(start, complex) or isinstance(end, complex):
        return NotImplemented
    compute_dtype = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.float64

    def as_tensor(limit: Any) -> Tensor:
        rounded = limit.to(dtype) if isinstance(limit, Tensor) else torch.full((), limit, dtype=dtype)
        return rounded.to(compute_dtype)

    first, last = as_tensor(start), as_tensor(end)
    indices = torch.arange(steps)
    step = (last - first) / torch.sym_max(steps - 1, 1)
    rising = first + step * indices.to(compute_dtype)
    falling = last - step * (steps - 1 - indices).to(compute_dtype)
    return torch.where(indices < torch.sym_max(steps // 2, 1), rising, falling).to(dtype)


@_substitutes(torch.logspace)
def _logspace(start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: torch.dtype | None = None) -> Any:
    if dtype and dtype.is_complex:
        return NotImplemented
    exponents = _linspace(start, end, steps, dtype=torch.float64)
    return exponents if exponents is NotImplemented else _as_float(base**exponents, dtype)


@_substitutes(torch.fft.fftfreq)
def _fftfreq(n: Any, d: float = 1.0, *, dtype: torch.dtype | None = None) -> Any:
    if not _is_dynamic(n):
        return NotImplemented
    indices = torch.arange(n, dtype=torch.float64)
    return _as_float(torch.where(indices < (n + 1) // 2, indices, indices - n) / n / d, dtype)


@_substitutes(torch.fft.rfftfreq)
def _rfftfreq(n: Any, d: float = 1.0, *, dtype: torch.dtype | None = None) -> Any:
    return _as_float(torch.arange(n // 2 + 1, dtype=torch.float64) / n / d, dtype) if _is_dynamic(n) else NotImplemented


def _window(shape: Callable[[Tensor], Tensor], length: Any, periodic: bool, dtype: torch.dtype | None) -> Any:
    """Return a window whose height at positions from -1 to 1 is `shape`. A window of one element is 1."""
    if not _is_dynamic(length):
        return NotImplemented
    span = torch.sym_max(length if periodic else length - 1, 1)
    heights = shape(torch.arange(length, dtype=torch.float64) * 2 / span - 1)
    return _as_float(torch.where(torch.full((), length) == 1, 1.0, heights), dtype)


@_substitutes(torch.hamming_window)
def _hamming_window(
    window_length: Any, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, *, dtype: Any = None
) -> Any:
    return _window(lambda position: alpha + beta * torch.cos(math.pi * position), window_length, periodic, dtype)


@_substitutes(torch.hann_window)
def _hann_window(window_length: Any, periodic: bool = True, *, dtype: Any = None) -> Any:
    return _hamming_window(window_length, periodic, 0.5, 0.5, dtype=dtype)


@_substitutes(torch.blackman_window)
def _blackman_window(window_length: Any, periodic: bool = True, *, dtype: Any = None) -> Any:
    def shape(position: Tensor) -> Tensor:
        return 0.42 + 0.5 * torch.cos(math.pi * position) + 0.08 * torch.cos(2 * math.pi * position)

    return _window(shape, window_length, periodic, dtype)


@_substitutes(torch.bartlett_window)
def _bartlett_window(window_length: Any, periodic: bool = True, *, dtype: Any = None) -> Any:
    return _window(lambda position: 1 - position.abs(), window_length, periodic, dtype)


@_substitutes(torch.kaiser_window)
def _kaiser_window(window_length: Any, periodic: bool = True, beta: float = 12.0, *, dtype: Any = None) -> Any:
    def shape(position: Tensor) -> Tensor:
        return torch.i0(beta * (1 - position**2).abs().sqrt()) / torch.i0(position.new_full((), beta))

    return _window(shape, window_length, periodic, dtype)


@_substitutes(torch.istft, Tensor.istft)
def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if not _is_dynamic(length):
        return NotImplemented
    hop = hop_length or n_fft // 4
    width = win_length or n_fft
    window = torch.ones(width, dtype=input.dtype.to_real()) if window is None else window
    window = functional.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    inverse = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(input.transpose(-1, -2), n=n_fft, norm="ortho" if normalized else "backward") * window
    start = n_fft // 2 if center else 0
    covered = n_fft + hop * (frames.shape[-2] - 1)

    def overlap_add(parts: Tensor, padding: float) -> Tensor:
        signal = torch.ops.aten.unfold_backward(parts, (*parts.shape[:-2], covered), parts.dim() - 2, n_fft, hop)
        # Padding by the whole length, and not by what is missing, leaves no condition on the sizes.
        return functional.pad(signal, (0, length), value=padding).narrow(-1, start, length)

    envelope = overlap_add((window**2).expand(frames.shape[-2:]), 1.0)
    torch.ops.aten._assert_async.msg(
        (envelope.abs() >= _LEAST_ENVELOPE).all(), "istft's windows leave a sample uncovered"
    )
    if return_complex:
        return torch.complex(overlap_add(frames.real, 0.0), overlap_add(frames.imag, 0.0)) / envelope
    return overlap_add(frames, 0.0) / envelope


def _per_axis(value: Any, count: int) -> list[Any]:
    """Return a pooling argument with one value for every axis."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * count if len(values) == 1 else values


def _global_pool(reduce: Callable[..., Tensor], rank: int, input: Tensor, kernel_size: Any, padding: Any) -> Any:
    """Turn a window that is as large as the input, as in `avg_pool2d(x, x.shape[2:])`, into a reduction."""
    kernel = _per_axis(kernel_size, rank)
    pairs = zip(kernel, input.shape[-rank:], strict=True)
    is_whole = all(statically_known_true(window == length) for window, length in pairs)
    if not _is_dynamic(*kernel) or not is_whole or any(_per_axis(padding, rank)):
        return NotImplemented
    return reduce(input, tuple(range(-rank, 0)), keepdim=True)


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    return NotImplemented if divisor_override else _global_pool(torch.mean, rank, input, kernel_size, padding)


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if return_indices:
        return NotImplemented
    if _is_dynamic(*_per_axis(kernel_size, rank)):
        is_dense = set(_per_axis(dilation, rank)) == {1}
        return _global_pool(torch.amax, rank, input, kernel_size, padding) if is_dense else NotImplemented
    if rank > 1 or not _is_dynamic(*input.shape):
        return NotImplemented
    # torch's kernel for one axis reads the input's sizes as plain numbers, and the one for two axes does not.
    pooled = torch.max_pool2d(
        input.unsqueeze(-2),
        (1, _per_axis(kernel_size, 1)[0]),
        (1, _per_axis(stride or kernel_size, 1)[0]),
        (0, _per_axis(padding, 1)[0]),
        (1, _per_axis(dilation, 1)[0]),
        ceil_mode,
    )
    return pooled.squeeze(-2)


for _rank in (1, 2, 3):
    _SUBSTITUTES[getattr(functional, f"avg_pool{_rank}d")] = partial(_avg_pool, _rank)
    for _module in (torch, functional):
        _SUBSTITUTES[getattr(_module, f"max_pool{_rank}d")] = partial(_max_pool, _rank)


@_substitutes(functional.one_hot)
def _one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    if not _is_dynamic(num_classes):
        return NotImplemented
    torch.ops.aten._assert_async.msg(((input >= 0) & (input < num_classes)).all(), "one_hot has no such class")
    return (input.unsqueeze(-1) == torch.arange(num_classes)).long()


@_substitutes(functional.affine_grid)
def _affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Any:
    if not _is_dynamic(*size):
        return NotImplemented

    def coordinates(length: Any) -> Any:
        from_centre = torch.arange(length, dtype=theta.dtype) * 2 - (length - 1)
        return from_centre / (torch.sym_max(length - 1, 1) if align_corners else length)

    axes = torch.meshgrid(*map(coordinates, size[2:]), indexing="ij")
    points = torch.stack([*reversed(axes), torch.ones_like(axes[0])], -1)
    return torch.einsum("...j,nij->n...i", points, theta)


@_substitutes(torch.kron, Tensor.kron)
def _kron(input: Tensor, other: Tensor) -> Any:
    if not _is_dynamic(*input.shape, *other.shape):
        return NotImplemented
    rank = max(input.dim(), other.dim())
    outer, inner = ((1,) * (rank - factor.dim()) + tuple(factor.shape) for factor in (input, other))
    left = input.reshape([length for size in outer for length in (size, 1)])
    right = other.reshape([length for size in inner for length in (1, size)])
    return (left * right).reshape([blocks * length for blocks, length in zip(outer, inner, strict=True)])
