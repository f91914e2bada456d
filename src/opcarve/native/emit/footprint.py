"""Adds up NAME_MEMORY_BYTES: the planned buffers, and the runtime's own tables around them."""

from opcarve.native import headers
from opcarve.native.emit.tables import Tables
from opcarve.native.memory.arena import aligned
from opcarve.native.memory.plan import MemoryPlan, upper_bound

# These are the runtime's OC_CONTEXT_BYTES, OC_TABLE_ITEM_BYTES and OC_FIRST_IO_BLOCK. A model's header stands alone,
# so it cannot name them.
_CONTEXT_BYTES = 768
_TABLE_ITEM_BYTES = 8
_FIRST_IO_BLOCK = 3
_BARE_METAL = headers.constants("bare.h")


def context_bytes(memory: MemoryPlan, tables: Tables) -> int:
    """Return enough memory for one thread at every size, as runtime.h lays it out."""
    sizes = sum(memory.size_counts.values())
    slots = sum(memory.slot_counts.values()) + memory.data_dependent_count
    blocks = _FIRST_IO_BLOCK + memory.max_io_count + slots
    table_bytes = aligned(_TABLE_ITEM_BYTES * (2 * sizes + slots + 1 + blocks + tables.max_places))
    buffer_bytes = tables.state_bytes + memory.arena_bytes(upper_bound) + memory.data_dependent_bytes()
    return _CONTEXT_BYTES + table_bytes + buffer_bytes


def bare_metal_bytes(memory: MemoryPlan, tables: Tables) -> int:
    """Return the exact memory of a microcontroller's context, as bare.h lays it out."""
    pointers = _FIRST_IO_BLOCK + memory.max_io_count + tables.max_places
    table_bytes = aligned(_BARE_METAL["OC_BARE_POINTER_BYTES"] * pointers)
    return _BARE_METAL["OC_BARE_CONTEXT_BYTES"] + table_bytes + tables.state_bytes + memory.arena_bytes()
