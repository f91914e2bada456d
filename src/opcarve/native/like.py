"""Refuses a build with `--like` whose weights the earlier library could not take, naming the first difference.

Only the last check is needed: that the generated code is the earlier build's. The others come before the long work,
and can say more of the cause.
"""

import json
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind

import opcarve
from opcarve.capture.graph.signature import placeholder_specs, weights
from opcarve.capture.model import Captured
from opcarve.common.records.manifest import qualified_name, signatures_of
from opcarve.native import headers
from opcarve.native.earlier_build import EarlierBuild
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.emit.identity import essential_code
from opcarve.native.emit.sources import HEADERS_FOLDER
from opcarve.native.frontend.lower import Lowered, variants_of
from opcarve.native.frontend.signature import as_json, describe
from opcarve.native.ir import dtypes
from opcarve.native.toolchain.targets import Target

_SIGNATURE_PARTS = {"inputs": "input", "outputs": "output", "axes": "dynamic axis"}


def require_usable(earlier: EarlierBuild, target: Target) -> None:
    """Raise InputError unless the earlier library is intact, and has the runtime and the drivers of this release."""
    shipped = {f"{HEADERS_FOLDER}/{name}": name for name in headers.paths()}
    sources = [file for file in earlier.checksums if file.endswith((".c", ".h"))]
    earlier.require_intact([*sources, *target.products(earlier.manifest["name"])])
    for file in shipped.keys() & sources:
        if (earlier.folder / file).read_text(encoding="utf-8") != headers.source(shipped[file]):
            raise earlier.from_another_release()


def tensors_of(entries: Mapping[str, Captured]) -> dict[str, str]:
    """Return the type and the shape of each parameter and buffer that the entries use, by its name."""
    tensors = {}
    for entry, captured in entries.items():
        stored = weights(captured.program)
        for node, spec in placeholder_specs(captured.program):
            tensor = stored.get(node)
            if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER) and node.users and isinstance(tensor, torch.Tensor):
                tensors[qualified_name(entry, str(spec.target))] = f"{dtypes.name_of(tensor.dtype)} {[*tensor.shape]}"
    return tensors


def require_same_tensors(earlier: EarlierBuild, entries: Mapping[str, Captured]) -> None:
    """Raise InputError for the first weight that the model or the library lacks, or has in another shape."""
    old, new = earlier.manifest["tensors"], tensors_of(entries)
    if list(old.values()) == list(new.values()):  # Names do not reach the library.
        return
    for old_name, name in zip_longest(old, new):
        if old_name is not None and old_name not in new:
            raise earlier.refusal(f"the library has the weight {old_name}, {old[old_name]}, and the model does not")
        if name is not None and name not in old:
            raise earlier.refusal(f"the model has the weight {name}, {new[name]}, and the library does not")
        if name is not None and new[name] != old[name]:
            raise earlier.refusal(f"the weight {name} is {new[name]}, and the library's is {old[name]}")


def _signature_differences(old: Mapping[str, Any], new: Mapping[str, Any], entry: str) -> Iterator[str]:
    for part, noun in _SIGNATURE_PARTS.items():
        old_names, names = ([item["name"] for item in signature[part]] for signature in (old, new))
        if names != old_names:
            yield f"its {part} are {names}, and the library's are {old_names}"
        for old_item, item in zip(old[part], new[part], strict=False):
            subject = f"its {noun} {qualified_name(entry, item['name'])}"
            for field, value in item.items():
                if value != old_item[field]:
                    yield f"{subject} has the {field} {value}, and the library's has {old_item[field]}"
    if old != new:
        yield "its arguments or its result have another structure or other constants"


def require_same_interface(earlier: EarlierBuild, graphs: Mapping[str, Lowered]) -> None:
    """Raise InputError unless the model has the earlier library's entries, inputs, outputs and sizes."""
    entries = [key for key, lowered in graphs.items() if lowered.variant_of is None]
    signatures = {entry: describe(list(variants_of(entry, graphs).values())) for entry in entries}
    old, new = signatures_of(earlier.manifest), json.loads(json.dumps(as_json(signatures)))
    if list(old) != entries:
        raise earlier.refusal(f"its entries are {entries}, and the library's are {list(old)}")
    for entry in entries:
        if difference := next(_signature_differences(old[entry], new[entry], entry), None):
            raise earlier.refusal(difference, "give example inputs like the earlier build's")


def _code_differences(earlier: EarlierBuild, sources: GeneratedSources) -> Iterator[str]:
    """Describe how the kernels and their tables differ from the earlier library's, the most telling way first."""
    kernels_file = earlier.folder / f"{sources.settings.name}_kernels.c"
    old_code = essential_code(kernels_file.read_text(encoding="utf-8"))
    for row, old_step in zip_longest(sources.tables.rows, earlier.manifest["steps"]):
        if not (row and row.function and row.kernel and row.kernel.origins):
            continue
        if row.function.name != old_step or essential_code(row.function.source) not in old_code:
            operators = ", ".join(dict.fromkeys(origin.op for origin in row.kernel.origins))
            site = row.kernel.origins[-1].site
            yield f"it needs other code for {operators} at {site}" + (f" ({site.module})" if site.module else "")
    yield "it takes other steps, or shares or repeats other tensors"


def _require_same_states(earlier: EarlierBuild, sources: GeneratedSources) -> None:
    names = {view.buffer: name for lowered in sources.graphs.values() for name, view in lowered.state.items()}
    states = sources.tables.buffers("state")
    for number in sources.stored_states:
        if number not in earlier.choices.stored_states and states[number] in names:
            difference = f"the library starts {names[states[number]]} as zeros, and the model has other values there"
            raise earlier.refusal(difference, "set that buffer to zeros")


def require_same_code(earlier: EarlierBuild, sources: GeneratedSources, folder: Path) -> None:
    """Raise InputError unless the sources in `folder` are the earlier library's, but for names of lines and modules."""
    name = sources.settings.name
    if sources.identity != earlier.manifest["identity"]:
        _require_same_states(earlier, sources)
        if earlier.manifest["opcarve"] != opcarve.__version__:
            raise earlier.from_another_release()
        raise earlier.refusal(next(_code_differences(earlier, sources)))
    for file in sources.source_files:
        if file not in (f"{name}_kernels.c", f"{name}_weights.c") and not earlier.has_copy_of(folder, file):
            difference = f"its {file} differs, as it does if a task's settings or the release of opcarve have changed"
            raise earlier.refusal(difference, "give the model the earlier one's settings")
