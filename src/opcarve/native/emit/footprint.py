"""The memory that a context takes, as csrc/runtime.h lays it out, and the size of each buffer in it."""

from collections.abc import Collection

from opcarve.native import headers
from opcarve.native.emit.body import Bindings, Body
from opcarve.native.emit.tables import (
    Layout,
    Tables,
    arena_bytes,
    data_dependent_count,
    scratch_floats,
    size_counts,
    slot_counts,
)
from opcarve.native.ir.index import UNBOUNDED, Index, Size, interval
from opcarve.native.ir.terms import rewrite
from opcarve.native.memory.arena import aligned, byte_count

_CONTEXT_BYTES, _TABLE_ITEM_BYTES, _OWN_BLOCKS = 768, 8, 3
"""OC_CONTEXT_BYTES, OC_TABLE_ITEM_BYTES and OC_FIRST_IO_BLOCK. A model's header stands alone, so it cannot name them."""
_BARE = headers.constants("bare.h")


def _largest(index: Index) -> int:
    """No less than any value that a size takes. An axis without an upper end counts at its example."""
    bounded = rewrite(index, lambda term: term.example if isinstance(term, Size) and term.high >= UNBOUNDED else term)
    return max(interval(bounded)[1], 0)


def _late_bytes(layouts: Collection[Layout]) -> int:
    """Each late slot as large as any entry can make it."""
    slots: dict[int, int] = {}
    for layout in layouts:
        needs = {-1: [4 * _largest(floats) for floats in scratch_floats(layout.lowered.program, late=True)]}
        needs |= enumerate(
            [_largest(each.count) * each.dtype.itemsize or 1 for each in slot] for slot in layout.arena.late
        )
        slots |= {number: max([slots.get(number, 0), *each]) for number, each in needs.items()}
    return sum(map(aligned, slots.values()))


def memory_bytes(layouts: Collection[Layout], program: Tables) -> int:
    """NAME_MEMORY_BYTES: enough for one thread at every size."""
    sizes = sum(size_counts(layouts).values())
    slots = sum(slot_counts(layouts).values()) + data_dependent_count(layouts)
    blocks = _OWN_BLOCKS + max(len(layout.ports) for layout in layouts) + slots
    buffers = max((len(row.buffers) for row in program.rows), default=0)
    table_bytes = aligned(_TABLE_ITEM_BYTES * (2 * sizes + slots + 1 + blocks + buffers))
    state_bytes = sum(aligned(byte_count(buffer)) for buffer in program.buffers("state"))
    return _CONTEXT_BYTES + table_bytes + state_bytes + arena_bytes(layouts, _largest) + _late_bytes(layouts)


def bare_memory_bytes(layouts: Collection[Layout], program: Tables) -> int:
    """NAME_MEMORY_BYTES as csrc/bare.h lays it out."""
    buffers = max((len(row.buffers) for row in program.rows), default=0)
    pointers = _OWN_BLOCKS + max(len(layout.ports) for layout in layouts) + buffers
    own = _BARE["OC_BARE_CONTEXT_BYTES"] + aligned(_BARE["OC_BARE_POINTER_BYTES"] * pointers)
    return own + sum(aligned(byte_count(buffer)) for buffer in program.buffers("state")) + arena_bytes(layouts)


def largest_buffers(program: Tables, count: int = 4) -> str:
    """For a message: the buffers that take the most memory, each by the call that fills it."""
    named = dict.fromkeys(program.buffers("state"), "state")
    for row in program.rows:
        if row.kernel and row.kernel.out.storage.role == "temporary" and row.kernel.origins:
            origin = row.kernel.origins[-1]
            named[row.kernel.out.storage] = f"{origin.op} in {origin.site.module or origin.site}"
    sizes = {buffer: _largest(buffer.count) * buffer.dtype.itemsize for buffer in named}
    largest = sorted(named, key=lambda buffer: -sizes[buffer])[:count]
    return ", ".join(f"{named[buffer]} ({sizes[buffer]:,})" for buffer in largest) or "none but scratch"


def place_bytes_body(layouts: Collection[Layout], program: Tables) -> str:
    """The cases of a switch over places, for csrc/sanitize.h. The caller's own buffers have none."""
    ports = {buffer for layout in layouts for buffer in layout.ports.values()}
    cases: dict[Index, list[str]] = {}
    for place, buffer in enumerate(buffer for row in program.rows for buffer in row.buffers):
        if buffer not in ports and buffer.role != "size":
            cases.setdefault(buffer.count * buffer.dtype.itemsize, []).append(f"case {place}:")
    body = Body(Bindings(), sizes="sizes")
    with body.block("switch (place)"):
        for size, labels in cases.items():
            with body.block(" ".join(labels), sealed=True):
                body.line(f"return {body.index(size)};")
    return body.text()
