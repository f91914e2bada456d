"""This module finds the state containers that a module reaches through attributes, classes, closures and globals."""

import argparse
import collections
import functools
import io
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from opcarve.capture.eager.layouts import is_dense_tensor
from opcarve.capture.sites import is_installed, is_model_code
from opcarve.capture.state.containers import (
    ATOMIC_TYPES,
    Attributes,
    Items,
    KeyedContainer,
    Namespace,
    Opaque,
    Slot,
    StateContainer,
    TensorContents,
    Variable,
)
from opcarve.common.torch_private.modules import member_tables

_MODEL_PARTS = (
    torch.nn.Module,
    torch.distributions.Distribution,
    torch.distributions.Transform,
    SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
)
"""Other classes of torch and the standard library, such as loggers and locks, are no part of a model."""
_LRU_CACHE = type(functools.cache(id))


@functools.cache
def _model_file(module_name: str) -> str | None:
    """Return a Python module's file, or None if it cannot hold a model's code. Code typed at a prompt gives ""."""
    if module_name.partition(".")[0] in ("torch", "numpy", "sympy", *sys.builtin_module_names):
        return None
    file = ""
    if module_name in sys.modules:
        file = vars(sys.modules[module_name]).get("__file__") or ""
    return file if is_model_code(file) else None


def _may_hold_model_code(module_name: str | None) -> bool:
    return _model_file(str(module_name)) is not None


def _is_users_own(module_name: str | None) -> bool:
    file = _model_file(str(module_name))
    return file is not None and not is_installed(file)


