"""The states of recurrent layers. A sequence has one slot in the input `state_pool`, with all of them side by side."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

_ATTRIBUTES = ("conv_states", "recurrent_states")
"""The attributes in which a layer of transformers keeps its recurrent states, each a dict by number."""
_ALIGNMENT = 16
"""Each state starts on a cache line, which is this many floats."""


@dataclass(frozen=True, kw_only=True)
class _State:
    """One recurrent state: where transformers' cache has it, and where it lies in a slot."""

    layer: int
    attribute: str
    number: int
    shape: torch.Size
    offset: int

    @property
    def columns(self) -> slice:
        return slice(self.offset, self.offset + self.shape.numel())


class RecurrentStates:
    """This lays out a model's recurrent states, if it has any, and hands them to the model in each step."""

    def __init__(self, probed: DynamicCache) -> None:
        self._states: list[_State] = []
        self.slot_floats = 0
        for index, layer in enumerate(probed.layers):
            for attribute in _ATTRIBUTES:
                for number, value in getattr(layer, attribute, {}).items():
                    if value is not None:
                        place = {"layer": index, "attribute": attribute, "number": number}
                        self._states.append(_State(**place, shape=value.shape[1:], offset=self.slot_floats))
                        self.slot_floats += -(-value.numel() // _ALIGNMENT) * _ALIGNMENT

    @contextmanager
    def lent_to(self, cache: DynamicCache, pool: Tensor, slots: Tensor) -> Iterator[None]:
        """Give the cache each row's states for the block, and then store them. A sequence may have one row."""
        for state in self._states:
            rows = pool[:, state.columns][slots].unflatten(1, state.shape)
            getattr(cache.layers[state.layer], state.attribute)[state.number] = rows
        yield
        for state in self._states:
            rows = getattr(cache.layers[state.layer], state.attribute)[state.number]
            pool[:, state.columns][slots] = rows.flatten(1)
