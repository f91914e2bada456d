"""The text files of a build folder."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from importlib.resources import files
from typing import Any

import jinja2
import torch

from opcarve.capture.eager.model import unique
from opcarve.common.records.manifest import FROM_DATA, UNNAMED_ENTRY, interface_digest, qualified_name
from opcarve.native import headers
from opcarve.native.emit import footprint, tables, text
from opcarve.native.emit.body import VALUE_MARK
from opcarve.native.emit.entry_functions import choose_body
from opcarve.native.emit.tables import Layout, Tables
from opcarve.native.emit.weights import WeightsFile
from opcarve.native.extension import ExtraCApi
from opcarve.native.frontend.lower import Lowered
from opcarve.native.frontend.signature import Signature, as_json
from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.program import DriverCall
from opcarve.native.memory.arena import ALIGNMENT, aligned, byte_count
from opcarve.native.toolchain.compilers import KERNEL_FLAGS, SMALL_KERNEL_FLAGS, cpu_flags
from opcarve.native.toolchain.targets import Target, kernel_units

HEADERS = "opcarve"
"""The subfolder for the C that ships as written."""
_WEIGHTS, _ARENA, _STATE, _PORTS = range(4)
_TYPED_ARRAYS = {
    "float16": "Uint16Array",
    "float32": "Float32Array",
    "float64": "Float64Array",
    "complex64": "Float32Array",
    "complex128": "Float64Array",
    "int8": "Int8Array",
    "int16": "Int16Array",
    "int32": "Int32Array",
    "int64": "BigInt64Array",
    "uint8": "Uint8Array",
    "bool": "Uint8Array",
}

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("opcarve.native.emit"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_environment.filters |= {"string": text.string, "comment": text.comment}


def _render(template: str, **values: Any) -> str:
    return _environment.get_template(f"{template}.jinja").render(**values)


def _extra_texts(name: str, extra: ExtraCApi | None) -> dict[str, str]:
    parts = ("declarations", "definitions", "js_helpers", "js_methods")
    texts = dict.fromkeys(parts, "")
    for part in parts:
        if extra and (path := getattr(extra, part)):
            texts[part] = _environment.from_string(path.read_text(encoding="utf-8")).render(extra.values, name=name)
    return texts


def api_suffixes() -> set[str]:
    """What follows `NAME_` in the functions, types and constants of every model's header, in lower case."""
    folder = files("opcarve.native.emit").joinpath("templates")
    parts = (
        folder.joinpath(f"{each}.h.jinja").read_text(encoding="utf-8") for each in ("preamble", "entries", "model")
    )
    return set(re.findall(r"\{\{ name \}\}_(\w+)", "".join(parts).lower()))


def _starts(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))


def _entry_tables(layouts: Mapping[str, Layout], program: Tables, faults: list[str]) -> list[dict[str, Any]]:
    """The fields of each oc_entry. An entry's sizes and slots follow those of the entries before it."""
    first_sizes, first_slots = (
        _starts(counts(layouts.values())) for counts in (tables.size_counts, tables.slot_counts)
    )
    entries = []
    for key, layout in layouts.items():
        lowered, arena = layout.lowered, layout.arena
        domains = {number: each.lowered.domain for number, each in enumerate(layouts.values()) if each.entry == key}
        late = {buffer: number for number, slot in enumerate(arena.late) for buffer in slot}
        entries.append(
            {
                "name": "" if layout.entry == UNNAMED_ENTRY else layout.entry,
                "public": layout.entry == key,
                "steps": program.spans[key],
                "first_size": first_sizes[layout.entry],
                "first_slot": first_slots[layout.entry],
                "axes": lowered.axes if layout.entry == key else (),
                "ports": {name: (buffer, late.get(buffer, -1)) for name, buffer in layout.ports.items()},
                "input_count": len(lowered.inputs),
                "arena": arena,
                "measure": tables.measure_body(lowered.program, arena),
                "shape": tables.shape_body(list(layout.ports.values())),
                "choose": choose_body(domains, faults) if domains else None,
                "room": tables.room_body({number: program.rows[number] for number in program.spans[key]}, arena),
            }
        )
    return entries


def _in_slots(slots: list[list[Buffer]], first_block: int) -> dict[Buffer, tuple[int, int]]:
    return {buffer: (block, 0) for block, slot in enumerate(slots, first_block) for buffer in slot}


