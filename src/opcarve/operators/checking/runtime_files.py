"""Checking a model that is already in a runtime's own format, such as a `.pte` file, against operator lists."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from opcarve.capture.sizes import Dynamic, Shapes, parse_shapes
from opcarve.common import extras
from opcarve.common.records.check import TargetResult
from opcarve.common.records.select import Requirements
from opcarve.errors import InputError
from opcarve.operators.oplists import vendor_files
from opcarve.operators.oplists.lists import Stamp
from opcarve.operators.plan import Handler
from opcarve.operators.probe import JudgesFile


def applies(model: object, handlers: Mapping[str, Handler]) -> bool:
    """Whether the model is such a file. Capturing has its own message for an ONNX or TorchScript one."""
    runtime = vendor_files.runtime_of(model)
    asks_for_list = any(isinstance(handler, JudgesFile) for handler in handlers.values())
    return runtime == "executorch" or (runtime is not None and asks_for_list)


def check_file(
    path: str,
    args: Sequence[Any] | torch.Tensor | None,
    kwargs: Mapping[str, Any] | None,
    shapes: Shapes,
    dynamic: Dynamic,
    handlers: Mapping[str, Handler],
) -> tuple[int, dict[str, TargetResult]]:
    """The number of operators that the file calls, and each target's result."""
    runtime = vendor_files.runtime_of(path)
    assert runtime is not None
    lists = {target: handler for target, handler in handlers.items() if isinstance(handler, JudgesFile)}
    if others := [target for target in handlers if target not in lists]:
        raise InputError(
            f"{path} is already converted for {runtime}, so {', '.join(others)} cannot be tried on it; "
            "check it with -t selection:FILE alone, or give the PyTorch model"
        )
    if extra := vendor_files.EXTRAS[runtime]:
        extras.require(extra, f"reading {path}")
    operators: set[str] = set()

    @cache
    def read(stamp: Stamp) -> Requirements:
        required = vendor_files.requirements(path, stamp, args, kwargs, parse_shapes(shapes), dynamic=bool(dynamic))
        operators.update(need.name for need in required.needs if need.root)
        return required

    findings = {target: handler.judge_file(runtime, read) for target, handler in lists.items()}
    return len(operators), {
        target: TargetResult(not found.gaps, found.evidence, found.gaps, found.remarks)
        for target, found in findings.items()
    }
