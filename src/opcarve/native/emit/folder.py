"""Lowered entries to the files of a build."""

import ctypes
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import opcarve
from opcarve.common.records import manifest
from opcarve.common.records.build import KernelInfo
from opcarve.common.records.redaction import redacted
from opcarve.errors import InputError
from opcarve.native.arithmetic import FULL_PRECISION, Arithmetic
from opcarve.native.emit import footprint, sources, tables
from opcarve.native.emit.tables import Layout, Row, Tables
from opcarve.native.emit.weight_owners import weights_by_kernel
from opcarve.native.emit.weight_summary import describe_weights
from opcarve.native.emit.weights import write_weights
from opcarve.native.extension import ExtraCApi
from opcarve.native.frontend.lower import Lowered, variants_of
from opcarve.native.frontend.signature import Signature, as_json, describe, io_buffers
from opcarve.native.ir.weights import Weights
from opcarve.native.memory import arena as memory
from opcarve.native.passes.pipeline import Reviser, optimise
from opcarve.native.toolchain.targets import HOST, Target
from opcarve.runtime import answers, checksums

MOST_BYTES_IN_FLASH = 64 << 20
"""They are compiled as a C array."""
_RECORDS = manifest.FILE, answers.FILE, checksums.FILE
"""The files that are written once a build is verified."""


@dataclass(frozen=True, kw_only=True)
class GeneratedSources:
    """A folder of sources and weights that is ready to compile."""

    name: str
    target: Target
    cpu: str
    identity: str
    entries: Mapping[str, Lowered]
    """Each entry by its name, and after them any further variants."""
    signatures: Mapping[str, Signature]
    """Of the entries alone."""
    tables: Tables
    files: tuple[str, ...]
    operators: tuple[str, ...]
    kernels: tuple[KernelInfo, ...]
    nodes_before_fusion: int
    weight_bytes: int
    arena_bytes: int
    memory_bytes: int
    kernel_weights: Mapping[str, Mapping[str, int]]
    """Bytes by kernel, then by module."""
    arithmetic: Arithmetic
    weights: Weights
    addition: ExtraCApi | None

    @property
    def holes(self) -> tuple[str, ...]:
        return tuple(
            hole if entry == manifest.UNNAMED_ENTRY else f"{entry}: {hole}"
            for entry, lowered in self.entries.items()
            for hole in lowered.holes
        )

    @property
    def arrived_quantised(self) -> bool:
        """Whether the model itself rounds activations to levels."""
        return any(each.place == "own" for lowered in self.entries.values() for each in lowered.quantization_points)

    def size_set_by(self, row: Row, addresses: Sequence[int]) -> dict[int, int]:
        """For one who watches a run: the size from data that a step has just set, by its slot, or nothing."""
        if row.kernel is None or (cell := row.kernel.out).role != "size":
            return {}
        (slot,) = (slots[cell] for each in self.entries.values() if cell in (slots := each.program.size_slots))
        return {slot: ctypes.c_int64.from_address(addresses[row.buffers.index(cell)]).value}


def _layout(key: str, lowered: Lowered, signatures: Mapping[str, Signature]) -> Layout:
    entry, ports = lowered.variant_of or key, io_buffers(lowered)
    owned = [ports[port.name] for port in signatures[entry].outputs if manifest.FROM_DATA in port.shape]
    return Layout(entry=entry, lowered=lowered, ports=ports, arena=memory.plan_arena(lowered.program, owned))


def write_sources(
    entries: Mapping[str, Lowered],
    folder: Path,
    name: str,
    cpu: str,
    target: Target = HOST,
    arithmetic: Arithmetic = FULL_PRECISION,
    revise: Reviser | None = None,
    addition: ExtraCApi | None = None,
) -> GeneratedSources:
    programs = {entry: lowered.program for entry, lowered in entries.items()}
    optimised = optimise(list(programs.values()), arithmetic, revise)
    public = [entry for entry, lowered in entries.items() if lowered.variant_of is None]
    signatures = {entry: describe(list(variants_of(entry, entries).values())) for entry in public}
    layouts = {key: _layout(key, lowered, signatures) for key, lowered in entries.items()}
    program = tables.tabulate(programs)
    weights = write_weights(folder / f"{name}.weights", [*program.buffers("weight"), *program.buffers("state")])
    code = sources.kernels_source(name, layouts, program, weights, bare=target.microcontroller is not None)
    identity = weights.seal(code, manifest.interface_digest(as_json(signatures)))
    arena_bytes = tables.arena_bytes(layouts.values())
    if target.microcontroller:
        memory_bytes = footprint.bare_memory_bytes(layouts.values(), program)
        scratch_bytes = arena_bytes - max(each.arena.bytes for each in layouts.values())
        if weights.size > MOST_BYTES_IN_FLASH:
            limit = f"the limit of {MOST_BYTES_IN_FLASH >> 20} MiB for {target.name}"
            raise InputError(f"the weights take {weights.size:,} bytes, past {limit}; use --precision or --max-weights")
        texts = sources.bare_sources(
            name,
            signatures,
            cpu,
            memory_bytes=memory_bytes,
            scratch_bytes=scratch_bytes,
            weights=weights.path.read_bytes(),
        )
    else:
        memory_bytes = footprint.memory_bytes(layouts.values(), program)
        texts = sources.interface_sources(name, signatures, cpu, target, memory_bytes, entries.values(), addition)
    texts[f"{name}_kernels.c"] = identity.join(code.rsplit("@IDENTITY@", 1))
    texts |= sources.shipped_headers(texts.values(), addition)
    (folder / sources.HEADERS).mkdir()
    for file, text in texts.items():
        (folder / file).write_text(text, encoding="utf-8")
    kernels = tuple(
        KernelInfo(
            each.name,
            each.code.kind,
            tuple(dict.fromkeys(origin.op for origin in each.origins)),
            tuple(dict.fromkeys(origin.site for origin in each.origins)),
            len(each.kernels),
        )
        for each in program.functions
    )
    return GeneratedSources(
        name=name,
        target=target,
        cpu=cpu,
        identity=identity,
        entries=entries,
        signatures=signatures,
        tables=program,
        files=(*sorted(texts), weights.path.name, *target.products(name), *_RECORDS),
        operators=tuple(sorted({call.op for lowered in entries.values() for call in lowered.derived})),
        kernels=kernels,
        nodes_before_fusion=optimised.kernels_before_fusion,
        weight_bytes=weights.size,
        arena_bytes=arena_bytes,
        memory_bytes=memory_bytes,
        kernel_weights=weights_by_kernel(program, weights, optimised.modules),
        arithmetic=arithmetic,
        weights=optimised.weights,
        addition=addition,
    )


def write_manifest(folder: Path, written: GeneratedSources, **more: Any) -> None:
    calling = manifest.signature_fields(as_json(written.signatures))
    document = {
        "format": calling.pop("format"),
        "kind": manifest.KIND,
        "opcarve": opcarve.__version__,
        "name": written.name,
        "identity": written.identity,
        "target": written.target.name,
        "cpu": written.cpu,
        **calling,
        **({"holes": written.holes} if written.holes else {}),
        "operators": written.operators,
        "kernels": [asdict(kernel) for kernel in written.kernels],
        "steps": [row.function.name if row.function else None for row in written.tables.rows],
        "weight_bytes": written.weight_bytes,
        "checks_weights": True,
        "weights": [asdict(each) for each in describe_weights(written.weights)],
        "arena_bytes": written.arena_bytes,
        "files": written.files,
        **more,
    }
    (folder / manifest.FILE).write_text(json.dumps(redacted(document), indent=1) + "\n", encoding="utf-8")
