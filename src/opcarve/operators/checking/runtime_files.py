"""Checks a model that is already in a runtime's own format, such as a `.pte` file, against operator lists."""

from collections.abc import Mapping
from functools import cache

from opcarve.capture.request import ModelRequest
from opcarve.common import extras
from opcarve.common.records.check import TargetResult
from opcarve.common.records.select import Requirements
from opcarve.errors import InputError
from opcarve.operators.oplists import vendor_files
from opcarve.operators.oplists.lists import Stamp
from opcarve.operators.plan import Handler
from opcarve.operators.probe import JudgesFile


def applies(model: object, handlers: Mapping[str, Handler]) -> bool:
    """Return whether `check_file` is to take the model.

    An ONNX or TorchScript file with no list among the targets is left to capture, which has its own message for it.
    """
    runtime = vendor_files.runtime_of(model)
    asks_for_list = any(isinstance(handler, JudgesFile) for handler in handlers.values())
    return runtime == "executorch" or (runtime is not None and asks_for_list)


def check_file(request: ModelRequest, handlers: Mapping[str, Handler]) -> tuple[int, dict[str, TargetResult]]:
    """Return the number of operators that the file calls, and each target's result."""
    path = request.model
    runtime = vendor_files.runtime_of(path)
    assert runtime is not None
    list_handlers = {target: handler for target, handler in handlers.items() if isinstance(handler, JudgesFile)}
    if unsuitable := [target for target in handlers if target not in list_handlers]:
        raise InputError(
            f"{path} is already converted for {runtime}, so {', '.join(unsuitable)} cannot be tried on it; "
            "check it with -t selection:FILE alone, or give the PyTorch model"
        )
    if extra := vendor_files.EXTRAS[runtime]:
        extras.require(extra, f"reading {path}")
    operators: set[str] = set()

    @cache
    def read(stamp: Stamp) -> Requirements:
        required = vendor_files.requirements(request, stamp)
        operators.update(need.name for need in required.needs if need.root)
        return required

    results = {}
    for target, handler in list_handlers.items():
        findings = handler.judge_file(runtime, read)
        results[target] = TargetResult(not findings.gaps, findings.evidence, findings.gaps, findings.remarks)
    return len(operators), results
