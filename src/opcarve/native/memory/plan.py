"""The stage that plans memory: an arena for every graph of a build, and what the context needs to hold them all."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from opcarve.common.records.manifest import FROM_DATA
from opcarve.native.frontend.lower import Lowered, variants_of
from opcarve.native.frontend.signature import Signature, describe, io_buffers
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import UNBOUNDED, Index, Size, depends_on_data, example, interval
from opcarve.native.ir.program import DriverCall, Program
from opcarve.native.ir.terms import rewrite
from opcarve.native.memory.arena import Arena, aligned, plan_arena

FLOAT_BYTES = 4
"""Drivers count their scratch in floats."""
WEIGHTS_HEADER_BYTES = 64
"""The bytes of the weights file before its first tensor."""


def upper_bound(size: Index) -> int:
    """Return a number that a size never exceeds. An axis without an upper end counts at its example."""
    bounded = rewrite(size, lambda term: term.example if isinstance(term, Size) and term.high >= UNBOUNDED else term)
    _, highest = interval(bounded)
    return max(highest, 0)


def scratch_floats(program: Program, *, data_dependent: bool = False) -> list[Index]:
    """Return the distinct needs for scratch that the caller's sizes decide, or else those that depend on the data."""
    needs = dict.fromkeys(kernel.scratch for kernel in program.kernels if isinstance(kernel, DriverCall))
    return [floats for floats in needs if depends_on_data(floats) == data_dependent]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A Layout says where one graph, which is an entry or a further variant of one, keeps its buffers."""

    entry: str
    lowered: Lowered
    io: dict[str, Buffer]
    """The inputs and outputs, in the order of the C API."""
    arena: Arena


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """A MemoryPlan holds the layout of every graph of a build. Entries take turns in the same working memory."""

    layouts: Mapping[str, Layout]
    """The layouts, by the keys of the graphs."""
    signatures: Mapping[str, Signature]
    """The signature of each entry, which its variants share."""

    def _most_by_entry(self, count: Callable[[Layout], int]) -> dict[str, int]:
        """An entry's variants never run together, so they share as many sizes or slots as the neediest has."""
        most: dict[str, int] = {}
        for layout in self.layouts.values():
            most[layout.entry] = max(most.get(layout.entry, 0), count(layout))
        return most

    @property
    def size_counts(self) -> dict[str, int]:
        """How many sizes each entry has, those that depend on the data included."""
        return self._most_by_entry(lambda layout: len(layout.lowered.axes) + len(layout.lowered.program.size_slots))

    @property
    def slot_counts(self) -> dict[str, int]:
        """How many slots for buffers of dynamic size each entry has."""
        return self._most_by_entry(lambda layout: len(layout.arena.slots))

    @property
    def data_dependent_count(self) -> int:
        """The number of data-dependent slots, which all entries share. The last is for scratch."""
        if not any(layout.lowered.program.size_slots for layout in self.layouts.values()):
            return 0
        return max(len(layout.arena.data_dependent_slots) for layout in self.layouts.values()) + 1

    @property
    def max_io_count(self) -> int:
        return max(len(layout.io) for layout in self.layouts.values())

    def scratch_bytes(self, value_of: Callable[[Index], int] = example) -> int:
        """Return the bytes of one thread's scratch, by default at the example sizes."""
        needs = [floats for layout in self.layouts.values() for floats in scratch_floats(layout.lowered.program)]
        return aligned(FLOAT_BYTES * max(map(value_of, needs), default=0))

    def arena_bytes(self, value_of: Callable[[Index], int] = example) -> int:
        """Return the working memory of one thread, with its scratch, by default at the example sizes."""

        def slot_bytes(slot: list[Buffer]) -> int:
            return aligned(max(value_of(buffer.count) * buffer.dtype.itemsize for buffer in slot))

        arenas = (layout.arena for layout in self.layouts.values())
        return max(arena.bytes + sum(map(slot_bytes, arena.slots)) for arena in arenas) + self.scratch_bytes(value_of)

    def data_dependent_bytes(self) -> int:
        """Return the bytes of the data-dependent slots, with each as large as any entry can make it."""
        scratch = 0
        slots: dict[int, int] = defaultdict(int)
        for layout in self.layouts.values():
            for floats in scratch_floats(layout.lowered.program, data_dependent=True):
                scratch = max(scratch, FLOAT_BYTES * upper_bound(floats))
            for buffer, number in layout.arena.data_dependent_slot_numbers().items():
                slots[number] = max(slots[number], upper_bound(buffer.count) * buffer.dtype.itemsize, 1)
        return aligned(scratch) + sum(map(aligned, slots.values()))


def plan_memory(graphs: Mapping[str, Lowered]) -> MemoryPlan:
    """Plan the arena of every graph, once its program is scheduled."""
    entries = [key for key, lowered in graphs.items() if lowered.variant_of is None]
    signatures = {entry: describe(list(variants_of(entry, graphs).values())) for entry in entries}
    layouts = {}
    for key, lowered in graphs.items():
        entry = lowered.variant_of or key
        io = io_buffers(lowered)
        owned_outputs = [io[spec.name] for spec in signatures[entry].outputs if FROM_DATA in spec.shape]
        layouts[key] = Layout(entry=entry, lowered=lowered, io=io, arena=plan_arena(lowered.program, owned_outputs))
    return MemoryPlan(layouts=layouts, signatures=signatures)
