"""Every holder that a module's code can reach: through attributes, containers, classes, closures and globals."""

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

from opcarve.capture.sites import is_installed, is_model_code
from opcarve.capture.state.containers import (
    ATOMS,
    Container,
    Fields,
    Keyed,
    Namespace,
    Opaque,
    Slot,
    StateContainer,
    TensorContents,
    Variable,
    is_dense_tensor,
)
from opcarve.common.torch_private.modules import member_tables

_PLAIN_OBJECTS = (
    torch.nn.Module,
    torch.distributions.Distribution,
    torch.distributions.Transform,
    SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
)
"""Other classes of torch and the standard library, such as loggers and locks, are no part of a model."""
_MEMOISED = type(functools.cache(id))


@functools.cache
def _file_of(module: str) -> str | None:
    """The file of a module that may hold a model's code. What was typed at a prompt has the file ""."""
    if module.partition(".")[0] in ("torch", "numpy", "sympy", *sys.builtin_module_names):
        return None
    file = vars(sys.modules[module]).get("__file__") if module in sys.modules else None
    return (file or "") if is_model_code(file or "") else None


def _is_own(module: str | None) -> bool:
    file = _file_of(str(module))
    return file is not None and not is_installed(file)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _class_attributes(owner: type) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name == "__call__" or not name.startswith("__")}


@functools.cache
def _slots_of(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))


def _filled(names: tuple[str, ...], owner: Any) -> dict[str, Any]:
    found = {}
    for name in names:
        with suppress(AttributeError, ValueError):  # An empty slot, or an empty cell.
            found[name] = getattr(owner, name)
    return found


def _opaque(name: str, value: Any) -> StateContainer | None:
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
    if isinstance(value, _MEMOISED):
        return Opaque(name, lambda: value.cache_info().misses, lambda _: value.cache_clear())
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return Opaque(name, object)  # Its position can be neither read nor put back, so it always counts as changed.
    return None


class _Walk:
    def __init__(self, modules: tuple[torch.nn.Module, ...]) -> None:
        self.holders: list[StateContainer] = []
        self._met: dict[int, tuple[Any, list[StateContainer]]] = {}
        self._global_names: set[tuple[int, str]] = set()
        # Breadth first, so that each thing goes by its shortest name.
        self._waiting: collections.deque[tuple[str, Any, Slot | None]] = collections.deque()
        self._follow("", *modules)
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def _visit(self, name: str, value: Any, place: Slot | None) -> None:
        if isinstance(value, tuple | frozenset):
            self._waiting += [(f"{name}[{n}]", each, place) for n, each in enumerate(value) if type(each) not in ATOMS]
            return
        if id(value) not in self._met:
            self._met[id(value)] = value, list(self._holders_of(name, value))
            for holder in self._met[id(value)][1]:
                self.holders.append(holder)
                if isinstance(holder, Keyed):
                    members = ((key, each) for key, each in holder.save().items() if type(each) not in ATOMS)
                    self._waiting += [(holder.name_of(key), each, Slot(holder, key)) for key, each in members]
        if place:
            for holder in self._met[id(value)][1]:
                holder.places.append(place)

    def _follow(self, name: str, *values: Any) -> None:
        self._waiting += [(name, value, None) for value in values]

    def _holders_of(self, name: str, value: Any) -> Iterator[StateContainer]:
        if isinstance(value, torch.Tensor):
            # Tracing writes to no parameter, and copying them all would double a model's memory.
            if is_dense_tensor(value) and not isinstance(value, torch.nn.Parameter):
                yield TensorContents(name, value)
        elif isinstance(value, FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, MethodType):
            self._follow(name, value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            self._follow(name, value.func, value.args, value.keywords)
        elif isinstance(value, staticmethod | classmethod | property):
            self._follow(name, value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, ModuleType):
            if _is_own(value.__name__):
                yield Namespace(name, vars(value), only=[key for key in vars(value) if not key.startswith("__")])
        elif isinstance(value, type):
            if _file_of(str(value.__module__)) is not None:
                yield Fields(value.__name__, value, _class_attributes)
                self._follow(name, *value.__bases__)
        else:
            yield from self._of_object(name, value)

    def _of_object(self, name: str, value: Any) -> Iterator[StateContainer]:
        if isinstance(value, dict | list | collections.deque):
            yield Container(name, value)
        elif isinstance(value, CellType):
            yield Variable(name, value, functools.partial(_filled, ("cell_contents",)))
        elif opaque := _opaque(name, value):
            yield opaque
        kind: type = type(value)
        if not isinstance(value, _PLAIN_OBJECTS) and _file_of(str(kind.__module__)) is None:
            return
        for table in member_tables(value) if isinstance(value, torch.nn.Module) else ():
            if id(table) not in self._met:
                self._met[id(table)] = table, []
                yield Namespace(name, table)
        if kind.__dictoffset__:
            yield Namespace(name, vars(value))
        if slots := _slots_of(kind):
            yield Fields(name, value, functools.partial(_filled, slots))
        self._follow(name, kind)

    def _of_function(self, function: FunctionType) -> Iterator[StateContainer]:
        """Of an installed library only `forward` is read: the rest would lead through all of the library."""
        code, module = function.__code__, function.__globals__.get("__name__")
        self._follow(function.__name__, vars(function).get("__wrapped__"))
        if not _is_own(module) and (code.co_name != "forward" or _file_of(str(module)) is None):
            return
        yield Namespace(function.__name__, vars(function))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, cell)
        if function.__defaults__ or function.__kwdefaults__:
            defaults = functools.partial(_filled, ("__defaults__", "__kwdefaults__"))
            yield Variable(f"{function.__name__}'s defaults", function, defaults)
        namespace = id(function.__globals__)
        fresh = sorted(name for name in _names_in(code) if (namespace, name) not in self._global_names)
        self._global_names.update((namespace, name) for name in fresh)
        yield Namespace("", function.__globals__, only=fresh)


def reachable_containers(*modules: torch.nn.Module) -> list[StateContainer]:
    """The process's random generators are among them, but are never put back: other threads draw from them too."""
    generators = Opaque("Python's random", random.getstate), Opaque("numpy.random", np.random.get_state)
    return [*_Walk(modules).holders, *generators]