def kernels_source(name: str, layouts: Mapping[str, Layout], program: Tables, weights: WeightsFile, bare: bool) -> str:
    """NAME_kernels.c, with `@IDENTITY@` where the build's identity goes. A `bare` runtime cannot print a number."""
    max_io_count = max(len(layout.ports) for layout in layouts.values())
    slot_counts, faults = tables.slot_counts(layouts.values()), list(program.faults)
    slot_count = sum(slot_counts.values())
    places = {buffer: (_WEIGHTS, offset) for buffer, offset in weights.offsets.items()}
    cells: dict[Buffer, str] = {}
    for layout in layouts.values():
        places |= {buffer: (_ARENA, offset) for buffer, offset in layout.arena.offsets.items()}
        places |= {buffer: (_PORTS + number, 0) for number, buffer in enumerate(layout.ports.values())}
        places |= _in_slots(layout.arena.slots, _PORTS + max_io_count + _starts(slot_counts)[layout.entry])
        places |= _in_slots(layout.arena.late, _PORTS + max_io_count + slot_count)
        cells |= {cell: f"{{OC_SIZE_BLOCK, {slot}}}" for cell, slot in layout.lowered.program.size_slots.items()}
    states, state_bytes = [], 0
    for buffer in program.buffers("state"):
        places[buffer] = _STATE, state_bytes
        states.append((state_bytes, byte_count(buffer), weights.offsets.get(buffer, -1)))
        state_bytes += aligned(byte_count(buffer))
    generators = [each.lowered.generator for each in layouts.values() if each.lowered.generator]
    included = {name for row in program.rows if isinstance(row.kernel, DriverCall) for name in row.kernel.headers}
    if any("oc_special_" in function.source for function in program.functions):
        included.add("special.h")
    return _render(
        "kernels.c",
        name=name,
        headers=sorted(included),
        program=program,
        places={buffer: f"{{{block}, {offset // ALIGNMENT}}}" for buffer, (block, offset) in places.items()} | cells,
        entries=_entry_tables(layouts, program, faults),
        faults=[each.replace(f"index {VALUE_MARK}", "an index") for each in faults] if bare else faults,
        size_count=sum(tables.size_counts(layouts.values()).values()),
        data_dependent_count=tables.data_dependent_count(layouts.values()),
        max_io_count=max_io_count,
        slot_count=slot_count,
        place_bytes=footprint.place_bytes_body(layouts.values(), program),
        states=states,
        state_bytes=state_bytes,
        generator=next((places[each][1] for each in generators if each in places), -1),
        weight_bytes=weights.size,
    )


def _tied_axes(signature: Signature) -> dict[str, str]:
    """Each axis that shares the size of an earlier one, with the first of those."""
    leading = {axis.slot: axis.name for axis in reversed(signature.axes)}
    return {axis.name: leading[axis.slot] for axis in signature.axes if axis.name != leading[axis.slot]}


def _entry_interface(entry: str, signature: Signature, *, only: bool) -> dict[str, Any]:
    ports = [*signature.inputs, *signature.outputs]
    types = [dtypes.C_TYPES[getattr(torch, port.dtype)] for port in ports]
    writable = [port.mutated or number >= len(signature.inputs) for number, port in enumerate(ports)]
    return {
        "name": entry,
        "prefix": qualified_name(entry, ""),
        "functions": list(dict.fromkeys([entry, UNNAMED_ENTRY])) if only else [entry],
        "ports": ports,
        "input_count": len(signature.inputs),
        "owned": [number >= len(signature.inputs) and FROM_DATA in port.shape for number, port in enumerate(ports)],
        "axes": {axis.name: axis for axis in signature.axes},
        "tied": _tied_axes(signature),
        "types": [kind if writes else f"const {kind}" for kind, writes in zip(types, writable, strict=True)],
        "parameters": unique([text.identifier(port.name) for port in ports]),
        "item_bytes": [getattr(torch, port.dtype).itemsize for port in ports],
        "signature": asdict(signature),
    }


def _element_counts(entries: list[dict[str, Any]]) -> dict[str, str]:
    """For each buffer of fixed size, the middle of its macro's name, and the product of its sizes."""
    counts = [
        (parameter if function == UNNAMED_ENTRY else f"{function}_{parameter}", " * ".join(map(str, port.shape)) or "1")
        for entry in entries
        for function in entry["functions"]
        for port, parameter in zip(entry["ports"], entry["parameters"], strict=True)
        if all(isinstance(size, int) for size in port.shape)
    ]
    return dict(zip(unique([name.upper() for name, _ in counts]), (count for _, count in counts), strict=True))


