"""Prints NAME_kernels.c: the kernels, and the tables by which the runtime's run.h calls them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from opcarve.common.records.manifest import UNNAMED_ENTRY
from opcarve.native.emit import entry_functions, text
from opcarve.native.emit.body import VALUE_MARK
from opcarve.native.emit.sources import render
from opcarve.native.emit.tables import Tables
from opcarve.native.emit.weights_file import WeightsLayout
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.program import DriverCall
from opcarve.native.memory.arena import ALIGNMENT, aligned, byte_count
from opcarve.native.memory.plan import MemoryPlan

_IDENTITY_MARK = "@IDENTITY@"
_ABSENT = -1
"""The runtime's tables have this where there is no offset or slot."""


class _State(NamedTuple):
    """A _State holds the fields of an oc_state."""

    offset: int
    bytes: int
    initial: int


def _starts(counts: Mapping[str, int]) -> dict[str, int]:
    """Return where each entry's items begin, when they follow those of the entries before it."""
    return dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))


def _states(tables: Tables, weights: WeightsLayout) -> dict[Buffer, _State]:
    """Return the buffers of the state, which lie one after another in the order of their first use."""
    states, offset = {}, 0
    for buffer in tables.buffers("state"):
        states[buffer] = _State(offset, byte_count(buffer), weights.offsets.get(buffer, _ABSENT))
        offset += aligned(byte_count(buffer))
    return states


def _places(memory: MemoryPlan, weights: WeightsLayout, states: Mapping[Buffer, _State]) -> dict[Buffer, str]:
    """Return each buffer's oc_place: its block of memory, and its offset there."""

    def in_block(block: str, offsets: Mapping[Buffer, int]) -> dict[Buffer, str]:
        return {buffer: f"{{{block}, {offset // ALIGNMENT}}}" for buffer, offset in offsets.items()}

    def in_own_blocks(first: int, slots: list[list[Buffer]]) -> dict[Buffer, str]:
        numbered = enumerate(slots, first)
        return {buffer: f"{{OC_FIRST_IO_BLOCK + {number}, 0}}" for number, slot in numbered for buffer in slot}

    first_slots = _starts(memory.slot_counts)
    slot_count = sum(memory.slot_counts.values())
    places = in_block("OC_WEIGHTS", weights.offsets)
    for layout in memory.layouts.values():
        places |= in_block("OC_ARENA", layout.arena.offsets)
        places |= in_own_blocks(0, [[buffer] for buffer in layout.io.values()])
        places |= in_own_blocks(memory.max_io_count + first_slots[layout.entry], layout.arena.slots)
        places |= in_own_blocks(memory.max_io_count + slot_count, layout.arena.data_dependent_slots)
        places |= {cell: f"{{OC_SIZE_BLOCK, {slot}}}" for cell, slot in layout.lowered.program.size_slots.items()}
    return places | in_block("OC_STATE", {buffer: state.offset for buffer, state in states.items()})


def _entry_values(memory: MemoryPlan, tables: Tables, faults: list[str]) -> list[dict[str, Any]]:
    """Return the fields of each graph's oc_entry. The messages for sizes that an entry refuses join `faults`."""
    first_sizes, first_slots = _starts(memory.size_counts), _starts(memory.slot_counts)
    layouts = list(memory.layouts.values())
    entries = []
    for key, layout in memory.layouts.items():
        lowered, arena = layout.lowered, layout.arena
        is_entry = layout.entry == key
        domains = {number: variant.lowered.domain for number, variant in enumerate(layouts) if variant.entry == key}
        slots = arena.data_dependent_slot_numbers()
        entries.append(
            {
                "name": "" if layout.entry == UNNAMED_ENTRY else layout.entry,
                "is_entry": is_entry,
                "steps": tables.spans[key],
                "first_size": first_sizes[layout.entry],
                "first_slot": first_slots[layout.entry],
                "axes": lowered.axes if is_entry else (),
                "io": {name: (buffer, slots.get(buffer, _ABSENT)) for name, buffer in layout.io.items()},
                "input_count": len(lowered.inputs),
                "arena": arena,
                "measure": entry_functions.measure_body(lowered.program, arena),
                "shape": entry_functions.shape_body(list(layout.io.values())),
                "choose": entry_functions.choose_body(domains, faults) if domains else None,
                "room": entry_functions.room_body(tables, tables.spans[key], arena),
            }
        )
    return entries


def _included_headers(tables: Tables) -> list[str]:
    included = {header for row in tables.rows if isinstance(row.kernel, DriverCall) for header in row.kernel.headers}
    if any("oc_special_" in function.code.text for function in tables.functions):
        included.add("special.h")
    return sorted(included)


def kernels_source(name: str, memory: MemoryPlan, tables: Tables, weights: WeightsLayout, prints_numbers: bool) -> str:
    """Return NAME_kernels.c, still without the build's identity, which `identity.py` computes from this text.

    A runtime that cannot print a number gets messages that do not quote the index that was out of range.
    """
    states = _states(tables, weights)
    faults = list(tables.faults)
    entries = _entry_values(memory, tables, faults)
    if not prints_numbers:
        faults = [message.replace(f"index {VALUE_MARK}", "an index") for message in faults]
    generators = (layout.lowered.generator for layout in memory.layouts.values())
    values = {
        "name": name,
        "identity": _IDENTITY_MARK,
        "headers": _included_headers(tables),
        "tables": tables,
        "memory": memory,
        "places": _places(memory, weights, states),
        "entries": entries,
        "faults": faults,
        "place_bytes": entry_functions.place_bytes_body(memory, tables),
        "states": list(states.values()),
        "state_bytes": tables.state_bytes,
        "generator": next((states[generator].offset for generator in generators if generator in states), _ABSENT),
        "weight_bytes": weights.size,
    }
    return text.wrap_c(render("kernels.c", values))


def with_identity(source: str, identity: str) -> str:
    """Put the build's identity into the text of `kernels_source`. A name of the model's may look like the mark."""
    before, _, after = source.rpartition(_IDENTITY_MARK)
    return before + identity + after
