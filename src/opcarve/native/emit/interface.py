"""The files around a build's kernels: its C API, its runner, its JavaScript and its CMake project."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch

from opcarve.capture.eager.model import unique
from opcarve.common.records.manifest import FROM_DATA, UNNAMED_ENTRY, TensorSpec, interface_digest, qualified_name
from opcarve.native.emit import text
from opcarve.native.emit.sources import TEMPLATES, render, render_extra
from opcarve.native.frontend.signature import Signature, as_json
from opcarve.native.ir import dtypes
from opcarve.native.memory.plan import MemoryPlan
from opcarve.native.settings import Settings
from opcarve.native.toolchain.compilers import KERNEL_FLAGS, MICROCONTROLLER_FLAGS, cpu_flags
from opcarve.native.toolchain.targets import Target, kernel_units

_WEIGHT_BYTES_PER_LINE = 28
"""So many numbers of three digits, with their commas, fit in 120 columns."""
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


@dataclass(frozen=True, kw_only=True)
class _Argument:
    """An _Argument is an input or an output of an entry, as the templates need it."""

    spec: TensorSpec
    parameter: str
    """Its name as a parameter in C."""
    is_output: bool

    @property
    def is_owned(self) -> bool:
        """Whether it is an output that the context keeps, since its size depends on the data."""
        return self.is_output and FROM_DATA in self.spec.shape

    @property
    def c_type(self) -> str:
        element = dtypes.C_TYPES[getattr(torch, self.spec.dtype)]
        return element if self.is_output or self.spec.mutated else f"const {element}"

    @property
    def item_bytes(self) -> int:
        dtype: torch.dtype = getattr(torch, self.spec.dtype)
        return dtype.itemsize

    @property
    def direction(self) -> str:
        if self.is_output:
            return "owned" if self.is_owned else "out"
        return "in/out" if self.spec.mutated else "in"

    @property
    def shape_text(self) -> str:
        """Its type and shape for a comment, such as `float32 [x:0, 8]`."""
        sizes = ", ".join("*" if size is None else text.comment(size) for size in self.spec.shape)
        return f"{self.spec.dtype} [{sizes}]"


def api_suffixes() -> set[str]:
    """Return what follows `NAME_` in the functions, types and constants of every model's header, in lower case."""
    parts = ((TEMPLATES / f"{part}.h.jinja").read_text(encoding="utf-8") for part in ("preamble", "entries", "model"))
    return set(re.findall(r"\{\{ name \}\}_(\w+)", "".join(parts).lower()))


def _tied_axes(signature: Signature) -> dict[str, str]:
    """Return each axis that shares the size of an earlier one, with the first of those."""
    leading = {axis.slot: axis.name for axis in reversed(signature.axes)}
    return {axis.name: leading[axis.slot] for axis in signature.axes if axis.name != leading[axis.slot]}


def _entry_values(entry: str, signature: Signature, *, is_only: bool) -> dict[str, Any]:
    """Return what the templates know of one entry. A build's only entry can be called as NAME_run too."""
    specs = [*signature.inputs, *signature.outputs]
    parameters = unique([text.identifier(spec.name) for spec in specs])
    arguments = [
        _Argument(spec=spec, parameter=parameter, is_output=position >= len(signature.inputs))
        for position, (spec, parameter) in enumerate(zip(specs, parameters, strict=True))
    ]
    return {
        "name": entry,
        "prefix": qualified_name(entry, ""),
        "functions": list(dict.fromkeys([entry, UNNAMED_ENTRY])) if is_only else [entry],
        "arguments": arguments,
        "input_count": len(signature.inputs),
        "axes": {axis.name: axis for axis in signature.axes},
        "tied_axes": _tied_axes(signature),
        "signature": asdict(signature),
    }


def _element_counts(entries: list[dict[str, Any]]) -> dict[str, str]:
    """Return the product of the sizes of each buffer of fixed size, by the middle of its macro's name."""
    names, counts = [], []
    for entry in entries:
        for function in entry["functions"]:
            prefix = "" if function == UNNAMED_ENTRY else f"{function}_"
            for argument in entry["arguments"]:
                if all(isinstance(size, int) for size in argument.spec.shape):
                    names.append(f"{prefix}{argument.parameter}".upper())
                    counts.append(" * ".join(map(str, argument.spec.shape)) or "1")
    return dict(zip(unique(names), counts, strict=True))


