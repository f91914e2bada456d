"""Rewrites of the random operators, each as a function of one draw of `random_bits`: 63 bits for every element.

The same functions give eager its numbers during verification, so their distributions have tests of their own.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from opcarve.common.torch_private.graphs import OpOverload, schema
from opcarve.native.lowering.registry import Function, aten, own_operator, rewrites

BITS_SOURCE: ContextVar[Callable[[Sequence[int]], Tensor]] = ContextVar("bits")
"""Where `random_bits` takes its result from in eager, if not from torch's generator."""

_BY_NAME: dict[str, Callable[..., Any]] = {}
_BIT_COUNT = 63
_LARGEST = 2**_BIT_COUNT - 1
_DOUBLE_FRACTION_BITS = 52
_ANGLE_BITS = 24
"""Of the bits for one normal number, this many give the angle, and the others the radius."""
_LAYOUT_OPTIONS = "layout", "pin_memory", "memory_format"


@own_operator("random_bits", like=lambda size: torch.empty(size, dtype=torch.int64), random=True)
def _in_eager(size: Sequence[int]) -> Tensor:
    source = BITS_SOURCE.get(None)
    return source(size) if source else torch.randint(_LARGEST, tuple(size))


RANDOM_BITS = torch.ops.opcarve.random_bits.default
torch.fx.node.has_side_effect(RANDOM_BITS)  # Draws are counted, so one that nothing reads must stay in the graph.


def _distribution(*names: str) -> Callable[[Function], Function]:
    """Declare the rewrite of some ATen operators. Of the arguments that describe the result, it takes only `dtype`."""

    def register(function: Function) -> Function:
        def rewritten(*args: Any, generator: Any = None, device: Any = None, **kwargs: Any) -> Any:
            if generator is not None or (device and device.type != "cpu"):
                return NotImplemented
            return function(*args, **{name: value for name, value in kwargs.items() if name not in _LAYOUT_OPTIONS})

        for name in names:
            rewrites(getattr(aten, name))(rewritten)
            _BY_NAME[name] = rewritten
        return function

    return register


def distribution_of(op: OpOverload) -> Callable[..., Any] | None:
    """Return the rewrite of any overload, in place or not. A call for which that gives NotImplemented is refused."""
    if op in (aten.bernoulli_.float, aten.bernoulli.float_out):  # The dispatcher leaves out a default argument.
        return lambda x, p=0.5, **others: _BY_NAME["bernoulli"](x, p, **others)
    name = schema(op).name.removeprefix("aten::")
    return _BY_NAME.get("normal_functional" if name == "normal_" else name.removesuffix("_"))


def _bits(size: Sequence[int]) -> Tensor:
    bits: Tensor = RANDOM_BITS(size)
    return bits


def _open_unit(size: Sequence[int]) -> Tensor:
    """Draw uniform float64s that lie strictly between 0 and 1."""
    fractions = (_bits(size) >> (_BIT_COUNT - _DOUBLE_FRACTION_BITS)).double() + 0.5
    return fractions * 2.0**-_DOUBLE_FRACTION_BITS


def _complex_or_real(dtype: torch.dtype | None, draw: Callable[[torch.dtype], Tensor], scale: float = 1) -> Tensor:
    """Draw once for a real dtype. For a complex one, draw once for each part and multiply by `scale`."""
    dtype = dtype or torch.get_default_dtype()
    return torch.complex(draw(dtype.to_real()), draw(dtype.to_real())) * scale if dtype.is_complex else draw(dtype)


