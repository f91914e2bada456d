"""Describe how a kernel's loops run. The `schedule` pass decides all of it, so that emitting C decides nothing."""

from dataclasses import dataclass

import torch

from opcarve.native.ir.buffers import Buffer, Shape
from opcarve.native.ir.index import Index, Var, ceil_divide, interval, product
from opcarve.native.ir.values import Reduce, Value

LONG_SUM = 256
"""A sum of more terms than this accumulates in float64, to stay as accurate as eager's pairwise sums."""
LONG_SUM_WITHOUT_DOUBLES = 16384
"""The same limit for a core that has float64 only in software."""
_MIN_LANES = 4
"""The fewest floats that any CPU's vector holds."""


@dataclass(frozen=True)
class Loop:
    """One loop of a nest, which may go by vectors or be unrolled."""

    variable: Var
    vector: bool = False
    unrolled: bool = False


@dataclass(frozen=True, kw_only=True)
class Tasks:
    """An outermost loop that is cut into chunks, which threads share."""

    loop: Loop
    joins: tuple[Var, ...]
    """The variables that the loop counts through as one. If there are none, the body uses the loop's own variable."""
    chunk: int
    """How many iterations make one task."""
    max_serial_tasks: int
    """Up to this many tasks, the calling thread is done before another could help."""

    @property
    def count(self) -> Index:
        return ceil_divide(self.loop.variable.extent, self.chunk)


@dataclass(frozen=True, kw_only=True)
class Nest:
    """The loops around one store, the outermost first. Every index in it is an offset into a buffer's storage."""

    tasks: Tasks | None = None
    loops: tuple[Loop, ...]
    out: Buffer
    index: Shape
    value: Value


@dataclass(frozen=True, eq=False)
class ScheduledReduce(Reduce):
    """A reduction together with how its loops run."""

    vector: bool
    """Whether its last loop goes by vectors. Inside a vector loop it never does: each lane has a reduction."""
    unrolled: bool
    """Whether its loops are written out, so that a window's tests for the edges move out of the loop over channels."""
    longest: int
    """The most terms that one float32 sum may have."""

    def needs_float64(self, by_vectors: bool) -> bool:
        """Return whether this is a float32 sum of too many terms. By vectors, each lane sums only a share of them."""
        _, terms = interval(product(variable.extent for variable in self.variables))
        most_terms = self.longest * _MIN_LANES if by_vectors else self.longest
        return self.combine == "add" and self.dtype == torch.float32 and terms > most_terms
