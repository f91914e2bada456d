"""Writes manifest.json, which tells `opcarve.load` and the user what a folder holds."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import opcarve
from opcarve.common.records import manifest
from opcarve.common.records.redaction import redacted
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.emit.weights_file import checksum_of
from opcarve.native.frontend.signature import as_json


def write_manifest(folder: Path, sources: GeneratedSources, **more_fields: Any) -> None:
    """Write all that is needed to load the library, and then `more_fields`."""
    settings = sources.settings
    signature_fields = manifest.signature_fields(as_json(sources.signatures))
    document = {
        "format": signature_fields.pop("format"),
        "kind": manifest.KIND,
        "opcarve": opcarve.__version__,
        "name": settings.name,
        "identity": sources.identity,
        "target": settings.target.name,
        "cpu": settings.cpu,
        **signature_fields,
        **({"holes": sources.holes} if sources.holes else {}),
        "operators": sources.operators,
        "kernels": [asdict(kernel) for kernel in sources.kernels],
        "steps": [row.function.name if row.function else None for row in sources.tables.rows],
        "weight_bytes": sources.weight_bytes,
        "weights_checksum": f"{checksum_of(folder / f'{settings.name}.weights'):08x}",
        "checks_weights": True,
        "weights": [asdict(weight) for weight in sources.calibration.summary],
        "arena_bytes": sources.memory.arena_bytes(),
        "files": sources.files,
        **more_fields,
    }
    (folder / manifest.FILE).write_text(json.dumps(redacted(document), indent=1) + "\n", encoding="utf-8")
