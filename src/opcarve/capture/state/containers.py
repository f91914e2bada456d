"""The Python objects in which a module can keep something from one call to the next, and snapshots of them.

A *holder* is one mutable object, taken shallowly: a module's attributes, a list, a closure's cell, an array.
A *place* is one key of a holder.
"""

import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opcarve.capture.eager.layouts import is_strided
from opcarve.common.torch_private.graphs import pytree

MISSING: Any = object()
"""The value of a place that does not exist."""

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def same(first: Any, second: Any) -> bool:
    """One object, or equal numbers or strings. It never looks into a tensor, so it is safe while tracing."""
    return first is second or (type(first) is type(second) and type(first) in ATOMS and first == second)


def equal(first: Any, second: Any) -> bool:
    """Like `same`, and also containers, tensors and arrays that hold the same."""
    (firsts, structure), (seconds, other_structure) = pytree.tree_flatten(first), pytree.tree_flatten(second)
    return structure == other_structure and all(map(_equal_leaves, firsts, seconds))


def _equal_leaves(first: Any, second: Any) -> bool:
    if same(first, second):
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        alike = (first.dtype, first.device, first.shape) == (second.dtype, second.device, second.shape)
        return alike and (torch.equal(first, second) or bool(first.isclose(second, 0, 0, equal_nan=True).all()))
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.tobytes() == second.tobytes()
    return type(first) is type(second) and isinstance(first, set | bytearray) and first == second


class StateContainer(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.places: list[Slot] = []
        """Where it is kept itself."""

    @abstractmethod
    def save(self) -> Any: ...

    @abstractmethod
    def restore(self, saved: Any) -> None: ...

    @abstractmethod
    def changes(self, saved: Any) -> "list[Place] | None":
        """The places that hold something else now, or None if it has changed as a whole."""


@dataclass(frozen=True)
class Slot:
    holder: "Keyed"
    key: Any

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)

    def get(self) -> Any:
        return self.holder.save().get(self.key, MISSING)

    def set(self, value: Any) -> None:
        self.holder.put(self.key, value)


class Keyed(StateContainer):
    @abstractmethod
    def save(self) -> dict[Any, Any]: ...

    @abstractmethod
    def put(self, key: Any, value: Any) -> None: ...

    def name_of(self, key: Any) -> str:
        return f"{self.name}.{key}" if self.name else str(key)

    def _changed_keys(self, saved: dict[Any, Any]) -> list[Any]:
        now = self.save()
        return [key for key in saved | now if not same(saved.get(key, MISSING), now.get(key, MISSING))]

    def restore(self, saved: dict[Any, Any]) -> None:
        for key in self._changed_keys(saved):
            self.put(key, saved.get(key, MISSING))

    def changes(self, saved: dict[Any, Any]) -> list[Slot] | None:
        return [Slot(self, key) for key in self._changed_keys(saved)]


class Namespace(Keyed):
    """An object's attributes, a module's buffers, or those of a file's globals that are among `only`."""

    def __init__(self, name: str, entries: dict[str, Any], only: Collection[str] | None = None) -> None:
        super().__init__(name)
        self.entries, self._only = entries, only

    def save(self) -> dict[Any, Any]:
        if self._only is None:
            return dict(self.entries)
        return {key: self.entries[key] for key in self._only if key in self.entries}

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self.entries.pop(key, None)
        else:
            self.entries[key] = value


class Fields(Keyed):
    """Attributes that only `setattr` reaches: slots, and those of a class."""

    def __init__(self, name: str, owner: Any, read: Callable[[Any], dict[str, Any]]) -> None:
        super().__init__(name)
        self._owner, self._read = owner, read

    def save(self) -> dict[Any, Any]:
        return self._read(self._owner)

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            delattr(self._owner, key)
        else:
            setattr(self._owner, key, value)


class Variable(Fields):
    """Fields that the user knows by one name, such as a closure's cell."""

    def name_of(self, key: Any) -> str:
        return self.name


class Container(Keyed):
    """A dict, list or deque. Once it gains or loses a member it has changed as a whole."""

    def __init__(self, name: str, members: dict[Any, Any] | list[Any] | deque[Any]) -> None:
        super().__init__(name)
        self._members = members

    def name_of(self, key: Any) -> str:
        return f"{self.name}[{key!r}]"

    def save(self) -> dict[Any, Any]:
        return dict(self._members.items() if isinstance(self._members, dict) else enumerate(self._members))

    def put(self, key: Any, value: Any) -> None:
        self._members[key] = value

    def restore(self, saved: dict[Any, Any]) -> None:
        if self.changes(saved) is not None:
            super().restore(saved)
        elif isinstance(self._members, dict):
            self._members.clear()
            for key, value in saved.items():
                self._members[key] = value
        else:
            self._members.clear()
            self._members.extend(saved.values())

    def changes(self, saved: dict[Any, Any]) -> list[Slot] | None:
        return super().changes(saved) if self.save().keys() == saved.keys() else None


class Opaque(StateContainer):
    """Something with no places in it, such as an array or a random generator."""

    def __init__(self, name: str, read: Callable[[], Any], write: Callable[[Any], object] | None = None) -> None:
        super().__init__(name)
        self._read, self._write = read, write

    def save(self) -> Any:
        return copy.copy(self._read())

    def restore(self, saved: Any) -> None:
        if self._write and self.changes(saved) is None:
            self._write(saved)

    def changes(self, saved: Any) -> list[Slot] | None:
        return [] if equal(self.save(), saved) else None


def is_dense_tensor(value: Any) -> bool:
    """Whether it is a dense tensor of torch's own, whose values can be saved and compared."""
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and is_strided(value) and not (value.is_meta or value.is_quantized)


class TensorContents(StateContainer):
    """A dense tensor's values."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(name)
        self.tensor = tensor

    def save(self) -> tuple[torch.Tensor, torch.Tensor]:
        """An assignment to `.data` moves the tensor, so its memory is saved as well as its values."""
        return self.tensor.detach(), self.tensor.detach().clone()

    def restore(self, saved: tuple[torch.Tensor, torch.Tensor]) -> None:
        memory, values = saved
        if self.changes(saved) is None:
            with torch.inference_mode(memory.is_inference()), torch.no_grad():
                distinct = tuple(slice(None) if stride else slice(1) for stride in memory.stride())
                memory.data[distinct] = values[distinct]
                self.tensor.data = memory

    def changes(self, saved: tuple[torch.Tensor, torch.Tensor]) -> list[Slot] | None:
        return [] if equal(self.tensor, saved[1]) else None


Changes = dict[StateContainer, list[Slot]]
"""Holders that have changed, each with the places at which that shows."""


def merged(first: Changes, second: Changes) -> Changes:
    return {each: list(dict.fromkeys([*first.get(each, ()), *second.get(each, ())])) for each in first | second}


def places_in(changes: Changes) -> list[Slot]:
    return list(dict.fromkeys(place for places in changes.values() for place in places))


class Snapshot:
    """What some holders hold now."""

    def __init__(self, holders: Iterable[StateContainer]) -> None:
        self._saved = {holder: holder.save() for holder in holders}

    def restore(self, only: Iterable[StateContainer] | None = None) -> None:
        for holder in self._saved if only is None else only:
            holder.restore(self._saved[holder])

    def changed(self) -> Changes:
        found = {holder: holder.changes(saved) for holder, saved in self._saved.items()}
        return {holder: places or holder.places for holder, places in found.items() if places != []}

    def value_at(self, place: Slot) -> Any:
        return self._saved[place.holder].get(place.key, MISSING)
