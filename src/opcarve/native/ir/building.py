"""Add steps to a program. Lowerings and drivers call these functions inside `building(...)`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from opcarve.common.records.verdicts import Site
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index, loops, positions, product
from opcarve.native.ir.lookups import lookups_in_empty
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.program import Computation, Kernel, Map, PartialMap, Program, Serial, Step, Store
from opcarve.native.ir.values import Checked, Value, ordered

T = TypeVar("T")


class Unsupported(Exception):
    """A lowering cannot honour this call. The text says why."""


@dataclass
class Builder:
    """Appends steps to a program, and marks each with its origins and its region."""

    program: Program
    origins: tuple[Origin, ...] = ()
    """The calls that new steps are derived from."""
    region: int = 0
    shared: dict[object, Buffer] = field(default_factory=dict)
    """What `shared` has computed, by key and region."""

    def add(self, step: Step) -> None:
        """Append a step, unless it has no element to write."""
        if isinstance(step, Computation):
            if _does_nothing(step):
                return
            step.origins = self.origins
            step.region = self.region
        else:
            self.region += 1
        self.program.steps.append(step)

    def inherit_from(self, step: Computation) -> None:
        """Give the steps that follow the origins and the region of one that they replace."""
        self.origins = step.origins
        self.region = step.region


def _does_nothing(step: Computation) -> bool:
    has_empty_loop = isinstance(step, Kernel) and any(variable.extent == 0 for variable in step.store.variables)
    return has_empty_loop or step.out.count == 0


_builder: ContextVar[Builder] = ContextVar("builder")


@contextmanager
def building(program: Program) -> Iterator[Builder]:
    """Make this module's functions add their steps to the end of `program`."""
    token = _builder.set(Builder(program))
    try:
        yield _builder.get()
    finally:
        _builder.reset(token)


@contextmanager
def inserting(program: Program, position: int, like: Computation) -> Iterator[None]:
    """Make the steps that are added go before `program.steps[position]`, with the origins and the region of `like`."""
    inserted = Program()
    with building(inserted) as builder:
        builder.inherit_from(like)
        yield
    program.steps[position:position] = inserted.steps


def add(step: Step) -> None:
    _builder.get().add(step)


def current_program() -> Program:
    return _builder.get().program


def folded(function: Callable[..., T], *arguments: Any) -> T:
    """Return a pure function of known tensors. Computed in this way, it is learned if one of them is."""
    return current_program().lineages.fold(function, *arguments)


def result_of(step: Computation) -> Buffer:
    """Add a step, and return the buffer that it fills."""
    add(step)
    return step.out


def shared(key: object, make: Callable[[], Buffer]) -> Buffer:
    """Return `make()`, or what it gave for the same key earlier in this region, so that calls can share work."""
    builder = _builder.get()
    if (key, builder.region) not in builder.shared:
        builder.shared[key, builder.region] = make()
    return builder.shared[key, builder.region]


def origin() -> Origin:
    """Return the call that is being lowered, for the message of a check that fails at run time."""
    return next(iter(_builder.get().origins), Origin("", Site(None, None, "")))


def derive_from(call: Origin | None) -> None:
    """Credit the steps that follow to a call of the model, or to none."""
    _builder.get().origins = (call,) if call else ()


def compute(shape: Sequence[Index], element: Callable[..., Value], *, kind: str = "", **traits: Any) -> Buffer:
    """Return a new tensor whose element at `index` is `element(*index)`. `traits` are further fields of the Buffer."""
    variables = loops(shape)
    value = element(*positions(variables))
    out = Buffer(tuple(shape), value.dtype, **traits)
    return result_of(Map(Store(variables, out, positions(variables), value), kind=kind))


def assign(out: Buffer, source: Buffer) -> None:
    """Copy `source` into an existing buffer of the same shape, converting its dtype."""
    variables = loops(out.shape)
    index = positions(variables)
    add(Map(Store(variables, out, index, source[index].to(out.dtype))))


def pinned_copy(x: Buffer, dtype: torch.dtype | None = None) -> Buffer:
    """Return a copy that is sure to exist in memory, in row-major order, and that `update` may write to."""
    return compute(x.shape, lambda *index: x[index].to(dtype or x.dtype), pinned=True)


def add_check(holds: Value, problem: str) -> None:
    """Add a step that fails the run with `problem` unless a condition holds."""
    compute((), lambda: Checked(holds, holds, problem, origin()), pinned=True)


def write_part(out: Buffer, shape: Sequence[Index], change: Callable[..., tuple[Sequence[Index], Value]]) -> None:
    """Write distinct elements of an existing buffer, in any order. `change(*index)` returns where, and what."""
    variables = loops(shape)
    index, value = change(*positions(variables))
    add(PartialMap(Store(variables, out, tuple(index), value.to(out.dtype))))


def update(out: Buffer, shape: Sequence[Index], change: Callable[..., tuple[Sequence[Index], Value]]) -> None:
    """Write into a pinned buffer, in row-major order over `shape`. `change(*index)` returns where, and what."""
    assert out.pinned
    variables = loops(shape)
    index, value = change(*positions(variables))
    for position in lookups_in_empty(index):
        # A failed lookup writes to element 0 instead, and an empty axis has none. So the run must stop before the loop.
        add_check(ordered(1, position.size) | ordered(product(shape), 0), "an index is out of range for an empty axis")
    add(Serial(Store(variables, out, tuple(index), value.to(out.dtype))))
