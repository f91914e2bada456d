"""For each runtime: what a model needs of it, and its list written and read back by the vendor's own parser."""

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
from opcarve.operators.vendors.pytorch import selection as pytorch_selection
from opcarve.operators.vendors.pytorch import torchgen

DEFAULT_OPSET = 20


def requirements(model: Captured, stamp: Stamp, batches: Sequence[int] = ()) -> Requirements:
    if stamp.runtime == "pytorch":
        return pytorch_selection.requirements(model, batches)
    with tempfile.TemporaryDirectory() as folder, quiet_torch():
        if stamp.runtime == "executorch":
            from opcarve.operators.vendors.executorch import selection as executorch_selection

            return executorch_selection.requirements(model, Path(folder))
        from opcarve.operators.vendors.onnx import selection as onnxruntime_selection

        platform = stamp.platform or onnxruntime_selection.host_platform()
        return onnxruntime_selection.requirements(model, Path(folder), platform, stamp.opset or DEFAULT_OPSET)


def _require(wrong: set[str], problem: str) -> None:
    if wrong:
        raise OpcarveError(f"no list was written: {problem}: {', '.join(sorted(wrong))}")


def _write_yaml(oplist: OpList) -> tuple[str, list[str]]:
    text, names = selective_yaml.write(oplist), set(oplist.entries)
    parsed = torchgen.parse(text)
    _require(names ^ parsed.operators.keys(), "torchgen's parser reads these differently")
    if oplist.runtime == "pytorch":
        _require(names - all_schemas().keys(), "these have no schema")
        return text, ["every name is a schema of this torch", "torchgen's parser reads back exactly these operators"]
    from opcarve.operators.vendors.executorch.programs import kernels

    _require({name for name in names if not parsed.et_get_selected_kernels(name, ["default"])}, "these get no kernel")
    served = len(names & kernels())
    return text, [
        f"{'every name is a kernel' if served == len(names) else f'{served} names are kernels'} of this ExecuTorch",
        "the parser of ExecuTorch's generator reads back exactly these operators, and selects a kernel for each",
    ]


def _write_config(oplist: OpList) -> tuple[str, list[str]]:
    from opcarve.operators.vendors.onnx.selection import kernel_ranges, read_back

    text = ort_config.write(oplist)
    unserved = set()
    for name in oplist.entries:
        domain, version, op = ort_config.split_name(name)
        if not any(first <= version <= last for first, last in kernel_ranges().get((domain, op), ())):
            unserved.add(name)
    _require(unserved, "ONNX Runtime has no kernel for these")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "list").write_text(text, encoding="utf-8")
        _require(
            read_back(Path(folder, "list")) ^ oplist.entries.keys(), "the runtime's parser reads these differently"
        )
    return text, ["every name is a kernel of this ONNX Runtime", "its config parser reads back exactly these operators"]


def write_checked(oplist: OpList) -> tuple[str, list[str]]:
    """The list's text, and what was proved of it. Every vendor accepts a wrong name in silence, so each is checked."""
    return _write_config(oplist) if oplist.runtime == "onnxruntime" else _write_yaml(oplist)