@_distribution("rand")
def rand(size: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    def draw(real: torch.dtype) -> Tensor:
        # Only the digits that the dtype holds are kept, so that no number is rounded up to 1.
        digits = 1 - round(math.log2(torch.finfo(real).eps))
        return ((_bits(size) >> (_BIT_COUNT - digits)).double() * 2.0**-digits).to(real)

    return _complex_or_real(dtype, draw)


@_distribution("randn")
def randn(size: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    def draw(real: torch.dtype) -> Tensor:
        """Apply the Box-Muller transform to the two parts of one draw."""
        bits = _bits(size)
        unit = ((bits >> _ANGLE_BITS).double() + 0.5) * 2.0 ** (_ANGLE_BITS - _BIT_COUNT)
        radius = (-2 * unit.log()).sqrt()
        angle_count = 1 << _ANGLE_BITS
        angle = (bits & (angle_count - 1)).double() * (math.tau / angle_count)
        return (radius * angle.cos()).to(real)

    return _complex_or_real(dtype, draw, math.sqrt(0.5))


@_distribution("rand_like")
def rand_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return rand(x.shape, dtype or x.dtype)


@_distribution("randn_like")
def randn_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return randn(x.shape, dtype or x.dtype)


@_distribution("randint")
def randint(*limits_and_size: Any, dtype: torch.dtype | None = None) -> Any:
    *limits, size = limits_and_size
    low, high = limits if len(limits) == 2 else (0, *limits)
    if isinstance(low, int) and isinstance(high, int) and high - low > _LARGEST:
        return NotImplemented
    return (_bits(size) % (high - low) + low).to(dtype or torch.int64)


@_distribution("randint_like")
def randint_like(x: Tensor, *limits: Any, dtype: torch.dtype | None = None) -> Any:
    return randint(*limits, x.shape, dtype=dtype or x.dtype)


@_distribution("random")
def random_integers(x: Tensor, *limits: int | None) -> Any:
    return randint_like(x, *limits) if limits and None not in limits else NotImplemented


@_distribution("randperm")
def randperm(count: int, dtype: torch.dtype | None = None) -> Tensor:
    return _bits([count]).argsort(stable=True).to(dtype or torch.int64)


@_distribution("uniform")
def uniform(x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    return rand_like(x) * (high - low) + low


@_distribution("normal_functional")
def normal_like(x: Tensor, mean: float = 0, deviation: float = 1) -> Tensor:
    return randn_like(x) * deviation + mean


@_distribution("normal")
def normal(mean: Any, deviation: Any = 1.0, size: Sequence[int] = (), dtype: torch.dtype | None = None) -> Tensor:
    tensors = [parameter for parameter in (mean, deviation) if isinstance(parameter, Tensor)]
    if isinstance(deviation, Tensor):
        aten._assert_async.msg((deviation >= 0).all(), "a standard deviation is negative or NaN")
    shape = torch.broadcast_tensors(*tensors)[0].shape if tensors else size
    result: Tensor = randn(shape, tensors[0].dtype if tensors else dtype) * deviation + mean
    return result.to(tensors[0].dtype) if tensors else result


@_distribution("log_normal")
def log_normal(x: Tensor, mean: float = 1, deviation: float = 2) -> Tensor:
    return (randn(x.shape, torch.float64) * deviation + mean).exp().to(x.dtype)


@_distribution("exponential")
def exponential(x: Tensor, rate: float = 1) -> Tensor:
    return (-_open_unit(x.shape).log() / rate).to(x.dtype)


@_distribution("cauchy")
def cauchy(x: Tensor, median: float = 0, scale: float = 1) -> Tensor:
    return ((math.pi * (_open_unit(x.shape) - 0.5)).tan() * scale + median).to(x.dtype)


@_distribution("geometric")
def geometric(x: Tensor, probability: float) -> Tensor:
    return (_open_unit(x.shape).log() / math.log1p(-probability)).ceil().to(x.dtype)


@_distribution("bernoulli")
def bernoulli(x: Tensor, probability: Tensor | float | None = None) -> Tensor:
    probability = x if probability is None else probability
    if isinstance(probability, Tensor):
        aten._assert_async.msg(((probability >= 0) & (probability <= 1)).all(), "a probability is outside 0 to 1")
    return (_open_unit(x.shape) < probability).to(x.dtype)


@_distribution("native_dropout")
def dropout(x: Tensor, probability: float, training: bool | None) -> tuple[Tensor, Tensor]:
    if training is False or probability in (0, 1):
        kept = torch.full_like(x, training is False or probability == 0)
        return x * kept, kept.bool()
    kept = bernoulli(x, 1 - probability)
    return x * (kept / (1 - probability)), kept.bool()


@_distribution("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    wide = weights.double()
    valid = ((wide >= 0) & (wide < math.inf)).all() & (wide.sum(-1) > 0).all()
    aten._assert_async.msg(valid, "the probabilities hold a negative number, an infinity or NaN, or are all zero")
    if not replacement:  # This is the Gumbel top-k trick, without its logarithms.
        return (wide / exponential(wide)).topk(count).indices
    totals = wide.cumsum(-1)
    return torch.searchsorted(totals, _open_unit([*weights.shape[:-1], count]) * totals[..., -1:])
