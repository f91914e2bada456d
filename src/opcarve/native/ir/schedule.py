"""How a kernel's loops run. `passes/schedule.py` decides all of it, so that printing C decides nothing."""

from dataclasses import dataclass

import torch

from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.index import Index, Var, ceil_divide, interval, product
from opcarve.native.ir.values import Reduce, Value

LONG_SUM = 256
"""A sum of more terms than this accumulates in float64, to stay as accurate as eager's pairwise sums."""
LONG_SUM_WITHOUT_DOUBLES = 16384
"""The same for a core that has float64 only in software."""


@dataclass(frozen=True)
class Loop:
    variable: Var
    vector: bool = False
    unrolled: bool = False


@dataclass(frozen=True, kw_only=True)
class Tasks:
    """An outermost loop that is dealt out to threads."""

    loop: Loop
    joins: tuple[Var, ...]
    """The variables that it counts through together. With none, the body uses its own."""
    chunk: int
    """Turns of the loop in one task."""
    max_serial_tasks: int
    """Up to this many tasks, the calling thread is done before another could help."""

    @property
    def count(self) -> Index:
        return ceil_divide(self.loop.variable.extent, self.chunk)


@dataclass(frozen=True, kw_only=True)
class Nest:
    """Loops, the outermost first, around one store. Every index in it is an offset into the buffer that stores it."""

    tasks: Tasks | None = None
    loops: tuple[Loop, ...]
    out: Buffer
    index: Shape
    value: Value


@dataclass(frozen=True, eq=False)
class ScheduledReduce(Reduce):
    vector: bool
    """Whether its last loop goes by vectors. Inside a vector loop it never does: each lane has a reduction."""
    unrolled: bool
    """Whether its loops are written out, so that a window's tests for the edges move out of the loop over channels."""
    longest: int
    """The most terms that one float32 sum may have."""

    def needs_float64(self, by_vectors: bool) -> bool:
        """By vectors, the terms are spread over at least four sums."""
        terms = interval(product(each.extent for each in self.variables))[1]
        return self.combine == "add" and self.dtype == torch.float32 and terms > self.longest * (4 if by_vectors else 1)
