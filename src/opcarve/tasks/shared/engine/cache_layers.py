"""The cache object that transformers' model is handed for one step. It keeps nothing itself.

The model is run once with transformers' own cache, to see what each layer keeps. For each step it then gets a
`DynamicCache` with layers of the same kinds, which pass keys and values on, and hold the rows' recurrent states.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from opcarve.errors import InputError

_KNOWN_LAYER_NAMES = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)
_KNOWN_LAYERS = {getattr(cache_utils, name, None) for name in _KNOWN_LAYER_NAMES}

Update = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a layer's number and its new keys and values, and returns those that the model is to attend to."""


def require_known_layers(probed: DynamicCache) -> None:
    """Refuse a cache that holds anything but keys, values and recurrent states."""
    for layer in probed.layers:
        if type(layer) not in _KNOWN_LAYERS:
            raise InputError(
                f"the model's cache has a {type(layer).__name__}, and a build keeps only keys, values and recurrent "
                "states; build it without --task"
            )


def has_attention(probed_layer: Any) -> bool:
    return getattr(probed_layer, "keys", None) is not None


class _AttentionLayer(DynamicLayer):  # type: ignore[misc]
    """An attention layer that follows `length` tokens: a number, or a tensor with one for each row."""

    is_initialized = True
    keys = values = None
    number: int
    length: Any
    on_update: Update

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.length = self.length + keys.shape[2]
        self.keys, self.values = result = self.on_update(self.number, keys, values)
        return result

    def get_seq_length(self) -> Any:
        return self.length


class _HybridLayer(_AttentionLayer, LinearAttentionLayer):  # type: ignore[misc]
    """A layer that has attention beside a recurrent state."""


def _layer_like(probed: Any, number: int, length: Any, on_update: Update) -> Any:
    is_recurrent = isinstance(probed, LinearAttentionLayer)
    layer_class = type(probed)
    if has_attention(probed):
        layer_class = _HybridLayer if is_recurrent else _AttentionLayer
    layer: Any = object.__new__(layer_class)
    for name, value in vars(probed).items():
        vars(layer)[name] = None if torch.is_tensor(value) else copy.copy(value)
    if has_attention(probed):
        vars(layer).update(number=number, length=length, on_update=on_update)
        layer.keys = layer.values = torch.empty(0)  # A model may ask for their size before it has updated them.
        layer.is_sliding = getattr(probed, "is_sliding", False)
    if is_recurrent:
        layer.cumulative_length_linear = length.clone() if torch.is_tensor(length) else torch.full((), length)
    return layer


def _cache_of(layers: list[Any]) -> DynamicCache:
    cache = DynamicCache()
    cache.layers = layers
    cache.layer_class_to_replicate = None
    return cache


def cache_like(probed: DynamicCache, length: Any, on_update: Update) -> DynamicCache:
    """Return a cache with the layers of `probed`, for a call that follows `length` tokens."""
    return _cache_of([_layer_like(layer, number, length, on_update) for number, layer in enumerate(probed.layers)])


def filled_cache(keys_and_values: Sequence[tuple[Tensor, Tensor]]) -> DynamicCache:
    """Return a cache of cross-attention, which the model only reads."""
    layers = []
    for keys, values in keys_and_values:
        layer: Any = _AttentionLayer()
        layers.append(layer)
        vars(layer).update(keys=keys, values=values, length=keys.shape[2], is_initialized=True)
    return _cache_of(layers)
