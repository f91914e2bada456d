"""Models that arrive quantised: PT2E's operators, fake quantisation, and the observers of quantisation-aware training.

All are rewritten to two operators, whose scales and zeros broadcast. Each keeps its original's order of arithmetic,
since the last bit decides between two levels.
"""

import math
from typing import Any

import torch
from torch import Tensor

from opcarve.common.torch_private.quantisation import decomposed_operators, qparams_per_token
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, result_of, shared
from opcarve.native.ir.quantization import MAX_CODE, Dequantize, Quantize, QuantParams
from opcarve.native.ir.steps import MatMul
from opcarve.native.ir.views import broadcast
from opcarve.native.lowering.registry import Result, aten, lowers, own_operator, replaces, rewrites

pt2e = decomposed_operators()

_OFFSETS = {torch.uint8: 0, torch.int8: 128}
"""What makes a level of each of the bytes."""


@own_operator("quantize", like=lambda x, _inverse, _zero, _low, _high, dtype: x.new_empty(x.shape, dtype=dtype))
def _quantize(x: Tensor, inverse: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    return ((x * inverse).round() + zero).nan_to_num(low).clamp(low, high).to(dtype).contiguous()


@own_operator("dequantize", like=lambda levels, _scale, _zero, dtype: levels.new_empty(levels.shape, dtype=dtype))
def _dequantize(levels: Tensor, scale: Tensor, zero: Tensor, dtype: torch.dtype) -> Tensor:
    return ((levels.to(scale.dtype) - zero.to(scale.dtype)) * scale).to(dtype).contiguous()


def _number(x: Buffer) -> float | None:
    return x.known.item() if x.known is not None and x.known.numel() == 1 else None


def _shifted(x: Buffer, offset: int, dtype: torch.dtype) -> Buffer:
    if not offset:
        return views.convert(x, dtype)
    return compute(x.shape, lambda *index: (x[index].to(torch.int32) + offset).to(dtype))


@lowers(torch.ops.opcarve.quantize.default)
def quantize(x: Buffer, inverse: Buffer, zero: Buffer, low: int, high: int, dtype: torch.dtype) -> Buffer:
    offset, factor, level = _OFFSETS.get(dtype, 0), _number(inverse), _number(zero)
    if factor is not None and 0 < factor < math.inf and level is not None:
        step = Quantize(x, float(factor), int(level) + offset, low + offset, high + offset)
    else:
        step = Quantize(x, inverse, _shifted(zero, offset, torch.int32), low + offset, high + offset)
    result = _shifted(result_of(step), -offset, dtype)
    if dtype in _OFFSETS:
        shared(("as levels", result), lambda: step.out)
    return result


@lowers(torch.ops.opcarve.dequantize.default)
def dequantize(stored: Buffer, scale: Buffer, zero: Buffer, *, out: Result) -> Buffer:
    offset, step, level = _OFFSETS.get(stored.dtype), _number(scale), _number(zero)
    is_plain = scale.dtype == out.dtype == torch.float32 and step is not None and 0 < step < math.inf
    if is_plain and step and offset is not None and level is not None and level + offset in range(MAX_CODE + 1):
        levels = shared(("as levels", stored), lambda: _shifted(stored, offset, torch.uint8))
        return result_of(Dequantize(levels, QuantParams(step, int(level) + offset)))
    return compute(
        out.shape,
        lambda *i: ((stored[i].to(scale.dtype) - broadcast(zero, i).to(scale.dtype)) * broadcast(scale, i)).to(
            out.dtype
        ),
    )


def _to_levels(x: Tensor, inverse: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(torch.promote_types(x.dtype, torch.float32), inverse.dtype)
    levels: Tensor = torch.ops.opcarve.quantize(x.to(wide), inverse.to(wide), zero, low, high, dtype)
    return levels


def _to_floats(levels: Tensor, scale: Tensor, zero: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    zero = torch.zeros((), dtype=torch.int32) if zero is None else zero
    floats: Tensor = torch.ops.opcarve.dequantize(levels, scale, zero, dtype or torch.float32)
    return floats


def _scalar(number: float | Tensor, dtype: torch.dtype) -> Tensor:
    return number.reshape(()).to(dtype) if isinstance(number, Tensor) else torch.full((), number, dtype=dtype)


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


@rewrites(pt2e.quantize_per_tensor.default, pt2e.quantize_per_tensor.tensor)
def quantize_per_tensor(x: Tensor, scale: Any, zero: Any, low: int, high: int, dtype: torch.dtype) -> Tensor:
    inverse = (1 / _scalar(scale, torch.float64)).float()
    return _to_levels(x, inverse, _scalar(zero, torch.int32), low, high, dtype)


@rewrites(pt2e.dequantize_per_tensor.default, pt2e.dequantize_per_tensor.tensor, pt2e.dequantize_per_tensor.tensor2)
def dequantize_per_tensor(levels: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: Any = None) -> Tensor:
    return _to_floats(levels, _scalar(scale, torch.float32), _scalar(zero, torch.int32), out_dtype)


@rewrites(pt2e.quantize_per_channel.default)
def quantize_per_channel(x: Tensor, scales: Tensor, zeros: Tensor, axis: int, *levels: Any) -> Tensor:
    return _to_levels(x, _along(1 / scales, axis, x), _along(zeros, axis, x), *levels)


@rewrites(pt2e.dequantize_per_channel.default)
def dequantize_per_channel(
    levels: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    zeros = None if zeros is None else _along(zeros, axis, levels)
    return _to_floats(levels, _along(scales, axis, levels), zeros, out_dtype)


def _rounded_after_the_zero(x: Tensor, scales: Tensor, zeros: Tensor, *levels: Any) -> Tensor:
    return _to_levels(x * (1 / scales) + zeros, _scalar(1, torch.float32), _scalar(0, torch.int32), *levels)


rewrites(pt2e.quantize_per_token.default)(_rounded_after_the_zero)


@rewrites(pt2e.dequantize_per_token.default)
def dequantize_per_token(
    levels: Tensor, scales: Tensor, zeros: Tensor, _low: int, _high: int, _dtype: Any, output_dtype: Any = None
) -> Tensor:
    return _to_floats(levels, scales, zeros, output_dtype)


@rewrites(pt2e.quantize_per_channel_group.default)
def quantize_in_groups(
    x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: torch.dtype, _size: int = 128
) -> Tensor:
    groups = x.reshape(scales.numel(), -1), scales.reshape(-1, 1), zeros.reshape(-1, 1)
    return _rounded_after_the_zero(*groups, low, high, dtype).reshape(x.shape)


@rewrites(pt2e.dequantize_per_channel_group.default)
def dequantize_in_groups(levels: Tensor, scales: Tensor, zeros: Tensor | None, *rest: Any, **named: Any) -> Tensor:
    dtype = rest[4] if len(rest) > 4 else named.get("output_dtype")  # After the range, the dtype and the group's size.
    zeros = None if zeros is None else zeros.reshape(-1, 1)
    return _to_floats(levels.reshape(scales.numel(), -1), scales.reshape(-1, 1), zeros, dtype).reshape(levels.shape)


@rewrites(pt2e.choose_qparams.tensor)
def affine_grid(x: Tensor, low: int, high: int, epsilon: float, _dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = x.amin().clamp(max=0).reshape(1), x.amax().clamp(min=0).reshape(1)
    scale = ((most - least) / float(high - low)).clamp(min=epsilon)
    return scale.double(), (low - (least / scale).round()).clamp(low, high).long()


@rewrites(pt2e.choose_qparams_symmetric.tensor)
def symmetric_grid(x: Tensor, low: int, high: int, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax().reshape(1) / ((high - low) / 2)).clamp(min=epsilon)
    return scale.double(), torch.full((1,), 128 if dtype == torch.uint8 else 0, dtype=torch.int64)


@rewrites(pt2e.choose_qparams_per_token.default)
def symmetric_grid_of_rows(x: Tensor, _dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1, keepdim=True)
    scales = (scales.float() if x.dtype == torch.float16 else scales).clamp(min=1e-5) / 127
    return scales, torch.zeros_like(scales)


@rewrites(pt2e.choose_qparams_per_token_asymmetric.default)
def affine_grid_of_rows(x: Tensor, dtype: torch.dtype) -> Any:
    return qparams_per_token(x, dtype)


def _fake(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> Tensor:
    fitting = (each for each in _OFFSETS if torch.iinfo(each).min <= low and high <= torch.iinfo(each).max)
    stored, scale = next(fitting, torch.int32), scale.float()
    if zero.is_floating_point():
        return _to_floats(_rounded_after_the_zero(x, scale, zero, low, high, stored), scale, zero, x.dtype)
    return _to_floats(_to_levels(x, 1 / scale, zero, low, high, stored), scale, zero, x.dtype)


@rewrites(aten.fake_quantize_per_tensor_affine.default, aten.fake_quantize_per_tensor_affine.tensor_qparams)
def fake_per_tensor(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> Tensor:
    return _fake(x, _scalar(scale, torch.float32), _scalar(zero, torch.int32), low, high)


@rewrites(aten.fake_quantize_per_channel_affine.default, pt2e.fake_quant_per_channel.default)
def fake_per_channel(x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int) -> Tensor:
    return _fake(x, _along(scales, axis, x), _along(zeros, axis, x), low, high)


@own_operator("observed_grid", like=lambda buffers, *_: (torch.empty_like(buffers[4]), torch.empty_like(buffers[5])))
def _observed_grid(
    buffers: list[Tensor], low: int, high: int, per_channel: bool, symmetric: bool
) -> tuple[Tensor, Tensor]:
    """The scales and zeros that an observer's range gives. It has no lowering, and is computed while building."""
    is_observing, *_, scales, zeros = own = [each.clone() for each in buffers]
    if is_observing.any():
        raise ValueError(
            "its observer is on, so each call would change the scales; "
            "call model.apply(torch.ao.quantization.disable_observer) first"
        )
    aten.fused_moving_avg_obs_fake_quant(torch.zeros(len(scales), 1), *own, 0, low, high, 0, per_channel, symmetric)
    return scales, zeros


@own_operator("if_enabled", like=lambda _switch, then, _otherwise: torch.empty_like(then))
def _if_enabled(switch: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return (then if switch.any() else otherwise).clone()


@lowers(torch.ops.opcarve.if_enabled.default)
def if_enabled(switch: Buffer, then: Buffer, otherwise: Buffer) -> Buffer:
    if switch.known is None:
        raise Unsupported("the model switches its fake quantisation while it runs")
    return then if switch.known.any() else otherwise


@replaces(aten.fused_moving_avg_obs_fake_quant.default)
def fake_with_an_observer(x: Tensor, *arguments: Any) -> Tensor:
    buffers, (_averaging, low, high, axis, per_channel, symmetric, *_) = arguments[:6], (*arguments[6:], False, False)
    scales, zeros = torch.ops.opcarve.observed_grid(list(buffers), low, high, per_channel, symmetric)
    if per_channel:
        rounded = fake_per_channel(x, scales, zeros, axis, low, high)
    else:
        rounded = fake_per_tensor(x, scales, zeros, low, high)
    result: Tensor = torch.ops.opcarve.if_enabled(buffers[1], rounded, x)
    return result


@lowers(aten._int_mm.default)
def integer_product(a: Buffer, b: Buffer) -> Buffer:
    return result_of(MatMul(views.convert(a, torch.int32), views.convert(b, torch.int32), ()))
