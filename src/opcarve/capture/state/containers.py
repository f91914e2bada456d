"""This module saves, restores and compares the Python objects in which a module can keep state between calls.

A *state container* is one mutable object, taken shallowly: a module's attributes, a list, a closure's cell, an array.
A *slot* is one key of a container.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opcarve.capture.eager.layouts import distinct_elements
from opcarve.common.torch_private.graphs import pytree

MISSING: Any = object()
"""This is the value of a slot that does not exist."""

ATOMIC_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
"""Values of these types are immutable and hold no other object."""


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors among the leaves of a pytree."""
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def shallow_equal(first: Any, second: Any) -> bool:
    """Return whether these are one object or equal atomic values. No tensor is read, so it is safe while tracing."""
    return first is second or (type(first) is type(second) and type(first) in ATOMIC_TYPES and first == second)


def deep_equal(first: Any, second: Any) -> bool:
    """Return whether two pytrees hold the same values, looking into tensors and arrays too."""
    first_leaves, first_structure = pytree.tree_flatten(first)
    second_leaves, second_structure = pytree.tree_flatten(second)
    return first_structure == second_structure and all(map(_equal_leaves, first_leaves, second_leaves))


def _equal_leaves(first: Any, second: Any) -> bool:
    if shallow_equal(first, second):
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if (first.dtype, first.device, first.shape) != (second.dtype, second.device, second.shape):
            return False
        return torch.equal(first, second) or bool(first.isclose(second, rtol=0, atol=0, equal_nan=True).all())
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.tobytes() == second.tobytes()
    return type(first) is type(second) and isinstance(first, set | bytearray) and first == second


class StateContainer(ABC):
    """A container wraps one mutable object. Its name is the path by which the user knows that object."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.stored_in: list[Slot] = []
        """The slots of other containers that hold this object."""

    @abstractmethod
    def save(self) -> Any:
        """Return the present contents."""

    @abstractmethod
    def restore(self, saved: Any) -> None:
        """Put back the contents that `save` returned."""

    @abstractmethod
    def changes(self, saved: Any) -> list[Slot] | None:
        """Return the slots whose values differ from the saved ones, or None if it has changed as a whole."""


@dataclass(frozen=True)
class Slot:
    """A slot is one key of a container, such as an attribute or an index."""

    container: KeyedContainer
    key: Any

    @property
    def name(self) -> str:
        return self.container.name_of(self.key)

    def get(self) -> Any:
        return self.container.save().get(self.key, MISSING)

    def set(self, value: Any) -> None:
        self.container.put(self.key, value)


class KeyedContainer(StateContainer):
    """A keyed container has slots, and saves its contents as a dict of them."""

    @abstractmethod
    def save(self) -> dict[Any, Any]: ...

    @abstractmethod
    def put(self, key: Any, value: Any) -> None:
        """Set a slot, or remove it if the value is MISSING."""

    def name_of(self, key: Any) -> str:
        """Return the name by which messages call a slot."""
        return f"{self.name}.{key}" if self.name else str(key)

    def _changed_keys(self, saved: dict[Any, Any]) -> list[Any]:
        current = self.save()
        return [key for key in saved | current if not shallow_equal(saved.get(key, MISSING), current.get(key, MISSING))]

    def restore(self, saved: dict[Any, Any]) -> None:
        for key in self._changed_keys(saved):
            self.put(key, saved.get(key, MISSING))

    def changes(self, saved: dict[Any, Any]) -> list[Slot] | None:
        return [Slot(self, key) for key in self._changed_keys(saved)]


class Namespace(KeyedContainer):
    """A namespace is an object's attributes, a module's buffers, or those of a file's globals that are in `only`."""

    def __init__(self, name: str, table: dict[str, Any], only: Collection[str] | None = None) -> None:
        super().__init__(name)
        self.table = table
        self._only = only

    def save(self) -> dict[Any, Any]:
        if self._only is None:
            return dict(self.table)
        return {key: self.table[key] for key in self._only if key in self.table}

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self.table.pop(key, None)
        else:
            self.table[key] = value


