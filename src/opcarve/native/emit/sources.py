"""The text files of a build folder."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from importlib.resources import files
from typing import Any

import jinja2
import torch

from opcarve.capture.source import unique
from opcarve.native.emit import tables, text
from opcarve.native.emit.tables import Tables
from opcarve.native.emit.weights import WeightsFile
from opcarve.native.frontend.lower import Lowered
from opcarve.native.frontend.signature import Signature
from opcarve.native.ir import dtypes
from opcarve.native.ir.program import Buffer, Template
from opcarve.native.passes.memory import ALIGNMENT, Arena, aligned, byte_count
from opcarve.native.toolchain.compilers import KERNEL_FLAGS, cpu_flags
from opcarve.native.toolchain.targets import Target, kernel_units
from opcarve.records.manifest import interface_digest

HEADERS = "opcarve"
"""The subfolder for the C that ships as written."""
_WEIGHTS, _ARENA, _STATE, _PORTS = range(4)
_TYPED_ARRAYS = {
    "float16": "Uint16Array",
    "float32": "Float32Array",
    "float64": "Float64Array",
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


def _interface(name: str, signature: Signature) -> dict[str, Any]:
    ports = [*signature.inputs, *signature.outputs]
    types = [dtypes.C_TYPES[getattr(torch, port.dtype)] for port in ports]
    writable = [port.mutated or number >= len(signature.inputs) for number, port in enumerate(ports)]
    return {
        "name": name,
        "ports": ports,
        "input_count": len(signature.inputs),
        "axes": {axis.name: axis for axis in signature.axes},
        "types": [kind if writes else f"const {kind}" for kind, writes in zip(types, writable, strict=True)],
        "parameters": unique([text.identifier(port.name) for port in ports]),
        "item_bytes": [getattr(torch, port.dtype).itemsize for port in ports],
        "signature": asdict(signature),
        "digest": interface_digest(asdict(signature)),
        "arrays": {port.dtype: _TYPED_ARRAYS[port.dtype] for port in ports},
    }


def interface_sources(name: str, signature: Signature, cpu: str, target: Target) -> dict[str, str]:
    """Every source but NAME_kernels.c."""
    units = kernel_units(cpu)
    flags = {level: " ".join([*KERNEL_FLAGS, *cpu_flags(level)]) for level in units}
    values = _interface(name, signature) | {"units": units, "flags": flags}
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


def replay_source(name: str, signature: Signature, target: Target) -> str:
    """The program through which a build for another machine is verified. It is not shipped."""
    return _render("replay.mjs" if target.system == "wasm" else "replay.c", **_interface(name, signature))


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
