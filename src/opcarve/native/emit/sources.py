"""The text files of a build folder."""

import re
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import jinja2
import torch

from opcarve.capture.source import unique
from opcarve.native import dtypes
from opcarve.native.emit import tables, text
from opcarve.native.emit.tables import Tables
from opcarve.native.ir import Buffer, Template
from opcarve.native.lower import Lowered
from opcarve.native.memory import ALIGNMENT, Arena, aligned, byte_count
from opcarve.native.toolchain import KERNEL_FLAGS
from opcarve.native.weights import WeightsFile
from opcarve.records.manifest import Port

HEADERS = "opcarve"
"""The subfolder for the C that ships as written."""
_WEIGHTS, _ARENA, _STATE, _PORTS = range(4)

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("opcarve.native"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_environment.filters |= {"string": text.string, "comment": text.comment}


def _render(template: str, **values: Any) -> str:
    return _environment.get_template(f"{template}.jinja").render(**values)


def kernels_source(
    name: str, lowered: Lowered, ports: dict[str, Buffer], program: Tables, arena: Arena, weights: WeightsFile
) -> str:
    """NAME_kernels.c, with `@IDENTITY@` where the build's identity goes."""
    places = {buffer: (_WEIGHTS, offset) for buffer, offset in weights.offsets.items()}
    places |= {buffer: (_ARENA, offset) for buffer, offset in arena.offsets.items()}
    places |= {buffer: (_PORTS + number, 0) for number, buffer in enumerate(ports.values())}
    places |= {buffer: (_PORTS + len(ports) + number, 0) for number, slot in enumerate(arena.slots) for buffer in slot}
    states, state_bytes = [], 0
    for buffer in program.buffers("state"):
        places[buffer] = _STATE, state_bytes
        states.append((state_bytes, byte_count(buffer), weights.offsets.get(buffer, -1)))
        state_bytes += aligned(byte_count(buffer))
    return _render(
        "kernels.c",
        name=name,
        drivers=sorted({kernel.driver for kernel in lowered.program.kernels if isinstance(kernel, Template)}),
        program=program,
        places={buffer: f"{{{block}, {offset // ALIGNMENT}}}" for buffer, (block, offset) in places.items()},
        axes=lowered.axes,
        ports=ports,
        input_count=len(lowered.inputs),
        states=states,
        state_bytes=state_bytes,
        arena=arena,
        weight_bytes=weights.size,
        measure=tables.measure_body(lowered.program, arena),
        shape=tables.shape_body(list(ports.values())),
    )


def interface_sources(
    name: str, inputs: Iterable[Port], outputs: Iterable[Port], axes: Any, march: str | None
) -> dict[str, str]:
    inputs, ports = list(inputs), [*inputs, *outputs]
    types = [dtypes.C_TYPES[getattr(torch, port.dtype)] for port in ports]
    writable = [port.mutated or number >= len(inputs) for number, port in enumerate(ports)]
    values = {
        "name": name,
        "ports": ports,
        "input_count": len(inputs),
        "axes": {axis.name: axis for axis in axes},
        "types": [kind if writes else f"const {kind}" for kind, writes in zip(types, writable, strict=True)],
        "parameters": unique([text.identifier(port.name) for port in ports]),
        "item_bytes": [getattr(torch, port.dtype).itemsize for port in ports],
        "flags": " ".join([*KERNEL_FLAGS, *([f"-march={march}"] if march else [])]),
    }
    templates = {
        f"{name}.h": "model.h",
        f"{name}.c": "model.c",
        f"{name}_run.c": "run.c",
        "CMakeLists.txt": "CMakeLists.txt",
    }
    return {file: _render(template, **values) for file, template in templates.items()}


def shipped_headers(sources: Iterable[str]) -> dict[str, str]:
    """The files of csrc that these sources include, directly or not."""
    found: dict[str, str] = {}
    pending = [
        name for source in sources for name in re.findall(rf'^#include "{HEADERS}/(\w+\.h)"$', source, re.MULTILINE)
    ]
    while pending:
        if (path := f"{HEADERS}/{(name := pending.pop())}") not in found:
            found[path] = files("opcarve.native").joinpath("csrc", name).read_text(encoding="utf-8")
            pending += re.findall(r'^#include "(\w+\.h)"$', found[path], re.MULTILINE)
    return found