class Attributes(KeyedContainer):
    """This container holds the attributes that only `setattr` reaches: those in `__slots__`, and those of a class."""

    def __init__(self, name: str, owner: Any, read: Callable[[Any], dict[str, Any]]) -> None:
        super().__init__(name)
        self._owner = owner
        self._read = read

    def save(self) -> dict[Any, Any]:
        return self._read(self._owner)

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            delattr(self._owner, key)
        else:
            setattr(self._owner, key, value)


class Variable(Attributes):
    """A variable is attributes that the user knows by one name, such as the contents of a closure's cell."""

    def name_of(self, key: Any) -> str:
        return self.name


class Items(KeyedContainer):
    """This container holds the items of a dict, list or deque. Gaining or losing one changes it as a whole."""

    def __init__(self, name: str, items: dict[Any, Any] | list[Any] | deque[Any]) -> None:
        super().__init__(name)
        self._items = items

    def name_of(self, key: Any) -> str:
        return f"{self.name}[{key!r}]"

    def save(self) -> dict[Any, Any]:
        return dict(self._items.items() if isinstance(self._items, dict) else enumerate(self._items))

    def put(self, key: Any, value: Any) -> None:
        self._items[key] = value

    def restore(self, saved: dict[Any, Any]) -> None:
        if self.changes(saved) is not None:
            super().restore(saved)
            return
        self._items.clear()
        if isinstance(self._items, dict):
            for key, value in saved.items():  # A subclass's `update` may add, as a Counter's does, or be refused.
                self._items[key] = value
        else:
            self._items.extend(saved.values())

    def changes(self, saved: dict[Any, Any]) -> list[Slot] | None:
        return super().changes(saved) if self.save().keys() == saved.keys() else None


class Opaque(StateContainer):
    """An opaque container has no slots: it is an array or a random generator, say. Without `write` it is only read."""

    def __init__(self, name: str, read: Callable[[], Any], write: Callable[[Any], object] | None = None) -> None:
        super().__init__(name)
        self._read = read
        self._write = write

    def save(self) -> Any:
        return copy.copy(self._read())

    def restore(self, saved: Any) -> None:
        if self._write and self.changes(saved) is None:
            self._write(saved)

    def changes(self, saved: Any) -> list[Slot] | None:
        return [] if deep_equal(self.save(), saved) else None


class TensorContents(StateContainer):
    """This container holds the elements of a dense tensor."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(name)
        self.tensor = tensor

    def save(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the tensor's memory as well as its values, since an assignment to `.data` moves it."""
        return self.tensor.detach(), self.tensor.detach().clone()

    def restore(self, saved: tuple[torch.Tensor, torch.Tensor]) -> None:
        memory, values = saved
        if self.changes(saved) is None:
            with torch.inference_mode(memory.is_inference()), torch.no_grad():
                distinct = distinct_elements(memory.stride())
                memory.data[distinct] = values[distinct]
                self.tensor.data = memory

    def changes(self, saved: tuple[torch.Tensor, torch.Tensor]) -> list[Slot] | None:
        _, values = saved
        return [] if deep_equal(self.tensor, values) else None


Changes = dict[StateContainer, list[Slot]]
"""Changes map a changed container to its changed slots, or if it changed as a whole, to the slots that hold it."""


def merge_changes(first: Changes, second: Changes) -> Changes:
    return {
        container: list(dict.fromkeys([*first.get(container, ()), *second.get(container, ())]))
        for container in first | second
    }


def changed_slots(changes: Changes) -> list[Slot]:
    return list(dict.fromkeys(slot for slots in changes.values() for slot in slots))


class Snapshot:
    """A snapshot holds the contents that some containers had when it was made."""

    def __init__(self, containers: Iterable[StateContainer]) -> None:
        self._saved = {container: container.save() for container in containers}

    def restore(self, only: Iterable[StateContainer] | None = None) -> None:
        """Put back the contents of all its containers, or of `only` these."""
        for container in self._saved if only is None else only:
            container.restore(self._saved[container])

    def changed(self) -> Changes:
        """Return what has changed since it was made."""
        changes = {}
        for container, saved in self._saved.items():
            slots = container.changes(saved)
            if slots is None:
                changes[container] = container.stored_in
            elif slots:
                changes[container] = slots
        return changes

    def value_at(self, slot: Slot) -> Any:
        """Return the value that a slot had, or MISSING."""
        return self._saved[slot.container].get(slot.key, MISSING)
