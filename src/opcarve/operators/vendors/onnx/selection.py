"""Finds what a model needs of a reduced ONNX Runtime, with the runtime's own tools, in what its optimiser writes."""

import ast
import dataclasses
import json
import platform as host
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def
from onnxruntime.tools.ort_format_model import OperatorTypeUsageManager, OrtFormatModelProcessor
from onnxruntime.tools.reduced_build_config_parser import parse_config

from opcarve.capture.sites import site_of
from opcarve.common.records.select import Need, Requirements
from opcarve.common.records.verdicts import Site
from opcarve.errors import InputError, OpcarveError
from opcarve.operators.vendors.reasons import reason_for

if TYPE_CHECKING:
    from opcarve.capture.model import Captured

_Optimisation = onnxruntime.GraphOptimizationLevel
# A runtime that loads an .onnx file needs a kernel for every node that the optimiser folds or replaces.
_OPTIMISATIONS = {
    "the unoptimised graph": _Optimisation.ORT_DISABLE_ALL,
    "the graph after basic optimisation": _Optimisation.ORT_ENABLE_BASIC,
    "the graph after extended optimisation": _Optimisation.ORT_ENABLE_EXTENDED,
    "the fully optimised graph": _Optimisation.ORT_ENABLE_ALL,
}
_FATAL_ONLY = 4


def host_platform() -> str:
    """Return this machine's platform, as ONNX Runtime's converter names it."""
    return "amd64" if host.machine().lower() in ("x86_64", "amd64") else "arm"


@cache
def _kernel_opsets() -> dict[tuple[str, str], set[range]]:
    """Return the opsets of each kernel, by domain and operator."""
    opsets: dict[tuple[str, str], set[range]] = {}
    for kernel in get_all_opkernel_def():
        first, last = kernel.version_range
        opsets.setdefault((kernel.domain or "ai.onnx", kernel.op_name), set()).add(range(first, last + 1))
    return opsets


def kernels_at(domain: str, opset: int, op: str) -> list[range]:
    """Return the opsets of each of the runtime's kernels that serves the operator at this opset."""
    return [opsets for opsets in _kernel_opsets().get((domain, op), ()) if opset in opsets]


def known_operators() -> set[tuple[str, str]]:
    """Return the domain and name of every operator that ONNX defines or the runtime has a kernel for."""
    return {(schema.domain or "ai.onnx", schema.name) for schema in onnx.defs.get_all_schemas()} | set(_kernel_opsets())


def always_kept(domain: str, op: str, cpp_type: str) -> bool:
    """Return whether type reduction keeps this type of input 0 whatever the list says, as it does Add's integers."""
    manager = OperatorTypeUsageManager()
    manager.restore_from_config_entry(domain, op, '{"inputs": {"0": [], "1": []}, "outputs": {"0": []}}')
    try:
        return bool(manager.make_op_type_impl_filter().is_typed_registration_needed(domain, op, cpp_type))
    except (ValueError, RuntimeError):
        return False


def flatten_types(document: dict[str, Any]) -> frozenset[str]:
    """Return an entry's JSON as items such as `inputs 0: float`. A slot that allows no type is `inputs 0: `."""
    items = [f"custom: {' '.join(types)}" for types in document.get("custom", ())]
    for side in ("inputs", "outputs"):
        for index, types in document.get(side, {}).items():
            if not isinstance(types, list):
                raise TypeError(types)
            items += [f"{side} {int(index)}: {name}" for name in types or [""]]
    return frozenset(items)


def nest_types(items: Iterable[str]) -> dict[str, Any]:
    """Return the JSON that `flatten_types` makes these items from."""
    document: dict[str, Any] = {}
    for slot, _, name in (item.partition(": ") for item in sorted(items)):
        side, _, index = slot.partition(" ")
        if index:
            document.setdefault(side, {}).setdefault(index, []).append(name)
        else:
            document.setdefault(side, []).append(name.split())
    return document


def read_back(path: Path) -> set[str]:
    """Return the entries of a config as the runtime's build reads them."""
    required, _ = parse_config(str(path), enable_type_reduction=True)
    return set(_entry_names(required))


def _entry_names(required: dict[str, dict[int, set[str]]]) -> Iterator[str]:
    for domain, versions in sorted(required.items()):
        for version, ops in sorted(versions.items()):
            yield from (f"{domain};{version};{op}" for op in sorted(ops))


def _optimise(model: Path, target: Path, optimisation: Any, platform: str) -> None:
    """Write the optimised model to `target`, in the ORT format. Opening a session does that."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = optimisation
    options.optimized_model_filepath = str(target)
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.save_model_format", "ORT")
    # These two are what the runtime's own converter sets for a target platform.
    options.add_session_config_entry("session.qdqisint8allowed", "1" if platform == "arm" else "0")
    disabled = ["NchwcTransformer"] if platform == "arm" else []
    onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"], disabled_optimizers=disabled)


def _sites(model: Path) -> dict[str, dict[Site, None]]:
    """Return the distinct source lines by operator, where torch's exporter recorded them."""
    sites: dict[str, dict[Site, None]] = {}
    for node in onnx.load(model, load_external_data=False).graph.node:
        metadata = {item.key: item.value for item in node.metadata_props}
        if trace := metadata.get("pkg.torch.onnx.stack_trace"):
            scopes = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))
            module = scopes[-2] if len(scopes) > 1 else ""  # The last scope is the node itself.
            sites.setdefault(node.op_type, {})[site_of(trace, module)] = None
    return sites


def read_model(path: Path, folder: Path, platform: str) -> Requirements:
    """Return the needs of an `.onnx` file at every degree of optimisation. Only the fullest counts as usual."""
    if platform == "amd64" and host_platform() != "amd64":
        raise InputError("the optimiser adds its amd64 operators only on an x86-64 machine; run this on one")
    needs = []
    for label, optimisation in reversed(_OPTIMISATIONS.items()):
        _optimise(path, folder / "model.ort", optimisation, platform)
        required: dict[str, dict[int, set[str]]] = {}
        usage = OperatorTypeUsageManager()
        OrtFormatModelProcessor(str(folder / "model.ort"), required, usage).process()
        for name in _entry_names(required):
            domain, _, op = name.split(";")
            types = flatten_types(json.loads(usage.get_config_entry(domain, op) or "{}"))
            needs.append(Need(name, f"{label} has it", types=types, usual=optimisation == _Optimisation.ORT_ENABLE_ALL))
    elsewhere = f"the optimiser ran on {host_platform()}, so rewrites that it makes only on {platform} are not covered"
    return Requirements(tuple(needs), tuple(_OPTIMISATIONS), (elsewhere,) if platform != host_platform() else ())


def requirements(model: "Captured", folder: Path, platform: str, opset: int) -> Requirements:
    """Export a captured model into `folder` with the default exporter, and return its needs with their lines."""
    # Imported here, so that reading an .onnx file or a config never pays for torch.
    from opcarve.operators.vendors.onnx.exporters import export

    try:
        export(model.program, folder / "model.onnx", opset)
        required = read_model(folder / "model.onnx", folder, platform)
    except InputError:
        raise
    except Exception as error:
        remedy = f"`opcarve check -t onnxruntime:{opset}` names every gap"
        raise OpcarveError(f"{model.label} does not reach ONNX Runtime: {reason_for(error)}; {remedy}") from error
    sites = _sites(folder / "model.onnx")
    needs = []
    for need in required.needs:
        _domain, _opset, op = need.name.split(";")
        needs.append(dataclasses.replace(need, sites=tuple(sites.get(op, ()))))
    return dataclasses.replace(required, needs=tuple(needs))
