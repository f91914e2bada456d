"""A program: steps in order, each filling one buffer.

Lowering gives `Map` and `Serial` loops, and the typed steps of `steps.py`. `passes/select.py` replaces every typed
step by loops and `DriverCall`s, and from then on a program holds only kernels, jumps and labels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opcarve.native.ir.buffers import Buffer, Load, Shape
from opcarve.native.ir.index import Index, Var
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.schedule import Nest
from opcarve.native.ir.terms import substitute, walk
from opcarve.native.ir.values import Value


@dataclass(frozen=True)
class Store:
    """`out[index] = value` for every value of the variables."""

    variables: tuple[Var, ...]
    out: Buffer
    index: Shape
    value: Value

    def value_at(self, index: Shape) -> Value:
        """The value where the variables are `index`."""
        return substitute(self.value, dict(zip(self.variables, index, strict=True)))


@dataclass(frozen=True)
class Pointer:
    """A C function from some indices to the address of an element."""

    variables: tuple[Var, ...]
    element: Load


@dataclass(eq=False, kw_only=True)
class Computation:
    """A step that writes a buffer."""

    origins: tuple[Origin, ...] = ()
    region: int = 0
    """Steps of one region have no jump or label between them."""

    @property
    def out(self) -> Buffer:
        raise NotImplementedError

    def reads(self) -> list[Buffer]:
        raise NotImplementedError


@dataclass(eq=False)
class Kernel(Computation):
    """A computation that becomes a C function."""

    store: Store
    kind: str = field(default="", kw_only=True)
    """What to call it. Plain loops are named for what they hold."""
    nests: dict[str, Nest] = field(default_factory=dict, kw_only=True)
    """The schedule of each of `stores()`."""

    @property
    def out(self) -> Buffer:
        return self.store.out

    def stores(self) -> dict[str, Store]:
        return {"finish": self.store}

    def expressions(self) -> tuple[Any, ...]:
        return self.store.index, self.store.value

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        self.store = replace(self.store, index=change(self.store.index), value=change(self.store.value))

    def loads(self) -> list[Load]:
        return [term for term in walk(*self.expressions()) if isinstance(term, Load) and term.buffer.role != "tile"]

    def reads(self) -> list[Buffer]:
        return [load.buffer for load in self.loads()]


class Map(Kernel):
    """Computes each element of its output independently; its variables are the output's axes."""


class Serial(Kernel):
    """Updates a filled buffer in loop order, and may read what it wrote: scatters and scans."""


JobField = Index | float | str | Pointer | Store
"""A field of a driver's C struct. A string is the name of something in a header."""


@dataclass(eq=False, kw_only=True)
class DriverCall(Kernel):
    """A call of a tuned C driver, which hands tiles of its result to `store`, whose variables are (batch, row, column).

    Fusion replaces `store` with the pointwise tail that follows.
    """

    driver: str
    """The C function is `oc_DRIVER`, and its argument an `oc_DRIVER_job`."""
    headers: tuple[str, ...]
    job: dict[str, JobField]
    scratch: Index
    """How many floats each thread needs."""
    flops: Index
    """The driver's own arithmetic, without its tail's."""
    accumulates: bool = False
    """Its tail adds to what is already in its result, which only a driver without threads may do."""

    def pointers(self) -> dict[str, Pointer]:
        return {name: each for name, each in self.job.items() if isinstance(each, Pointer)}

    @property
    def driver_writes_output(self) -> bool:
        """Whether the driver is given its result's address. `store` then only says where each element goes."""
        return any(each.element.buffer is self.out for each in self.pointers().values())

    def _adjustments(self) -> dict[str, Store]:
        return {name: each for name, each in self.job.items() if isinstance(each, Store)}

    def stores(self) -> dict[str, Store]:
        return self._adjustments() | ({} if self.driver_writes_output else super().stores())

    def expressions(self) -> tuple[Any, ...]:
        elements = (each.element for each in self.pointers().values() if each.element.buffer is not self.out)
        return *super().expressions(), *elements, *(each.value for each in self._adjustments().values())

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        super().rewrite(change)
        self.job |= {name: replace(each, value=change(each.value)) for name, each in self._adjustments().items()}


@dataclass(eq=False)
class Label:
    def reads(self) -> list[Buffer]:
        return []


@dataclass(eq=False)
class Jump:
    target: Label
    unless: Buffer | None = None
    """One bool. Without it the jump is always taken."""

    def reads(self) -> list[Buffer]:
        return [self.unless] if self.unless else []


Step = Computation | Jump | Label


@dataclass(eq=False, kw_only=True)
class AttentionBuffers:
    """Where attention in bfloat16 keeps what it has rounded, for verification to read. Its driver fills this in."""

    operands: list[Buffer] = field(default_factory=list)
    """The query, the key and the value."""
    result: Buffer | None = None
    """With the rows before the heads."""


@dataclass
class Program:
    steps: list[Step] = field(default_factory=list)
    definitions: dict[Buffer, Store] = field(default_factory=dict)
    """What each buffer was before fusion."""
    axis_count: int = 0
    size_slots: dict[Buffer, int] = field(default_factory=dict)
    """The cell of each size that depends on the data, and its place among the sizes, which is after the axes'."""
    dequantised: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    """The constants that the model computes from levels, each with its scales."""
    bfloat16_attention: dict[int, AttentionBuffers] = field(default_factory=dict)
    """By the key of the attention's node."""

    @property
    def computations(self) -> list[Computation]:
        return [step for step in self.steps if isinstance(step, Computation)]

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]
