"""Places a program's temporaries. They share one arena by their lifetimes, so that a run allocates nothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import depends_on_data, example
from opcarve.native.ir.program import Jump, PartialMap, Program
from opcarve.native.passes.dataflow import touched

ALIGNMENT = 64


def aligned(count: int) -> int:
    """Round a number of bytes up to the alignment of every buffer."""
    return -(-count // ALIGNMENT) * ALIGNMENT


def byte_count(buffer: Buffer) -> int:
    """Return a buffer's bytes at the example sizes."""
    return example(buffer.count) * buffer.dtype.itemsize


@dataclass
class Arena:
    """An Arena holds the places of one program's temporaries."""

    offsets: dict[Buffer, int] = field(default_factory=dict)
    """The offset of each buffer of fixed size."""
    bytes: int = 0
    """The bytes that the buffers of fixed size need."""
    slots: list[list[Buffer]] = field(default_factory=list)
    """Buffers of dynamic size, in groups that are never live together. A slot is as large as its largest buffer."""
    data_dependent_slots: list[list[Buffer]] = field(default_factory=list)
    """The same for buffers whose size depends on the data. An output that the context owns has a slot to itself."""

    def data_dependent_slot_numbers(self) -> dict[Buffer, int]:
        return {buffer: number for number, slot in enumerate(self.data_dependent_slots) for buffer in slot}


def _lifetimes(program: Program) -> dict[Buffer, tuple[int, int]]:
    """Return the first and the last step at which each temporary is live."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for now, step in enumerate(program.steps):
        for buffer in touched(step):
            if buffer.role == "temporary":
                first, _ = lifetimes.get(buffer, (now, now))
                lifetimes[buffer] = first, now
        if isinstance(step, Jump) and (start := program.steps.index(step.target)) < now:
            # What a loop reads from before it must outlast every iteration.
            lifetimes |= {buffer: (first, now) for buffer, (first, last) in lifetimes.items() if first < start <= last}
            # So must a result that each iteration writes a part of.
            filled = (inner.out for inner in program.steps[start:now] if isinstance(inner, PartialMap))
            lifetimes |= {buffer: (min(lifetimes[buffer][0], start), now) for buffer in filled if buffer in lifetimes}
    return lifetimes


def _place_at_lowest_offset(arena: Arena, buffer: Buffer, conflicts: set[Buffer]) -> None:
    offset, size = 0, aligned(byte_count(buffer))
    for placed in sorted(conflicts & arena.offsets.keys(), key=arena.offsets.__getitem__):
        if offset + size > arena.offsets[placed]:
            offset = max(offset, arena.offsets[placed] + aligned(byte_count(placed)))
    arena.offsets[buffer] = offset
    arena.bytes = max(arena.bytes, offset + size)


def _place_in_first_free_slot(slots: list[list[Buffer]], buffer: Buffer, conflicts: set[Buffer]) -> None:
    for slot in slots:
        if conflicts.isdisjoint(slot):
            slot.append(buffer)
            return
    slots.append([buffer])


def plan_arena(program: Program, owned_outputs: Iterable[Buffer] = ()) -> Arena:
    """Place the temporaries, largest first, each at the lowest place that is free for its whole life."""
    lifetimes, arena = _lifetimes(program), Arena()
    live_at: list[list[Buffer]] = [[] for _ in program.steps]
    for buffer in sorted(lifetimes, key=lambda buffer: -byte_count(buffer)):
        first, last = lifetimes[buffer]
        life = live_at[first : last + 1]
        conflicts = {placed for live in life for placed in live}
        if isinstance(buffer.count, int):
            _place_at_lowest_offset(arena, buffer, conflicts)
        else:
            slots = arena.data_dependent_slots if depends_on_data(buffer.count) else arena.slots
            _place_in_first_free_slot(slots, buffer, conflicts)
        for live in life:
            live.append(buffer)
    arena.data_dependent_slots += [[output] for output in owned_outputs]
    return arena
