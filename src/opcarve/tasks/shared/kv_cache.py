"""transformers' cache interface over buffers, which a build keeps as state and updates in place.

A model is run once with transformers' own cache, to see what each layer keeps. `Store` has buffers of those shapes,
and for each call gives a cache whose layers read and write them.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from opcarve.errors import InputError

_ATTENTION = ("DynamicLayer", "DynamicSlidingWindowLayer")
_HYBRID = ("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer")
_KNOWN = {getattr(cache_utils, name, None) for name in (*_ATTENTION, *_HYBRID, "LinearAttentionLayer", "DummyLayer")}
_RECURRENT_STATES = ("conv_states", "recurrent_states")


class _AttentionLayer(DynamicLayer):  # type: ignore[misc]
    """Keys and values by position, of which `length` are filled.

    A sliding window's layer keeps all positions too. The model's mask says which of them count, and the build reads
    no others.
    """

    def __init__(self, store: "LayerStore", length: int) -> None:
        self.store, self.length, self.is_initialized = store, length, True

    @property
    def keys(self) -> Tensor:
        return self.store.get_buffer("keys")[:, :, : self.length].float()

    @property
    def values(self) -> Tensor:
        return self.store.get_buffer("values")[:, :, : self.length].float()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + keys.shape[2]
        self.store.get_buffer("keys")[:, :, start : self.length] = keys
        self.store.get_buffer("values")[:, :, start : self.length] = values
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length


class _HybridLayer(_AttentionLayer, LinearAttentionLayer):  # type: ignore[misc]
    """Attention beside a recurrent state."""


class LayerStore(nn.Module):
    def __init__(self, seen: Any, capacity: int, dtype: torch.dtype) -> None:
        """`seen` is transformers' layer after a run."""
        super().__init__()
        if type(seen) not in _KNOWN:
            raise InputError(
                f"the model's cache has a {type(seen).__name__}, and a build keeps only keys, values and recurrent "
                "states; build it without --task"
            )
        self.attends = getattr(seen, "keys", None) is not None
        for name in ("keys", "values") if self.attends else ():
            batch, heads, _, width = getattr(seen, name).shape
            self.register_buffer(name, torch.zeros(batch, heads, capacity, width, dtype=dtype))
        self.recurrent = [
            (kind, number)
            for kind in _RECURRENT_STATES
            for number, state in getattr(seen, kind, {}).items()
            if state is not None
        ]
        for kind, number in self.recurrent:
            self.register_buffer(f"{kind}_{number}", torch.zeros_like(getattr(seen, kind)[number]))
        self.kind = type(seen)
        self.settings = {name: value for name, value in vars(seen).items() if name not in ("keys", "values")}
        self.is_sliding = getattr(seen, "is_sliding", False)

    def layer(self, length: int) -> Any:
        """A layer for one call, which follows `length` tokens."""
        kind = (_HybridLayer if self.recurrent else _AttentionLayer) if self.attends else self.kind
        layer: Any = object.__new__(kind)
        vars(layer).update(
            {name: copy.copy(value) for name, value in self.settings.items() if not torch.is_tensor(value)}
        )
        if self.attends:
            _AttentionLayer.__init__(layer, self, length)
            layer.is_sliding = self.is_sliding
        else:
            vars(layer).update(keys=None, values=None, cumulative_length_linear=None)
        if isinstance(layer, LinearAttentionLayer):
            layer.cumulative_length_linear = torch.full((), length)
        for states, number in self.recurrent:
            state = self.get_buffer(f"{states}_{number}")
            state.masked_fill_(torch.full((), length) == 0, 0)  # Position 0 starts anew.
            getattr(layer, states)[number] = state
        return layer


class Store(nn.Module):
    def __init__(self, seen: DynamicCache, capacity: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers = nn.ModuleList(LayerStore(layer, capacity, dtype) for layer in seen.layers)
        self.is_recurrent = any(layer.recurrent for layer in self.layers)

    def cache(self, length: int) -> DynamicCache:
        cache = DynamicCache()
        cache.layers = [store.layer(length) for store in self.layers]  # type: ignore[operator]
        cache.layer_class_to_replicate = None
        return cache
