"""A program is a list of steps, each of which fills one buffer.

Lowering gives `Map` and `Serial` loops, and the typed steps of `steps/`. The `select` pass replaces every typed step by
loops and `DriverCall`s, and from then on a program holds only kernels, jumps and labels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opcarve.native.ir.buffers import Buffer, Load, Shape
from opcarve.native.ir.index import Index, Var
from opcarve.native.ir.lineage import Lineages
from opcarve.native.ir.origins import Origin
from opcarve.native.ir.schedule import Nest
from opcarve.native.ir.terms import substitute, walk
from opcarve.native.ir.values import Value


@dataclass(frozen=True)
class Store:
    """The assignment `out[index] = value`, made for every value of the loop variables."""

    variables: tuple[Var, ...]
    out: Buffer
    index: Shape
    value: Value

    def value_at(self, index: Shape) -> Value:
        """Return the value with `index` in place of the variables."""
        return substitute(self.value, dict(zip(self.variables, index, strict=True)))


@dataclass(frozen=True)
class Pointer:
    """A C function from some indices to the address of an element, which a driver calls to find its operands."""

    variables: tuple[Var, ...]
    element: Load


@dataclass(eq=False, kw_only=True)
class Computation:
    """A step that writes a buffer."""

    origins: tuple[Origin, ...] = ()
    """The calls of the model that the step computes."""
    region: int = 0
    """The step's basic block. Steps of one region have no jump or label between them."""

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
    """The stem of the function's name. Without one, a loop is named for what it holds."""
    nests: dict[str, Nest] = field(default_factory=dict, kw_only=True)
    """The schedule of each of `stores()`, under the same name."""

    @property
    def out(self) -> Buffer:
        return self.store.out

    def stores(self) -> dict[str, Store]:
        """Return the kernel's loops, by the names that a driver's job has for them."""
        return {"finish": self.store}

    def expressions(self) -> tuple[Any, ...]:
        """Return the roots of all the terms that the kernel evaluates."""
        return self.store.index, self.store.value

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        """Replace the expressions of the kernel's loops by what `change` makes of them."""
        self.store = replace(self.store, index=change(self.store.index), value=change(self.store.value))

    def loads(self) -> list[Load]:
        """Return the distinct loads, without those from a driver's own tile."""
        return [term for term in walk(*self.expressions()) if isinstance(term, Load) and term.buffer.role != "tile"]

    def reads(self) -> list[Buffer]:
        return [load.buffer for load in self.loads()]


class Map(Kernel):
    """A loop that computes each element of its output independently. Its variables are the output's axes."""


class PartialMap(Kernel):
    """A loop that writes some elements of a buffer independently, each once, and leaves the others as they are.

    Of that buffer, it reads at most the element that it is writing.
    """


class Serial(Kernel):
    """A loop that updates a filled buffer in order, and may read what it wrote, as scatters and scans do."""


JobField = Index | float | str | Value | Pointer | Store
"""The value of one field of a driver's C struct. A string is the name of something in a header."""


@dataclass(eq=False, kw_only=True)
class DriverCall(Kernel):
    """A call of a tuned C driver, which hands tiles of its result to `store`, whose variables are (batch, row, column).

    Fusion replaces `store` with the epilogue: the pointwise steps that follow.
    """

    driver: str
    """The driver's name. Its C function is `oc_DRIVER`, whose argument is an `oc_DRIVER_job`."""
    headers: tuple[str, ...]
    job: dict[str, JobField]
    scratch: Index
    """How many floats of scratch each thread needs."""
    flops: Index
    """The driver's own arithmetic, without the epilogue's."""
    accumulates: bool = False
    """Whether the epilogue adds to what is already in the result, which only a driver without threads may do."""

    def pointers(self) -> dict[str, Pointer]:
        return {name: value for name, value in self.job.items() if isinstance(value, Pointer)}

    @property
    def driver_writes_output(self) -> bool:
        """Whether the driver is given its result's address. `store` then only says where each element goes."""
        return any(pointer.element.buffer is self.out for pointer in self.pointers().values())

    def _job_stores(self) -> dict[str, Store]:
        """Return the loops, besides the epilogue, that the driver calls back on its tiles."""
        return {name: value for name, value in self.job.items() if isinstance(value, Store)}

    def stores(self) -> dict[str, Store]:
        return self._job_stores() | ({} if self.driver_writes_output else super().stores())

    def expressions(self) -> tuple[Any, ...]:
        operands = [pointer.element for pointer in self.pointers().values() if pointer.element.buffer is not self.out]
        numbers = [value for value in self.job.values() if isinstance(value, Value)]
        return *super().expressions(), *operands, *numbers, *(store.value for store in self._job_stores().values())

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        super().rewrite(change)
        self.job |= {name: replace(store, value=change(store.value)) for name, store in self._job_stores().items()}


@dataclass(eq=False)
class Label:
    """A step that does nothing, and that a jump can go to."""

    def reads(self) -> list[Buffer]:
        return []


@dataclass(eq=False)
class Jump:
    """A step that continues the run at a label."""

    target: Label
    unless: Buffer | None = None
    """A single bool that stops the jump if it is true. Without one, the jump is always taken."""
    is_counted: bool = False
    """Whether it closes a loop that ends after a number of iterations which no data can change."""

    def reads(self) -> list[Buffer]:
        return [self.unless] if self.unless else []


Step = Computation | Jump | Label


@dataclass(eq=False, kw_only=True)
class AttentionBuffers:
    """Where attention in bfloat16 keeps what it has rounded, for verification to read. Its driver fills this in."""

    operands: list[Buffer] = field(default_factory=list)
    """The query, the key and the value."""
    result: Buffer | None = None
    """The result, laid out with the rows before the heads."""


@dataclass
class Program:
    """The steps of one entry, or of one variant of it, in the order in which they run."""

    steps: list[Step] = field(default_factory=list)
    definitions: dict[Buffer, Store] = field(default_factory=dict)
    """The loop that defined each buffer before fusion."""
    axis_count: int = 0
    """How many dynamic axes the entry has."""
    size_slots: dict[Buffer, int] = field(default_factory=dict)
    """The cell of each size that depends on the data, and its slot among the sizes. These follow the axes' slots."""
    lineages: Lineages = field(default_factory=Lineages)
    """The learned tensors of the whole build."""
    dequantised: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    """The constants that the model computes from quantised values, each with its scales."""
    bfloat16_attention: dict[int, AttentionBuffers] = field(default_factory=dict)
    """The buffers of each attention in bfloat16, by the key of its node."""
    is_batch_invariant: bool = False
    """Whether attention must round a query alike, however many others it is computed with."""

    @property
    def computations(self) -> list[Computation]:
        return [step for step in self.steps if isinstance(step, Computation)]

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def may_not_end(self) -> bool:
        """Whether it has a loop that only the data can stop."""
        jumps = [step for step in self.steps if isinstance(step, Jump) and not step.is_counted]
        return any(self.steps.index(jump.target) < self.steps.index(jump) for jump in jumps)
