"""Takes over a model's attention through transformers' attention interface, so that each row has its own sequence.

The model is first run once under a `Survey`, which notes what each call of attention needs. `CachedAttention` then
follows that plan, call by call.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from opcarve.tasks.shared.engine.kv_cache import CachedLayer, PagedCache, PageLayout, as_rows

_IMPLEMENTATION = "opcarve"
_KNOWN_TENSOR_OPTIONS = ("position_ids", "position_bias", "s_aux")


class UnbatchableError(Exception):
    """The model's attention cannot take rows of several sequences in this way. The text says why."""


@dataclass(frozen=True)
class _Mask:
    """This stands for a mask on its way through the model. It is never made, since rows have their own keys."""

    is_visible: Callable[..., Tensor]
    """transformers' function of the batch, the head, the query's position and the key's."""
    local_size: int | None


@dataclass(frozen=True)
class Call:
    """The arguments of one call of attention. The tensors are [batch, heads, tokens, size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    options: Mapping[str, Any]
    slopes: Tensor | None = None
    """The slopes of ALiBi, for which transformers' interface has no option."""


Attend = Callable[[Call], Tensor]
"""Returns the result of a call, as [rows, heads, value size]."""
_attend: ContextVar[Attend] = ContextVar("attend")


def _attention(_module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    batch, heads, tokens, _ = query.shape
    result = _attend.get()(Call(query, key, value, attention_mask, options))
    return result.view(batch, tokens, heads, value.shape[-1]), None


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size)


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)


@contextmanager
def implemented_as(implementation: str, model: Any) -> Iterator[None]:
    """Choose the model's implementation of attention within the block only. The same model is also the reference."""
    configs = [getattr(module, "config", None) for module in model.modules()]
    settings = [vars(config) for config in configs if isinstance(config, PreTrainedConfig)]
    name = "_attn_implementation_internal"
    earlier = [values.get(name) for values in settings]
    try:
        for values in settings:
            values[name] = implementation
        yield
    finally:
        for values, own in zip(settings, earlier, strict=True):
            values[name] = own


@contextmanager
def attending_with(attend: Attend, model: Any) -> Iterator[None]:
    """Send the model's calls of attention to `attend` within the block."""
    token = _attend.set(attend)
    try:
        with implemented_as(_IMPLEMENTATION, model):
            yield
    finally:
        _attend.reset(token)


@dataclass(frozen=True)
class Reach:
    """A reach says how far back a query sees: all the way, a sliding window, or to the start of its chunk."""

    window: int = 0
    is_chunked: bool = False

    def first_visible(self, positions: Tensor) -> Tensor:
        """Return the first position that each of these sees. One below zero counts as zero."""
        if not self.window:
            return torch.zeros_like(positions)
        return positions // self.window * self.window if self.is_chunked else positions - (self.window - 1)


def _reach_of(mask: Any, context_length: int) -> Reach:
    """Return the reach that gives the same keys as a mask, judged at the positions where reaches differ."""
    if mask is None:
        return Reach()
    if isinstance(mask, Reach):
        return mask
    if not isinstance(mask, _Mask):
        raise UnbatchableError("it makes a mask of its own")
    size = mask.local_size or 0
    probes = {0, 1, context_length // 2, context_length - 1, size - 1, size, size + 1, 2 * size + 1}
    queries = torch.tensor([position for position in probes if 0 <= position < context_length])[:, None]
    keys, first = torch.arange(context_length)[None], torch.zeros((1, 1), dtype=torch.int64)
    visible = mask.is_visible(first, first, queries, keys)
    for reach in (Reach(), Reach(size), Reach(size, is_chunked=True)):
        if ((reach.first_visible(queries) <= keys) & (keys <= queries)).eq(visible).all():
            return reach
    raise UnbatchableError("its mask is neither causal, a sliding window nor chunked")


@dataclass(frozen=True, kw_only=True)
class PlannedCall:
    """What the survey found of one call of attention."""

    layer: CachedLayer
    reach: Reach
    writes: bool
    """Whether the call brings new keys. Cross-attention does not, nor does a layer that shares an earlier one's."""


class Survey:
    """A survey plans each call of attention, and gives its keys a place in the layout."""

    def __init__(self, layout: PageLayout, context_length: int, *, keys_have_length: bool) -> None:
        """Only if `keys_have_length` can the model work out a bias for every key."""
        self.plan: list[PlannedCall] = []
        self._layout = layout
        self._context_length = context_length
        self._keys_have_length = keys_have_length
        self._known_keys: list[tuple[Tensor, Tensor, CachedLayer]] = []

    def note_keys(self, keys: Tensor, values: Tensor, layer: CachedLayer) -> None:
        """Note that a call which is handed these very tensors is to read a layer that is cached already."""
        self._known_keys.append((keys, values, layer))

    def __call__(self, call: Call) -> Tensor:
        for name, value in call.options.items():
            if torch.is_tensor(value) and name not in _KNOWN_TENSOR_OPTIONS:
                raise UnbatchableError(f"its attention also takes {name}")
        if call.options.get("position_bias") is not None and not self._keys_have_length:
            raise UnbatchableError("its attention has a bias for each key")
        known = (layer for keys, values, layer in self._known_keys if keys is call.key and values is call.value)
        layer = next(known, None)
        reach = Reach() if layer and layer.pool == "source" else _reach_of(call.mask, self._context_length)
        writes = layer is None
        if layer is None:
            layer = self._layout.add("window" if reach.window else "full", call.key, call.value)
            self.note_keys(call.key, call.value, layer)
        elif layer.pool == "window" and not reach.window:
            raise UnbatchableError("a layer sees further back than the one whose keys it shares")
        self.plan.append(PlannedCall(layer=layer, reach=reach, writes=writes))
        return torch.zeros(*as_rows(call.query).shape[:2], layer.value_size)


class CachedAttention:
    """This computes the calls of attention in one step, over the paged cache."""

    def __init__(self, plan: Sequence[PlannedCall], cache: PagedCache, inputs: Mapping[str, Tensor]) -> None:
        self._plan = iter(plan)
        self._cache = cache
        self._inputs = inputs
        self._firsts: dict[Reach, Tensor] = {}

    def __call__(self, call: Call) -> Tensor:
        planned, inputs = next(self._plan), self._inputs
        layer, reach = planned.layer, planned.reach
        if planned.writes:
            tokens = call.query.shape[2]  # Keys that have been given their whole length repeat the new one.
            self._cache.write(layer, as_rows(call.key[:, :, :tokens]), as_rows(call.value[:, :, :tokens]))
        if reach not in self._firsts:
            self._firsts[reach] = reach.first_visible(inputs["positions"])
        sequences, lasts = ("sources", "source_lasts") if layer.pool == "source" else ("sequences", "positions")
        scale = call.options.get("scaling")
        bias = call.options.get("position_bias")
        result: Tensor = torch.ops.opcarve.cached_attention(
            as_rows(call.query) * (layer.key_size**-0.5 if scale is None else float(scale)),
            self._cache.pool(layer.pool),
            self._cache.tables(layer.pool),
            inputs[sequences],
            self._firsts[reach],
            inputs[lasts],
            layer.offset,
            layer.kv_heads,
            layer.value_size,
            None if bias is None else as_rows(bias).transpose(0, 1),
            float(call.options.get("softcap") or 0),
            call.options.get("s_aux"),
            call.slopes,
        )
        return result