def _interface(name: str, signatures: Mapping[str, Signature]) -> dict[str, Any]:
    entries = [_entry_interface(entry, each, only=len(signatures) == 1) for entry, each in signatures.items()]
    return {
        "name": name,
        "entries": entries,
        "named": UNNAMED_ENTRY not in signatures,
        "owns_outputs": any(any(entry["owned"]) for entry in entries),
        "counts": _element_counts(entries),
        "digest": interface_digest(as_json(signatures)),
        "arrays": {port.dtype: _TYPED_ARRAYS[port.dtype] for entry in entries for port in entry["ports"]},
    }


def interface_sources(
    name: str,
    signatures: Mapping[str, Signature],
    cpu: str,
    target: Target,
    memory_bytes: int,
    graphs: Collection[Lowered],
    addition: ExtraCApi | None,
) -> dict[str, str]:
    """Every source but NAME_kernels.c."""
    units = kernel_units(cpu)
    flags = {level: " ".join(cpu_flags(level)) for level in units}
    values = _interface(name, signatures) | {"units": units, "flags": flags, "memory_bytes": memory_bytes}
    values |= {"extra": _extra_texts(name, addition), "kernel_flags": " ".join(KERNEL_FLAGS)}
    values["chooses"] = any(each.domain.conditions for each in graphs)
    values["ties_axes"] = any(map(_tied_axes, signatures.values()))
    values["sizes_from_data"] = any(each.program.size_slots for each in graphs)
    templates = {f"{name}.h": "model.h", f"{name}.c": "model.c"}
    if target.system == "wasm":
        templates |= {f"{name}.js": "model.js", f"{name}.d.ts": "model.d.ts", "package.json": "package.json"}
    else:
        templates |= {f"{name}_run.c": "run.c", "CMakeLists.txt": "CMakeLists.txt"}
    return {file: _render(template, **values) for file, template in templates.items()} | {
        f"{name}_kernels{suffix}.c": _render("level.c", name=name, cpu=level, suffix=suffix)
        for level, suffix in units.items()
        if suffix
    }


def bare_sources(
    name: str, signatures: Mapping[str, Signature], cpu: str, *, memory_bytes: int, scratch_bytes: int, weights: bytes
) -> dict[str, str]:
    """Every source but NAME_kernels.c, for a core with no operating system."""
    lines = (",".join(map(str, weights[start : start + 32])) for start in range(0, len(weights), 32))
    values = _interface(name, signatures) | {"units": kernel_units(cpu), "kernel_flags": " ".join(SMALL_KERNEL_FLAGS)}
    values |= {"memory_bytes": memory_bytes, "scratch_bytes": scratch_bytes, "weight_bytes": len(weights)}
    templates = {f"{name}.h": "bare.h", f"{name}.c": "bare.c", "CMakeLists.txt": "bare_CMakeLists.txt"}
    texts = {file: _render(template, **values) for file, template in templates.items()}
    return texts | {f"{name}_weights.c": _render("bare_weights.c", name=name, lines=lines)}


def replay_source(name: str, signatures: Mapping[str, Signature], target: Target) -> str:
    """The program through which a build for another machine is verified. It is not shipped."""
    return _render(
        {"wasm": "replay.mjs", "none": "bare_replay.c"}.get(target.system, "replay.c"), **_interface(name, signatures)
    )


def shipped_headers(sources: Iterable[str], extra: ExtraCApi | None = None) -> dict[str, str]:
    """The headers that these sources include, directly or not."""
    found: dict[str, str] = {}
    paths = headers.paths() | {path.name: path for path in (extra.headers if extra else ())}
    pending = [
        name for source in sources for name in re.findall(rf'^#include "{HEADERS}/(\w+\.h)"$', source, re.MULTILINE)
    ]
    while pending:
        if (path := f"{HEADERS}/{(name := pending.pop())}") not in found:
            found[path] = paths[name].read_text(encoding="utf-8")
            pending += re.findall(r'^#include "(\w+\.h)"$', found[path], re.MULTILINE)
    return found
