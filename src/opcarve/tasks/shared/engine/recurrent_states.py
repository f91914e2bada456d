"""The states of recurrent layers. A sequence has one slot in the input `state_pool`, with all of them side by side.

A step's rows are taken in order, and each reads and updates its slot, so a chunk of a prompt is many rows with one
slot. `recurrent_modules.py` rewrites the model's modules for that. Where it cannot, each row is handed a copy of its
slot, and a sequence may have only one row in a step.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from opcarve.errors import cause_of
from opcarve.tasks.shared.engine.cache_layers import cache_like
from opcarve.tasks.shared.engine.recurrences import NotScannable
from opcarve.tasks.shared.engine.recurrent_modules import (
    PROBE_SLOTS,
    ScanningModule,
    StateUsers,
    rewrite_modules,
    scanning,
)

_ATTRIBUTES = ("conv_states", "recurrent_states")
"""The attributes in which a layer of transformers keeps its recurrent states, each a dict by number."""


class _StateKey(NamedTuple):
    """Where transformers' cache keeps a state."""

    layer: int
    attribute: str
    number: int

    def states_in(self, cache: DynamicCache) -> dict[int, Any]:
        states: dict[int, Any] = getattr(cache.layers[self.layer], self.attribute)
        return states


class _WatchedStates(dict[int, Any]):
    """A layer's states of one kind, which tell `users` when a module takes one."""

    def __init__(self, states: Mapping[int, Any], key: _StateKey, users: StateUsers) -> None:
        super().__init__(states)
        self._key, self._users = key, users

    def __getitem__(self, number: int) -> Any:
        if (state := super().__getitem__(number)) is not None:
            self._users.note(self._key._replace(number=number))
        return state


def _refuse_keys(*_: Any) -> NoReturn:
    raise NotScannable("it keeps keys and values too")


class RecurrentStates:
    """This lays out a model's recurrent states, if it has any, and hands them to the model in each step."""

    def __init__(self, probed: DynamicCache) -> None:
        self._probed = probed
        self._shapes = {
            _StateKey(index, attribute, number): state.shape[1:]
            for index, layer in enumerate(probed.layers)
            for attribute in _ATTRIBUTES
            for number, state in getattr(layer, attribute, {}).items()
            if state is not None
        }
        sizes = [shape.numel() for shape in self._shapes.values()]
        self._starts = dict(zip(self._shapes, itertools.accumulate(sizes, initial=0), strict=False))
        self.slot_floats = sum(sizes)
        self._scanning: Sequence[ScanningModule] = ()
        self._users: StateUsers | None = None

    @property
    def takes_chunks(self) -> bool:
        """Whether a sequence may have several rows in a step."""
        return not self._shapes or bool(self._scanning)

    def _hand_over(self, cache: DynamicCache, states: Mapping[_StateKey, Tensor]) -> DynamicCache:
        """Give a cache these states, and no others."""
        for key in self._shapes:
            key.states_in(cache)[key.number] = states.get(key)
            if self._users:
                setattr(cache.layers[key.layer], key.attribute, _WatchedStates(key.states_in(cache), key, self._users))
        return cache

    def _cache_of(self, states: Mapping[_StateKey, Tensor]) -> DynamicCache:
        return self._hand_over(cache_like(self._probed, 1, _refuse_keys), states)

    @contextmanager
    def _copied_by_row(self, cache: DynamicCache, pool: Tensor, slots: Tensor) -> Iterator[None]:
        copies = {
            key: pool.narrow(1, self._starts[key], shape.numel()).index_select(0, slots).view(-1, *shape)
            for key, shape in self._shapes.items()
        }
        self._hand_over(cache, copies)
        yield
        new_states = torch.cat([key.states_in(cache).pop(key.number).flatten(1) for key in self._shapes], 1)
        # Verification does give rows the same slot. They all write the last one's state, so no order of writes counts.
        last_rows = ((slots[:, None] == slots) * torch.arange(slots.shape[0])).amax(1)
        pool[slots] = new_states[last_rows]

    def lent_to(self, cache: DynamicCache, pool: Tensor, slots: Tensor) -> AbstractContextManager[None]:
        """Let one call of the model, which is made in the block with this cache, read and update the rows' slots."""
        if not self._scanning:
            return self._copied_by_row(cache, pool, slots)
        self._hand_over(cache, {})
        return scanning(self._scanning, self._starts, pool, slots)

    @torch.no_grad()
    def allow_chunks(
        self, model: nn.Module, step: Callable[[int], object], trial: Callable[[], object], max_rows: int
    ) -> str | None:
        """Let the rows of later steps share a slot, or return why they cannot.

        `step(rows)` runs one step, with a token of so many sequences. `trial()` runs steps with chunks, and raises
        unless they give the model's own answers.
        """
        self._users = users = StateUsers()
        try:
            with users.watching(model):
                step(len(PROBE_SLOTS))
        finally:
            self._users = None
        try:
            self._scanning = rewrite_modules(users.calls, self._shapes, self._cache_of, max_rows)
            trial()
        except Exception as error:  # The model's own code, or torch's tracing of it, may raise anything.
            self._scanning = ()
            return str(error) if isinstance(error, NotScannable) else f"a trial with chunks fails ({cause_of(error)})"
        return None
