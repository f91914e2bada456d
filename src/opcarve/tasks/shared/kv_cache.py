"""The KV cache: transformers' cache interface over buffers, which a build keeps as state and updates in place.

A model is run once with transformers' own cache, to see what each layer keeps. `KVCache` has buffers of those shapes.
For each call of the model it gives a `DynamicCache` whose layers read and write them, so that capture sees plain
writes to buffers. Keys and values are written in `_AttentionLayer.update`.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from opcarve.errors import InputError

_KNOWN_LAYER_NAMES = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)
_KNOWN_LAYERS = {getattr(cache_utils, name, None) for name in _KNOWN_LAYER_NAMES}
_RECURRENT_STATES = ("conv_states", "recurrent_states")
"""The attributes in which a layer of transformers keeps its recurrent states, each a dict by number."""


class _AttentionLayer(DynamicLayer):  # type: ignore[misc]
    """An attention layer's keys and values, [batch, heads, positions, head size], of which `length` are filled.

    A sliding window's layer keeps all positions too. The model's mask says which of them count, and the build reads
    no others.
    """

    def __init__(self, buffers: "LayerCache", length: int) -> None:
        self.buffers = buffers
        self.length = length
        self.is_initialized = True

    @property
    def keys(self) -> Tensor:
        return self.buffers.get_buffer("keys")[:, :, : self.length].float()

    @property
    def values(self) -> Tensor:
        return self.buffers.get_buffer("values")[:, :, : self.length].float()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Write the new tokens' keys and values into the KV cache, and return those of all tokens so far."""
        start = self.length
        self.length = start + keys.shape[2]
        self.buffers.get_buffer("keys")[:, :, start : self.length] = keys
        self.buffers.get_buffer("values")[:, :, start : self.length] = values
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length


class _HybridLayer(_AttentionLayer, LinearAttentionLayer):  # type: ignore[misc]
    """A layer that has attention beside a recurrent state."""


class LayerCache(nn.Module):
    """The buffers of one layer: its keys and values, its recurrent states, both or neither."""

    def __init__(self, probed: Any, capacity: int, dtype: torch.dtype) -> None:
        """`probed` is transformers' own layer after a run, and `capacity` the number of positions to make room for."""
        super().__init__()
        if type(probed) not in _KNOWN_LAYERS:
            raise InputError(
                f"the model's cache has a {type(probed).__name__}, and a build keeps only keys, values and recurrent "
                "states; build it without --task"
            )
        self.has_attention = getattr(probed, "keys", None) is not None
        if self.has_attention:
            for name in ("keys", "values"):
                batch, heads, _, head_size = getattr(probed, name).shape
                self.register_buffer(name, torch.zeros(batch, heads, capacity, head_size, dtype=dtype))
        self.recurrent_keys: list[tuple[str, int]] = []
        """For each recurrent state, the attribute of transformers' layer that has it, and its number there."""
        for attribute in _RECURRENT_STATES:
            for number, state in getattr(probed, attribute, {}).items():
                if state is not None:
                    self.recurrent_keys.append((attribute, number))
                    self.register_buffer(f"{attribute}_{number}", torch.zeros_like(state))
        self.probed_class = type(probed)
        self.attributes = {name: value for name, value in vars(probed).items() if name not in ("keys", "values")}
        self.is_sliding = getattr(probed, "is_sliding", False)

    def _layer_class(self) -> type:
        if not self.has_attention:
            return self.probed_class
        return _HybridLayer if self.recurrent_keys else _AttentionLayer

    def as_layer(self, length: int) -> Any:
        """Return a layer of transformers' kind over these buffers, for a call that follows `length` tokens."""
        layer: Any = object.__new__(self._layer_class())
        for name, value in self.attributes.items():
            if not torch.is_tensor(value):
                vars(layer)[name] = copy.copy(value)
        if self.has_attention:
            _AttentionLayer.__init__(layer, self, length)
            layer.is_sliding = self.is_sliding
        else:
            vars(layer).update(keys=None, values=None, cumulative_length_linear=None)
        if isinstance(layer, LinearAttentionLayer):
            layer.cumulative_length_linear = torch.full((), length)
        for attribute, number in self.recurrent_keys:
            state = self.get_buffer(f"{attribute}_{number}")
            state.masked_fill_(torch.full((), length) == 0, 0)  # Position 0 starts anew.
            getattr(layer, attribute)[number] = state
        return layer


class KVCache(nn.Module):
    """A KV cache holds the buffers of all of a model's layers, recurrent states included."""

    def __init__(self, probed: DynamicCache, capacity: int, dtype: torch.dtype) -> None:
        super().__init__()
        layers = [LayerCache(layer, capacity, dtype) for layer in probed.layers]
        self.layers = nn.ModuleList(layers)
        self.is_recurrent = any(layer.recurrent_keys for layer in layers)
        self.has_attention = any(layer.has_attention for layer in layers)

    def as_dynamic_cache(self, length: int) -> DynamicCache:
        """Return the cache to hand the model for one call, which follows `length` tokens."""
        cache = DynamicCache()
        cache.layers = [layer.as_layer(length) for layer in self.layers]  # type: ignore[operator]
        cache.layer_class_to_replicate = None
        return cache
