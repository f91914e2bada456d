"""The stages that emit: they write the sources of a build into a folder, and later its weights."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from opcarve.common.records import manifest
from opcarve.common.records.build import KernelInfo
from opcarve.errors import InputError
from opcarve.native.emit import footprint, interface, sources
from opcarve.native.emit.identity import identity_of
from opcarve.native.emit.kernels_file import kernels_source, with_identity
from opcarve.native.emit.tables import Tables, tabulate
from opcarve.native.emit.weights_file import WeightsLayout, lay_out_weights, write_weights
from opcarve.native.frontend.lower import Lowered
from opcarve.native.frontend.signature import Signature, as_json
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.dtypes import bytes_of
from opcarve.native.memory.arena import byte_count
from opcarve.native.memory.plan import MemoryPlan
from opcarve.native.passes.pipeline import Scheduled
from opcarve.native.precision.calibration import Calibration
from opcarve.native.settings import Settings
from opcarve.runtime import answers, checksums

_MAX_FLASH_BYTES = 64 << 20
"""The most bytes of weights for a microcontroller, where they are compiled as a C array."""
_RECORDS = manifest.FILE, answers.FILE, checksums.FILE
"""The files that are written once a build is verified."""


@dataclass(frozen=True, kw_only=True)
class GeneratedSources:
    """GeneratedSources describes a folder that is ready to compile, and holds the records of the stages before it."""

    settings: Settings
    calibration: Calibration
    scheduled: Scheduled
    memory: MemoryPlan
    tables: Tables
    identity: str
    """The digest that ties the library, its weights and its manifest together."""
    files: tuple[str, ...]
    """All the files that the finished folder will have."""
    source_files: tuple[str, ...]
    """Those of them that were printed here, or that ship as they were written."""
    weights_layout: WeightsLayout
    stored_states: tuple[int, ...]
    """The numbers of the state's buffers whose first values are in the weights file."""
    memory_bytes: int
    """The value of NAME_MEMORY_BYTES."""
    kernel_weights: Mapping[str, Mapping[str, int]]
    """The bytes of weights by kernel, and then by module."""

    @property
    def weight_bytes(self) -> int:
        return self.weights_layout.size

    @property
    def graphs(self) -> dict[str, Lowered]:
        """Each entry by its name, and after them any further variants."""
        return {key: layout.lowered for key, layout in self.memory.layouts.items()}

    @property
    def signatures(self) -> Mapping[str, Signature]:
        return self.memory.signatures

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(sorted({call.op for lowered in self.graphs.values() for call in lowered.derived}))

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return tuple(function.info for function in self.tables.functions)

    @property
    def holes(self) -> tuple[str, ...]:
        return tuple(
            hole if entry == manifest.UNNAMED_ENTRY else f"{entry}: {hole}"
            for entry, lowered in self.graphs.items()
            for hole in lowered.holes
        )

    @property
    def arrived_quantised(self) -> bool:
        """Whether the model itself quantises activations."""
        return any(point.place == "own" for lowered in self.graphs.values() for point in lowered.quantization_points)

    @property
    def has_calibrated_ranges(self) -> bool:
        """Whether the build quantises activations to ranges that were measured on the samples."""
        return any(point.place != "own" for lowered in self.graphs.values() for point in lowered.quantization_points)


def _weights_by_kernel(tables: Tables, file: WeightsLayout, modules: Mapping[Buffer, str]) -> dict[str, Counter[str]]:
    """Return each kernel's bytes of weights by module. What is stored once counts once, for its first reader."""
    by_kernel: dict[str, Counter[str]] = defaultdict(Counter)
    counted = set()
    for row in tables.rows:
        for buffer in row.buffers:
            offset = file.offsets.get(buffer)
            if row.function and offset is not None and offset not in counted:
                counted.add(offset)
                by_kernel[row.function.name][modules.get(buffer, "")] += byte_count(buffer)
    return dict(by_kernel)


def _require_fits_flash(weights: WeightsLayout, target: str) -> None:
    if weights.size > _MAX_FLASH_BYTES:
        limit = f"the limit of {_MAX_FLASH_BYTES >> 20} MiB for {target}"
        raise InputError(f"the weights take {weights.size:,} bytes, past {limit}; use --precision or --max-weights")


def _stored_states(states: Sequence[Buffer], settings: Settings) -> tuple[int, ...]:
    """Return the numbers of the buffers that the runtime must not simply fill with zeros."""
    earlier = settings.like.choices.stored_states if settings.like else ()
    return tuple(
        number
        for number, state in enumerate(states)
        if number in earlier
        or byte_count(state) <= settings.max_stored_zeros
        or (state.data and bytes_of(state.data()).any())
    )


def emit(
    calibration: Calibration, scheduled: Scheduled, memory: MemoryPlan, folder: Path, settings: Settings
) -> GeneratedSources:
    """Write the C sources and any files of the extension into `folder`."""
    name, target, extension = settings.name, settings.target, settings.extension
    tables = tabulate({key: layout.lowered.program for key, layout in memory.layouts.items()})
    states = tables.buffers("state")
    stored_states = _stored_states(states, settings)
    stored = [*tables.buffers("weight"), *(states[number] for number in stored_states)]
    weights = lay_out_weights(stored)
    code = kernels_source(name, memory, tables, weights, prints_numbers=not target.microcontroller)
    identity = identity_of(code, manifest.interface_digest(as_json(memory.signatures)))
    if target.microcontroller:
        memory_bytes = footprint.bare_metal_bytes(memory, tables)
        _require_fits_flash(weights, target.name)
        texts = interface.bare_metal_sources(settings, memory, memory_bytes, weights.size)
    else:
        memory_bytes = footprint.context_bytes(memory, tables)
        texts = interface.hosted_sources(settings, memory, memory_bytes)
    texts[f"{name}_kernels.c"] = with_identity(code, identity)
    texts |= sources.shipped_headers(texts.values(), extension.c_api)
    (folder / sources.HEADERS_FOLDER).mkdir()
    for file, text in texts.items():
        (folder / file).write_text(text, encoding="utf-8")
    for file, content in extension.files.items():
        (folder / file).write_bytes(content)
    source_files = sorted([*texts, f"{name}_weights.c"] if target.microcontroller else texts)
    return GeneratedSources(
        settings=settings,
        calibration=calibration,
        scheduled=scheduled,
        memory=memory,
        tables=tables,
        identity=identity,
        files=(*source_files, f"{name}.weights", *target.products(name), *_RECORDS, *extension.files),
        source_files=tuple(source_files),
        weights_layout=weights,
        stored_states=stored_states,
        memory_bytes=memory_bytes,
        kernel_weights=_weights_by_kernel(tables, weights, scheduled.reading_modules),
    )


def emit_weights(generated: GeneratedSources, folder: Path) -> None:
    """Write the weights file into `folder`, and for a microcontroller the same bytes as C."""
    name = generated.settings.name
    path = folder / f"{name}.weights"
    write_weights(path, generated.weights_layout, generated.identity)
    if generated.settings.target.microcontroller:
        (folder / f"{name}_weights.c").write_text(interface.weights_source(name, path.read_bytes()), encoding="utf-8")