def _common_values(name: str, signatures: Mapping[str, Signature]) -> dict[str, Any]:
    """Return what every template here may use."""
    is_only = len(signatures) == 1
    entries = [_entry_values(entry, signature, is_only=is_only) for entry, signature in signatures.items()]
    arguments = [argument for entry in entries for argument in entry["arguments"]]
    return {
        "name": name,
        "entries": entries,
        "has_named_entries": UNNAMED_ENTRY not in signatures,
        "owns_outputs": any(argument.is_owned for argument in arguments),
        "element_counts": _element_counts(entries),
        "digest": interface_digest(as_json(signatures)),
        "typed_arrays": {argument.spec.dtype: _TYPED_ARRAYS[argument.spec.dtype] for argument in arguments},
    }


def _render_all(templates: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, str]:
    """Render a template for each file. The length of a line of C depends on the build's name, so it is wrapped here."""
    texts = {file: render(template, values) for file, template in templates.items()}
    return {file: text.wrap_c(source) if file.endswith((".c", ".h")) else source for file, source in texts.items()}


def hosted_sources(settings: Settings, memory: MemoryPlan, memory_bytes: int) -> dict[str, str]:
    """Return every source but NAME_kernels.c, by file name, for a target with an operating system or a JS engine."""
    name, units = settings.name, kernel_units(settings.cpu)
    graphs = [layout.lowered for layout in memory.layouts.values()]
    values = _common_values(name, memory.signatures) | {
        "units": units,
        "cpu_flags": {cpu: " ".join(cpu_flags(cpu)) for cpu in units},
        "kernel_flags": " ".join(KERNEL_FLAGS),
        "memory_bytes": memory_bytes,
        "extra": render_extra(settings.extension.c_api, name),
        "has_variants": any(lowered.domain.conditions for lowered in graphs),
        "has_tied_axes": any(map(_tied_axes, memory.signatures.values())),
        "sizes_from_data": any(lowered.program.size_slots for lowered in graphs),
    }
    templates = {f"{name}.h": "model.h", f"{name}.c": "model.c"}
    if settings.target.system == "wasm":
        templates |= {f"{name}.js": "model.js", f"{name}.d.ts": "model.d.ts", "package.json": "package.json"}
    else:
        templates |= {f"{name}_run.c": "run.c", "CMakeLists.txt": "CMakeLists.txt"}
    texts = _render_all(templates, values)
    for cpu, suffix in units.items():
        if suffix:
            texts[f"{name}_kernels{suffix}.c"] = render("isa_level.c", {"name": name, "cpu": cpu, "suffix": suffix})
    return texts


def bare_metal_sources(settings: Settings, memory: MemoryPlan, memory_bytes: int, weight_bytes: int) -> dict[str, str]:
    """Return every source but NAME_kernels.c and NAME_weights.c, by file name, for a microcontroller."""
    name = settings.name
    values = _common_values(name, memory.signatures) | {
        "cpu": settings.cpu,
        "kernel_flags": " ".join(MICROCONTROLLER_FLAGS),
        "memory_bytes": memory_bytes,
        "scratch_bytes": memory.scratch_bytes(),
        "weight_bytes": weight_bytes,
    }
    return _render_all({f"{name}.h": "bare.h", f"{name}.c": "bare.c", "CMakeLists.txt": "bare_CMakeLists.txt"}, values)


def weights_source(name: str, weights: bytes) -> str:
    """Return NAME_weights.c, which holds the weights file as an array for a microcontroller's flash."""
    starts = range(0, len(weights), _WEIGHT_BYTES_PER_LINE)
    lines = (",".join(map(str, weights[start : start + _WEIGHT_BYTES_PER_LINE])) for start in starts)
    return render("bare_weights.c", {"name": name, "lines": lines})


def replay_source(name: str, signatures: Mapping[str, Signature], target: Target) -> str:
    """Return the program through which a build for another machine is verified. It does not ship."""
    template = {"wasm": "replay.mjs", "none": "bare_replay.c"}.get(target.system, "replay.c")
    return render(template, _common_values(name, signatures))
