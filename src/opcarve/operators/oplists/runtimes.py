"""Finds what a model needs of each runtime, and writes its list, which the vendor's own parser then reads back."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from opcarve.capture.export.tracing import quiet_torch
from opcarve.capture.model import Captured
from opcarve.common.records.select import Requirements
from opcarve.common.torch_private.schemas import all_schemas
from opcarve.errors import OpcarveError
from opcarve.operators.oplists import ort_config, selective_yaml
from opcarve.operators.oplists.lists import OpList, Stamp
from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET
from opcarve.operators.vendors.pytorch import selection as pytorch_selection
from opcarve.operators.vendors.pytorch import torchgen


def requirements(model: Captured, stamp: Stamp, batches: Sequence[int] = ()) -> Requirements:
    """Return what the model needs of the stamp's runtime. `batches` are further batch sizes to trace for PyTorch."""
    if stamp.runtime == "pytorch":
        return pytorch_selection.requirements(model, batches)
    with tempfile.TemporaryDirectory() as folder, quiet_torch():
        if stamp.runtime == "executorch":
            from opcarve.operators.vendors.executorch import selection as executorch_selection

            return executorch_selection.requirements(model, Path(folder))
        from opcarve.operators.vendors.onnx import selection as onnxruntime_selection

        platform = stamp.platform or onnxruntime_selection.host_platform()
        return onnxruntime_selection.requirements(model, Path(folder), platform, stamp.opset or DEFAULT_OPSET)


def _refuse_any(names: set[str], problem: str) -> None:
    if names:
        raise OpcarveError(f"no list was written: {problem}: {', '.join(sorted(names))}")


def _write_yaml(oplist: OpList) -> tuple[str, list[str]]:
    text = selective_yaml.write(oplist)
    names = set(oplist.entries)
    parsed = torchgen.parse(text)
    _refuse_any(names ^ parsed.operators.keys(), "torchgen's parser reads these differently")
    if oplist.runtime == "pytorch":
        _refuse_any(names - all_schemas().keys(), "these have no schema")
        return text, ["every name is a schema of this torch", "torchgen's parser reads back exactly these operators"]
    from opcarve.operators.vendors.executorch.programs import kernels

    unselected = {name for name in names if not parsed.et_get_selected_kernels(name, ["default"])}
    _refuse_any(unselected, "these get no kernel")
    served = names & kernels()
    how_many = "every name is a kernel" if served == names else f"{len(served)} names are kernels"
    return text, [
        f"{how_many} of this ExecuTorch",
        "the parser of ExecuTorch's generator reads back exactly these operators, and selects a kernel for each",
    ]


def _write_ort_config(oplist: OpList) -> tuple[str, list[str]]:
    from opcarve.operators.vendors.onnx.selection import kernels_at, read_back

    text = ort_config.write(oplist)
    unserved = {name for name in oplist.entries if not kernels_at(*ort_config.split_name(name))}
    _refuse_any(unserved, "ONNX Runtime has no kernel for these")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "list")
        path.write_text(text, encoding="utf-8")
        _refuse_any(read_back(path) ^ oplist.entries.keys(), "the runtime's parser reads these differently")
    return text, ["every name is a kernel of this ONNX Runtime", "its config parser reads back exactly these operators"]


def write_checked(oplist: OpList) -> tuple[str, list[str]]:
    """Return the list's text and what was proved of it. Each name is checked: vendors accept a wrong one in silence."""
    return _write_ort_config(oplist) if oplist.runtime == "onnxruntime" else _write_yaml(oplist)
