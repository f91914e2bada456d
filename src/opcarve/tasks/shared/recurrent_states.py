"""The recurrent states of a model's layers, as columns of one table that has a slot for each sequence.

A step takes `states` [slots, floats], which it updates, and the slot of each row. A new sequence's slot is zeros. Rows
are taken in order, so a chunk of a prompt is many rows with one slot: see `recurrent_modules.py`. Where a model's
modules cannot be rewritten for that, each row is handed a copy of its slot, and no two rows may share one.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

from opcarve.errors import cause_of
from opcarve.tasks.shared.recurrences import NotScannable
from opcarve.tasks.shared.recurrent_modules import PROBE_SLOTS, ScanningModule, StateUsers, rewrite_modules, scanning

PROBE_ROWS = len(PROBE_SLOTS)
_ATTRIBUTES = "conv_states", "recurrent_states"
"""The attributes in which a layer of transformers keeps its recurrent states, each a dict by number."""


class StateKey(NamedTuple):
    """Where transformers' cache keeps a state."""

    layer: int
    attribute: str
    number: int


class _WatchedStates(dict[int, Tensor | None]):
    """A layer's states of one kind, which tell `users` when a module takes one."""

    def __init__(self, states: Mapping[int, Tensor | None], layer: int, attribute: str, users: StateUsers) -> None:
        super().__init__(states)
        self._layer, self._attribute, self._users = layer, attribute, users

    def __getitem__(self, number: int) -> Tensor | None:
        if (state := super().__getitem__(number)) is not None:
            self._users.note(StateKey(self._layer, self._attribute, number))
        return state


class RecurrentStates:
    """Knows the columns of each state, and hands the states to the model for a step."""

    def __init__(self, probed: DynamicCache) -> None:
        """`probed` is transformers' own cache after a run of one sequence."""
        layers = {
            number: layer for number, layer in enumerate(probed.layers) if isinstance(layer, LinearAttentionLayer)
        }
        self._layer_count = len(probed.layers)
        self._shapes = {
            StateKey(index, attribute, number): state.shape[1:]
            for index, layer in layers.items()
            for attribute in _ATTRIBUTES
            for number, state in getattr(layer, attribute).items()
            if state is not None
        }
        names = [
            name for name in vars(LinearAttentionLayer()) if name not in (*_ATTRIBUTES, "cumulative_length_linear")
        ]
        self._settings = {index: {name: getattr(layer, name) for name in names} for index, layer in layers.items()}
        sizes = [shape.numel() for shape in self._shapes.values()]
        self._starts = dict(zip(self._shapes, itertools.accumulate(sizes, initial=0), strict=False))
        self.floats = sum(sizes)
        """The width of the table. It is 0 for a model that keeps no recurrent state."""
        self._scanning: Sequence[ScanningModule] = ()
        self._users: StateUsers | None = None

    def _hand_over(self, layers: Sequence[Any], states: Mapping[StateKey, Tensor]) -> None:
        """Make layers look as the probed ones did after their run, but with these states and no others."""
        for index, settings in self._settings.items():
            attributes = vars(layers[index])
            attributes |= {name: copy.copy(value) for name, value in settings.items()}
            attributes["cumulative_length_linear"] = torch.ones((), dtype=torch.int64)
            for attribute in _ATTRIBUTES:
                numbers = range(settings["number_of_states"])
                own = {number: states.get(StateKey(index, attribute, number)) for number in numbers}
                attributes[attribute] = _WatchedStates(own, index, attribute, self._users) if self._users else own

    def _cache_of(self, states: Mapping[StateKey, Tensor]) -> DynamicCache:
        cache = DynamicCache()
        cache.layers = [object.__new__(LinearAttentionLayer) for _ in range(self._layer_count)]
        self._hand_over(cache.layers, states)
        return cache

    @contextmanager
    def _copied_by_row(self, layers: Sequence[Any], table: Tensor, slots: Tensor) -> Iterator[None]:
        columns = {key: table.narrow(1, self._starts[key], shape.numel()) for key, shape in self._shapes.items()}
        states = {key: columns[key].index_select(0, slots).unflatten(1, shape) for key, shape in self._shapes.items()}
        self._hand_over(layers, states)
        yield
        table[slots] = torch.cat([state.flatten(1) for state in states.values()], 1)

    @contextmanager
    def in_step(self, layers: Sequence[Any], table: Tensor, slots: Tensor) -> Iterator[None]:
        """Let one call of the model, whose cache has these layers, read and update the rows' slots.

        Where the probed cache had a `LinearAttentionLayer`, `layers` must too. Its attributes are set here.
        """
        if self._scanning:
            self._hand_over(layers, {})
            with scanning(self._scanning, self._starts, table, slots):
                yield
        else:
            with self._copied_by_row(layers, table, slots):
                yield

    @torch.no_grad()
    def allow_chunks(self, model: nn.Module, step: Callable[[Tensor, Tensor], Any], max_rows: int) -> str | None:
        """Let the rows of later steps share a slot, or return why they cannot.

        `step(table, slots)` runs `PROBE_ROWS` rows of different tokens through the model, inside `in_step`.
        """
        table, slots = torch.zeros(PROBE_ROWS, self.floats), torch.arange(PROBE_ROWS)
        self._users = users = StateUsers()
        try:
            with users.watching(model):
                step(table, slots)
        finally:
            self._users = None
        try:
            self._scanning = rewrite_modules(users.calls, self._shapes, self._cache_of, max_rows)
        except NotScannable as cause:
            return str(cause)
        try:
            step(table, slots)
        except Exception as error:  # Code outside those modules has looked at a state.
            self._scanning = ()
            return f"it fails when its rows take turns: {cause_of(error)}"
        return None
