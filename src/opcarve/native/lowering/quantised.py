"""Lower models that arrive quantised: PT2E's operators, fake quantisation, and quantisation-aware training's observers.

All are rewritten to two operators, `quantize` and `dequantize`, whose scales and zero points broadcast. Each rewrite
keeps its original's order of arithmetic, since the last bit can decide between two codes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from opcarve.common.torch_private.quantisation import decomposed_operators, qparams_per_token
from opcarve.native.ir import views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, result_of, shared
from opcarve.native.ir.index import Index
from opcarve.native.ir.quantization import MAX_CODE, Dequantize, Quantize, QuantParams
from opcarve.native.ir.steps import MatMul
from opcarve.native.ir.values import Value
from opcarve.native.ir.views import broadcast
from opcarve.native.lowering.registry import Result, aten, lowers, own_operator, replaces, rewrites

pt2e = decomposed_operators()

_CODE_OFFSETS = {torch.uint8: 0, torch.int8: 128}
"""What to add to a value of each 8-bit dtype to get one of the IR's codes, which are unsigned."""
_MIN_PER_TOKEN_RANGE = 1e-5


@own_operator("quantize", like=lambda x, _scale, _zero_point, _low, _high, dtype: x.new_empty(x.shape, dtype=dtype))
def _quantize(x: Tensor, inverse_scale: Tensor, zero_point: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    return ((x * inverse_scale).round() + zero_point).nan_to_num(low).clamp(low, high).to(dtype).contiguous()


@own_operator("dequantize", like=lambda codes, _scale, _zero_point, dtype: codes.new_empty(codes.shape, dtype=dtype))
def _dequantize(codes: Tensor, scale: Tensor, zero_point: Tensor, dtype: torch.dtype) -> Tensor:
    return ((codes.to(scale.dtype) - zero_point.to(scale.dtype)) * scale).to(dtype).contiguous()


def _known_numbers(scale: Buffer, zero_point: Buffer) -> tuple[float, float] | None:
    """Return a scale and a zero point if each is one known number, and the scale is positive and finite."""
    if scale.known is None or zero_point.known is None or scale.known.numel() != 1 or zero_point.known.numel() != 1:
        return None
    return (scale.known.item(), zero_point.known.item()) if 0 < scale.known.item() < math.inf else None


def _shifted(x: Buffer, offset: int, dtype: torch.dtype) -> Buffer:
    if not offset:
        return views.convert(x, dtype)
    return compute(x.shape, lambda *index: (x[index].to(torch.int32) + offset).to(dtype))


@lowers(torch.ops.opcarve.quantize.default)
def quantize(x: Buffer, inverse_scale: Buffer, zero_point: Buffer, low: int, high: int, dtype: torch.dtype) -> Buffer:
    offset = _CODE_OFFSETS.get(dtype, 0)
    if numbers := _known_numbers(inverse_scale, zero_point):
        known_inverse, known_zero_point = numbers
        step = Quantize(x, float(known_inverse), int(known_zero_point) + offset, low + offset, high + offset)
    else:
        step = Quantize(x, inverse_scale, _shifted(zero_point, offset, torch.int32), low + offset, high + offset)
    result = _shifted(result_of(step), -offset, dtype)
    if dtype in _CODE_OFFSETS:
        # A `dequantize` of the result then reads the codes themselves, so that passes see the two steps as a pair.
        shared(("codes", result), lambda: step.out)
    return result


@lowers(torch.ops.opcarve.dequantize.default)
def dequantize(stored: Buffer, scale: Buffer, zero_point: Buffer, *, out: Result) -> Buffer:
    """Per-tensor parameters on 8-bit values give a `Dequantize`, which int8 kernels can absorb. Others give a loop."""
    numbers = _known_numbers(scale, zero_point)
    if numbers and stored.dtype in _CODE_OFFSETS and scale.dtype == out.dtype == torch.float32:
        known_scale, known_zero_point = numbers
        offset = _CODE_OFFSETS[stored.dtype]
        if known_zero_point + offset in range(MAX_CODE + 1):
            codes = shared(("codes", stored), lambda: _shifted(stored, offset, torch.uint8))
            return result_of(Dequantize(codes, QuantParams(known_scale, int(known_zero_point) + offset)))

    def element(*index: Index) -> Value:
        centred = stored[index].to(scale.dtype) - broadcast(zero_point, index).to(scale.dtype)
        return (centred * broadcast(scale, index)).to(out.dtype)

    return compute(out.shape, element)


def _to_codes(x: Tensor, inverse_scale: Tensor, zero_point: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(torch.promote_types(x.dtype, torch.float32), inverse_scale.dtype)
    codes: Tensor = torch.ops.opcarve.quantize(x.to(wide), inverse_scale.to(wide), zero_point, low, high, dtype)
    return codes


def _to_floats(codes: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    zero_point = torch.zeros((), dtype=torch.int32) if zero_point is None else zero_point
    floats: Tensor = torch.ops.opcarve.dequantize(codes, scale, zero_point, dtype or torch.float32)
    return floats


def _scalar(number: float | Tensor, dtype: torch.dtype) -> Tensor:
    return number.reshape(()).to(dtype) if isinstance(number, Tensor) else torch.full((), number, dtype=dtype)


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    """Reshape a vector so that it broadcasts along one axis of `x`."""
    later_axes = x.dim() - 1 - axis % x.dim()
    return values.reshape(-1, *[1] * later_axes)


@rewrites(pt2e.quantize_per_tensor.default, pt2e.quantize_per_tensor.tensor)
def quantize_per_tensor(x: Tensor, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Tensor:
    inverse_scale = (1 / _scalar(scale, torch.float64)).float()
    return _to_codes(x, inverse_scale, _scalar(zero_point, torch.int32), low, high, dtype)


@rewrites(pt2e.dequantize_per_tensor.default, pt2e.dequantize_per_tensor.tensor, pt2e.dequantize_per_tensor.tensor2)
def dequantize_per_tensor(codes: Tensor, scale: Any, zero_point: Any, *_: Any, out_dtype: Any = None) -> Tensor:
    return _to_floats(codes, _scalar(scale, torch.float32), _scalar(zero_point, torch.int32), out_dtype)


@rewrites(pt2e.quantize_per_channel.default)
def quantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    return _to_codes(x, _along(1 / scales, axis, x), _along(zero_points, axis, x), low, high, dtype)


@rewrites(pt2e.dequantize_per_channel.default)
def dequantize_per_channel(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    zero_points = None if zero_points is None else _along(zero_points, axis, codes)
    return _to_floats(codes, _along(scales, axis, codes), zero_points, out_dtype)


@rewrites(pt2e.quantize_per_token.default)
def quantize_adding_first(
    x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    """Add the zero points before rounding, where the other operators add them after."""
    return _to_codes(
        x * (1 / scales) + zero_points, _scalar(1, torch.float32), _scalar(0, torch.int32), low, high, dtype
    )


@rewrites(pt2e.dequantize_per_token.default)
def dequantize_per_token(
    codes: Tensor, scales: Tensor, zero_points: Tensor, _low: int, _high: int, _dtype: Any, output_dtype: Any = None
) -> Tensor:
    return _to_floats(codes, scales, zero_points, output_dtype)


@rewrites(pt2e.quantize_per_channel_group.default)
def quantize_in_groups(
    x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: torch.dtype, _group_size: int = 128
) -> Tensor:
    groups = x.reshape(scales.numel(), -1)
    codes = quantize_adding_first(groups, scales.reshape(-1, 1), zero_points.reshape(-1, 1), low, high, dtype)
    return codes.reshape(x.shape)


@rewrites(pt2e.dequantize_per_channel_group.default)
def dequantize_in_groups(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    _low: int,
    _high: int,
    _dtype: torch.dtype,
    _group_size: int = 128,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    zero_points = None if zero_points is None else zero_points.reshape(-1, 1)
    groups = codes.reshape(scales.numel(), -1)
    return _to_floats(groups, scales.reshape(-1, 1), zero_points, output_dtype).reshape(codes.shape)


@rewrites(pt2e.choose_qparams.tensor)
def affine_qparams(x: Tensor, low: int, high: int, epsilon: float, _dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    smallest = x.amin().clamp(max=0).reshape(1)
    largest = x.amax().clamp(min=0).reshape(1)
    scale = ((largest - smallest) / float(high - low)).clamp(min=epsilon)
    return scale.double(), (low - (smallest / scale).round()).clamp(low, high).long()


@rewrites(pt2e.choose_qparams_symmetric.tensor)
def symmetric_qparams(x: Tensor, low: int, high: int, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax().reshape(1) / ((high - low) / 2)).clamp(min=epsilon)
    return scale.double(), torch.full((1,), 128 if dtype == torch.uint8 else 0, dtype=torch.int64)


@rewrites(pt2e.choose_qparams_per_token.default)
def symmetric_qparams_per_token(x: Tensor, _dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    ranges = x.abs().amax(-1, keepdim=True)
    if x.dtype == torch.float16:
        ranges = ranges.float()
    scales = ranges.clamp(min=_MIN_PER_TOKEN_RANGE) / torch.iinfo(torch.int8).max
    return scales, torch.zeros_like(scales)


@rewrites(pt2e.choose_qparams_per_token_asymmetric.default)
def affine_qparams_of_rows(x: Tensor, dtype: torch.dtype) -> Any:
    return qparams_per_token(x, dtype)


def _fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    """Quantise and dequantise, through an 8-bit dtype if one holds the range."""
    fitting = (dtype for dtype in _CODE_OFFSETS if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)
    dtype = next(fitting, torch.int32)
    scale = scale.float()
    if zero_point.is_floating_point():
        codes = quantize_adding_first(x, scale, zero_point, low, high, dtype)
    else:
        codes = _to_codes(x, 1 / scale, zero_point, low, high, dtype)
    return _to_floats(codes, scale, zero_point, x.dtype)


@rewrites(aten.fake_quantize_per_tensor_affine.default, aten.fake_quantize_per_tensor_affine.tensor_qparams)
def fake_quantize_per_tensor(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Tensor:
    return _fake_quantize(x, _scalar(scale, torch.float32), _scalar(zero_point, torch.int32), low, high)


@rewrites(aten.fake_quantize_per_channel_affine.default, pt2e.fake_quant_per_channel.default)
def fake_quantize_per_channel(x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int) -> Tensor:
    return _fake_quantize(x, _along(scales, axis, x), _along(zero_points, axis, x), low, high)


def _empty_qparams(buffers: list[Tensor], *_options: Any) -> tuple[Tensor, Tensor]:
    *_, scales, zero_points = buffers
    return torch.empty_like(scales), torch.empty_like(zero_points)


@own_operator("observed_qparams", like=_empty_qparams)
def _observed_qparams(
    buffers: list[Tensor], low: int, high: int, per_channel: bool, symmetric: bool
) -> tuple[Tensor, Tensor]:
    """Return the scales and zero points that an observer's range gives. This is always folded while building."""
    copies = [buffer.clone() for buffer in buffers]
    is_observing, *_, scales, zero_points = copies
    if is_observing.any():
        raise ValueError(
            "its observer is on, so each call would change the scales; "
            "call model.apply(torch.ao.quantization.disable_observer) first"
        )
    # The operator writes the parameters into the last two buffers, whatever its input is.
    aten.fused_moving_avg_obs_fake_quant(torch.zeros(len(scales), 1), *copies, 0, low, high, 0, per_channel, symmetric)
    return scales, zero_points


@own_operator("if_enabled", like=lambda _switch, then, _otherwise: torch.empty_like(then))
def _if_enabled(switch: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return (then if switch.any() else otherwise).clone()


@lowers(torch.ops.opcarve.if_enabled.default)
def if_enabled(switch: Buffer, then: Buffer, otherwise: Buffer) -> Buffer:
    """Choose while building, where the switch's value is known, as it is not while tracing."""
    if switch.known is None:
        raise Unsupported("the model switches its fake quantisation while it runs")
    return then if switch.known.any() else otherwise


@replaces(aten.fused_moving_avg_obs_fake_quant.default)
def fake_quantize_with_observer(
    x: Tensor,
    is_observing: Tensor,
    is_enabled: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    _averaging: float,
    low: int,
    high: int,
    axis: int,
    per_channel: bool = False,
    symmetric: bool = False,
) -> Tensor:
    buffers = [is_observing, is_enabled, running_min, running_max, scales, zero_points]
    scales, zero_points = torch.ops.opcarve.observed_qparams(buffers, low, high, per_channel, symmetric)
    if per_channel:
        quantised = fake_quantize_per_channel(x, scales, zero_points, axis, low, high)
    else:
        quantised = fake_quantize_per_tensor(x, scales, zero_points, low, high)
    result: Tensor = torch.ops.opcarve.if_enabled(is_enabled, quantised, x)
    return result


@lowers(aten._int_mm.default)
def integer_product(a: Buffer, b: Buffer) -> Buffer:
    return result_of(MatMul(views.convert(a, torch.int32), views.convert(b, torch.int32), ()))
