"""The loop IR: buffers, the kernels that fill them, and the program that orders the kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from opcarve.native.ir.index import Index, Var, flatten, loops, positions, product
from opcarve.native.ir.terms import substitute, walk
from opcarve.native.ir.values import Load, Value, constant
from opcarve.records.verdicts import Site

Shape = tuple[Index, ...]
Role = Literal["temporary", "input", "output", "weight", "state", "tile"]


class Unsupported(Exception):
    """A lowering does not honour this call. The text says why."""


@dataclass(frozen=True)
class Origin:
    """The call of the model that something was derived from."""

    op: str
    site: Site


@dataclass(eq=False)
class Buffer:
    """A tensor. Most never reach memory: fusion replaces their loads by the expressions that define them."""

    shape: Shape
    dtype: torch.dtype
    role: Role = "temporary"
    data: Callable[[], torch.Tensor] | None = field(default=None, repr=False)
    """A weight's or a state's contents. It is called when they are written, so packed copies never pile up."""
    order: tuple[int, ...] | None = None
    """The axes from slowest to fastest in memory. None leaves the choice to the layout pass."""
    pinned: bool = False
    """It must exist in memory as it is."""
    dense_axes: int | None = None
    """Set on a template's operand: how many of its last axes must be contiguous."""
    alias: tuple[tuple[Var, ...], Load] | None = field(default=None, repr=False)
    """Set when the elements already lie in another buffer."""
    known: torch.Tensor | None = field(default=None, repr=False)
    """The value, if it is known while building."""
    zero_padding: tuple[Buffer, Shape] | None = field(default=None, repr=False)
    """Set when this is another buffer with zeros around it: that buffer, and how many come before it on each axis."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Index:
        return product(self.shape)

    def __getitem__(self, index: Index | Sequence[Index]) -> Value:
        index = index if isinstance(index, Sequence) else (index,)
        if self.count == 0:
            return constant(0, self.dtype)
        return Load(self, tuple(index))

    def locate(self, index: Sequence[Index]) -> tuple[Buffer, Index]:
        """The buffer that stores an element, and the element's offset in it."""
        if self.alias:
            variables, load = self.alias
            return load.buffer.locate(substitute(load.index, dict(zip(variables, index, strict=True))))
        order = self.order or range(self.rank)
        return self, flatten([index[axis] for axis in order], [self.shape[axis] for axis in order])

    @property
    def storage(self) -> Buffer:
        return self.alias[1].buffer.storage if self.alias else self


@dataclass(frozen=True)
class Store:
    """`out[index] = value` for every value of the variables."""

    variables: tuple[Var, ...]
    out: Buffer
    index: Shape
    value: Value


@dataclass(frozen=True)
class Pointer:
    """A C function from some indices to the address of an element."""

    variables: tuple[Var, ...]
    element: Load


@dataclass(eq=False)
class Kernel:
    store: Store
    origins: tuple[Origin, ...] = ()
    region: int = 0
    """Kernels of one region have no jump or label between them."""

    def expressions(self) -> tuple[Any, ...]:
        return self.store.index, self.store.value

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        self.store = replace(self.store, index=change(self.store.index), value=change(self.store.value))

    def loads(self) -> list[Load]:
        return [term for term in walk(*self.expressions()) if isinstance(term, Load) and term.buffer.role != "tile"]


class Map(Kernel):
    """Computes each element of its output independently; its variables are the output's axes."""


class Serial(Kernel):
    """Updates a filled buffer in loop order, and may read what it wrote: scatters and scans."""


@dataclass(eq=False)
class Template(Kernel):
    """A tuned C driver that hands tiles of its result to `store`, whose variables are (batch, row, column).

    Fusion replaces `store` with the pointwise tail that follows.
    """

    driver: str = ""
    """The name of both its header in csrc and, with `oc_` before it, its function."""
    kind: str = ""
    """What to call it, where that is not its driver's name."""
    job: dict[str, Index | float | Pointer | Store] = field(default_factory=dict)
    """The fields of the driver's argument."""
    scratch: Index = 0
    """How many floats each thread needs."""

    def expressions(self) -> tuple[Any, ...]:
        pointers = [each.element for each in self.job.values() if isinstance(each, Pointer)]
        return *super().expressions(), *pointers, *(each.value for each in self.job.values() if isinstance(each, Store))

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        super().rewrite(change)
        self.job |= {
            name: replace(each, value=change(each.value)) for name, each in self.job.items() if isinstance(each, Store)
        }


@dataclass(eq=False)
class Label:
    pass


@dataclass(eq=False)
class Jump:
    target: Label
    unless: Buffer | None = None
    """One bool. Without it the jump is always taken."""

    def loads(self) -> list[Load]:
        return [Load(self.unless, (0,) * self.unless.rank)] if self.unless else []


Step = Kernel | Jump | Label


@dataclass(frozen=True)
class Arithmetic:
    """The choices that change how a result is rounded."""

    int8: bool = False
    winograd: bool = True


@dataclass
class Program:
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    steps: list[Step] = field(default_factory=list)
    origin: Origin | None = None
    """The call that is being lowered."""
    region: int = 0
    shared: dict[object, Buffer] = field(default_factory=dict)

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    def add(self, step: Step) -> None:
        if not isinstance(step, Kernel):
            self.region += 1
        elif any(variable.extent == 0 for variable in step.store.variables) or step.store.out.count == 0:
            return
        else:
            step.origins, step.region = (self.origin,) if self.origin else (), self.region
        self.steps.append(step)


_program: ContextVar[Program] = ContextVar("program")


@contextmanager
def building(program: Program) -> Iterator[Program]:
    token = _program.set(program)
    try:
        yield program
    finally:
        _program.reset(token)


def add(step: Step) -> None:
    _program.get().add(step)


def arithmetic() -> Arithmetic:
    return _program.get().arithmetic


def shared(key: object, make: Callable[[], Buffer]) -> Buffer:
    """What several calls each need of one tensor is computed for the first, where control flow allows."""
    program = _program.get()
    if (key, program.region) not in program.shared:
        program.shared[key, program.region] = make()
    return program.shared[key, program.region]


def origin() -> Origin:
    return _program.get().origin or Origin("", Site(None, None, ""))


def compute(shape: Sequence[Index], element: Callable[..., Value], **traits: Any) -> Buffer:
    """A new tensor whose element at `index` is `element(*index)`."""
    variables = loops(shape)
    value = element(*positions(variables))
    out = Buffer(tuple(shape), value.dtype, **traits)
    add(Map(Store(variables, out, positions(variables), value)))
    return out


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
    add(Serial(Store(variables, out, tuple(index), value.to(out.dtype))))
