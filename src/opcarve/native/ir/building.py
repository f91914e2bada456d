"""Adding steps to a program. Lowerings and drivers call these functions inside `building(...)`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from opcarve.common.records.verdicts import Site
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index, loops, positions, product
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.program import Computation, Kernel, Map, Program, Serial, Step, Store
from opcarve.native.ir.values import Checked, Value, lookups_in_empty, ordered


class Unsupported(Exception):
    """A lowering does not honour this call. The text says why."""


@dataclass
class Builder:
    program: Program
    origins: tuple[Origin, ...] = ()
    """The calls that new steps are derived from."""
    region: int = 0
    shared: dict[object, Buffer] = field(default_factory=dict)

    def add(self, step: Step) -> None:
        if not isinstance(step, Computation):
            self.region += 1
        elif _does_nothing(step):
            return
        else:
            step.origins, step.region = self.origins, self.region
        self.program.steps.append(step)

    def inherit_from(self, step: Computation) -> None:
        self.origins, self.region = step.origins, step.region


def _does_nothing(step: Computation) -> bool:
    no_turns = isinstance(step, Kernel) and any(variable.extent == 0 for variable in step.store.variables)
    return no_turns or step.out.count == 0


_builder: ContextVar[Builder] = ContextVar("builder")


@contextmanager
def building(program: Program) -> Iterator[Builder]:
    token = _builder.set(Builder(program))
    try:
        yield _builder.get()
    finally:
        _builder.reset(token)


@contextmanager
def inserting(program: Program, place: int, like: Computation) -> Iterator[None]:
    """The steps that are added go before `program.steps[place]`, in the region and for the calls of `like`."""
    new = Program()
    with building(new) as builder:
        builder.inherit_from(like)
        yield
    program.steps[place:place] = new.steps


def add(step: Step) -> None:
    _builder.get().add(step)


def current_program() -> Program:
    return _builder.get().program


def result_of(step: Computation) -> Buffer:
    add(step)
    return step.out


def shared(key: object, make: Callable[[], Buffer]) -> Buffer:
    """What several calls each need of one tensor is computed for the first, where control flow allows."""
    builder = _builder.get()
    if (key, builder.region) not in builder.shared:
        builder.shared[key, builder.region] = make()
    return builder.shared[key, builder.region]


def origin() -> Origin:
    return next(iter(_builder.get().origins), Origin("", Site(None, None, "")))


def derive_from(call: Origin | None) -> None:
    """Credit the steps that follow to a call of the model, or to none."""
    _builder.get().origins = (call,) if call else ()


def compute(shape: Sequence[Index], element: Callable[..., Value], *, kind: str = "", **traits: Any) -> Buffer:
    """A new tensor whose element at `index` is `element(*index)`."""
    variables = loops(shape)
    value = element(*positions(variables))
    out = Buffer(tuple(shape), value.dtype, **traits)
    return result_of(Map(Store(variables, out, positions(variables), value), kind=kind))


def assign(out: Buffer, source: Buffer) -> None:
    variables = loops(out.shape)
    add(Map(Store(variables, out, positions(variables), source[positions(variables)].to(out.dtype))))


def pinned_copy(x: Buffer, dtype: torch.dtype | None = None) -> Buffer:
    return compute(x.shape, lambda *index: x[index].to(dtype or x.dtype), pinned=True)


def update(out: Buffer, shape: Sequence[Index], change: Callable[..., tuple[Sequence[Index], Value]]) -> None:
    """Write into a pinned buffer, in row-major order over `shape`. `change(*index)` says where and what."""
    assert out.pinned
    variables = loops(shape)
    index, value = change(*positions(variables))
    for position in lookups_in_empty(index):
        holds = ordered(1, position.size) | ordered(product(shape), 0)
        failing = Checked(holds, holds, "an index is out of range for an empty axis", origin())
        compute((), lambda failing=failing: failing, pinned=True)
    add(Serial(Store(variables, out, tuple(index), value.to(out.dtype))))