def _names_in(code: CodeType) -> set[str]:
    """Return the global and attribute names that some code uses, with those of the functions nested in it."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, nested))


def _class_attributes(owner: type) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name == "__call__" or not name.startswith("__")}


@functools.cache
def _declared_slots(cls: type) -> tuple[str, ...]:
    """Return the names in the `__slots__` of a class and its bases."""
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))


def _attributes_set(names: tuple[str, ...], owner: Any) -> dict[str, Any]:
    """Return those of the named attributes that have a value."""
    attributes = {}
    for name in names:
        with suppress(AttributeError, ValueError):  # An empty slot raises the first, and an empty cell the second.
            attributes[name] = getattr(owner, name)
    return attributes


def _opaque_container(name: str, value: Any) -> StateContainer | None:
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return Opaque(name, lambda: value, functools.partial(np.copyto, value))
    if isinstance(value, bytearray):
        return Opaque(name, lambda: value, functools.partial(value.__setitem__, slice(None)))
    if isinstance(value, set):
        return Opaque(name, lambda: value, lambda saved: value.symmetric_difference_update(value ^ saved))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Opaque(name, value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return Opaque(name, lambda: value.get_state(legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Opaque(name, lambda: bits.state, functools.partial(setattr, bits, "state"))
    if isinstance(value, _LRU_CACHE):
        return Opaque(name, lambda: value.cache_info().misses, lambda _: value.cache_clear())
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        # Its position can be neither read nor put back. A new object on every read makes it always count as changed.
        return Opaque(name, read=object)
    return None


class _Walk:
    """A walk visits every object that some modules reach, breadth first, so that each goes by its shortest name."""

    def __init__(self, modules: tuple[torch.nn.Module, ...]) -> None:
        self.containers: list[StateContainer] = []
        self._visited: dict[int, tuple[Any, list[StateContainer]]] = {}
        """The containers of every object, by its id. The object is kept too, so that its id is not used again."""
        self._seen_globals: set[tuple[int, str]] = set()
        self._queue: collections.deque[tuple[str, Any, Slot | None]] = collections.deque()
        self._follow("", *modules)
        while self._queue:
            self._visit(*self._queue.popleft())

    def _follow(self, name: str, *values: Any, slot: Slot | None = None) -> None:
        """Queue objects under a name. `slot` is where they were found."""
        self._queue += [(name, value, slot) for value in values]

    def _visit(self, name: str, value: Any, slot: Slot | None) -> None:
        if isinstance(value, tuple | frozenset):
            for index, item in enumerate(value):
                if type(item) not in ATOMIC_TYPES:
                    self._follow(f"{name}[{index}]", item, slot=slot)
            return
        if id(value) not in self._visited:
            self._add(name, value)
        if slot:
            _, containers = self._visited[id(value)]
            for container in containers:
                container.stored_in.append(slot)

    def _add(self, name: str, value: Any) -> None:
        """Make the containers of a new object, and queue what they hold."""
        containers = list(self._containers_of(name, value))
        self._visited[id(value)] = value, containers
        self.containers += containers
        for container in containers:
            if isinstance(container, KeyedContainer):
                for key, member in container.save().items():
                    if type(member) not in ATOMIC_TYPES:
                        self._follow(container.name_of(key), member, slot=Slot(container, key))

    def _containers_of(self, name: str, value: Any) -> Iterator[StateContainer]:
        if isinstance(value, torch.Tensor):
            # Tracing writes to no parameter, and copying them all would double a model's memory.
            if is_dense_tensor(value) and not isinstance(value, torch.nn.Parameter):
                yield TensorContents(name, value)
        elif isinstance(value, FunctionType):
            yield from self._function_containers(value)
        elif isinstance(value, MethodType):
            self._follow(name, value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            self._follow(name, value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod):
            self._follow(name, value.__func__)
        elif isinstance(value, property):
            self._follow(name, value.fget)
        elif isinstance(value, ModuleType):
            if _is_users_own(value.__name__):
                yield Namespace(name, vars(value), only=[key for key in vars(value) if not key.startswith("__")])
        elif isinstance(value, type):
            if _may_hold_model_code(value.__module__):
                yield Attributes(value.__name__, value, _class_attributes)
                self._follow(name, *value.__bases__)
        else:
            yield from self._object_containers(name, value)

    def _object_containers(self, name: str, value: Any) -> Iterator[StateContainer]:
        if isinstance(value, dict | list | collections.deque):
            yield Items(name, value)
        elif isinstance(value, CellType):
            yield Variable(name, value, functools.partial(_attributes_set, ("cell_contents",)))
        elif opaque := _opaque_container(name, value):
            yield opaque
        cls: type = type(value)
        if not isinstance(value, _MODEL_PARTS) and not _may_hold_model_code(cls.__module__):
            return
        if isinstance(value, torch.nn.Module):
            for table in member_tables(value):
                if id(table) not in self._visited:
                    self._visited[id(table)] = table, []
                    yield Namespace(name, table)
        if cls.__dictoffset__:  # Its instances have a `__dict__`.
            yield Namespace(name, vars(value))
        if declared_slots := _declared_slots(cls):
            yield Attributes(name, value, functools.partial(_attributes_set, declared_slots))
        self._follow(name, cls)

    def _function_containers(self, function: FunctionType) -> Iterator[StateContainer]:
        """Yield a function's attributes, defaults and globals, and follow its closure.

        In an installed library only `forward` is read, since the rest would lead through all of the library.
        """
        code = function.__code__
        module_name = function.__globals__.get("__name__")
        self._follow(function.__name__, vars(function).get("__wrapped__"))
        if not (_is_users_own(module_name) or (code.co_name == "forward" and _may_hold_model_code(module_name))):
            return
        yield Namespace(function.__name__, vars(function))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, cell)
        if function.__defaults__ or function.__kwdefaults__:
            read_defaults = functools.partial(_attributes_set, ("__defaults__", "__kwdefaults__"))
            yield Variable(f"{function.__name__}'s defaults", function, read_defaults)
        globals_id = id(function.__globals__)
        new_names = sorted(name for name in _names_in(code) if (globals_id, name) not in self._seen_globals)
        self._seen_globals.update((globals_id, name) for name in new_names)
        yield Namespace("", function.__globals__, only=new_names)


def reachable_containers(*modules: torch.nn.Module) -> list[StateContainer]:
    """Return every state container that the modules' code can reach.

    The process's random generators are among them, but are never restored, since other threads draw from them too.
    """
    generators = Opaque("Python's random", random.getstate), Opaque("numpy.random", np.random.get_state)
    return [*_Walk(modules).containers, *generators]
