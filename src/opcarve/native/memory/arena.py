"""Where every buffer lives. Temporaries share one arena by lifetime, so a run allocates nothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import depends_on_data, example
from opcarve.native.ir.program import Jump, Kernel, Program, Step

ALIGNMENT = 64


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def byte_count(buffer: Buffer) -> int:
    """For the example sizes."""
    return example(buffer.count) * buffer.dtype.itemsize


def touched(step: Step) -> Iterable[Buffer]:
    if isinstance(step, Kernel):
        yield step.out.storage
    yield from (buffer.storage for buffer in step.reads())


@dataclass
class Arena:
    offsets: dict[Buffer, int] = field(default_factory=dict)
    bytes: int = 0
    slots: list[list[Buffer]] = field(default_factory=list)
    """Buffers of dynamic size, in groups that are never alive together. A slot is as large as its largest."""
    late: list[list[Buffer]] = field(default_factory=list)
    """The same for buffers whose size depends on the data. An output that the context owns has a slot to itself."""


def _lifetimes(program: Program) -> dict[Buffer, tuple[int, int]]:
    spans: dict[Buffer, tuple[int, int]] = {}
    for time, step in enumerate(program.steps):
        for buffer in touched(step):
            if buffer.role == "temporary":
                spans[buffer] = spans.get(buffer, (time, time))[0], time
        if isinstance(step, Jump) and (start := program.steps.index(step.target)) < time:
            # What a loop reads from before it must outlast every pass.
            spans |= {buffer: (born, time) for buffer, (born, dies) in spans.items() if born < start <= dies}
    return spans


def _share_slot(slots: list[list[Buffer]], buffer: Buffer, neighbours: set[Buffer]) -> None:
    if (slot := next((slot for slot in slots if neighbours.isdisjoint(slot)), None)) is not None:
        slot.append(buffer)
    else:
        slots.append([buffer])


def plan_arena(program: Program, owned: Iterable[Buffer] = ()) -> Arena:
    """Largest first, each at the lowest place that is free for its whole life."""
    spans, arena = _lifetimes(program), Arena()
    alive: list[list[Buffer]] = [[] for _ in program.steps]
    for buffer in sorted(spans, key=lambda buffer: -byte_count(buffer)):
        life = alive[spans[buffer][0] : spans[buffer][1] + 1]
        neighbours = {other for moment in life for other in moment}
        if isinstance(buffer.count, int):
            offset, size = 0, aligned(byte_count(buffer))
            for other in sorted(neighbours & arena.offsets.keys(), key=arena.offsets.__getitem__):
                if offset + size > arena.offsets[other]:
                    offset = max(offset, arena.offsets[other] + aligned(byte_count(other)))
            arena.offsets[buffer] = offset
            arena.bytes = max(arena.bytes, offset + size)
        else:
            _share_slot(arena.late if depends_on_data(buffer.count) else arena.slots, buffer, neighbours)
        for moment in life:
            moment.append(buffer)
    arena.late += [[output] for output in owned]
    return arena
