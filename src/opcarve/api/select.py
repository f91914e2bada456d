"""`select`: the operator list for a selective build."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.model import Captured, Model
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sizes import Dynamic, Shapes, parse_dynamic, parse_shapes
from opcarve.common import extras
from opcarve.common.files import user_path, write_text
from opcarve.common.records.select import ProvedRunner, Requirements, SelectedOperator, Selection
from opcarve.common.torch_private.onnx_flag import in_onnx_export
from opcarve.errors import InputError, OpcarveError
from opcarve.operators.oplists import runtimes, vendor_files
from opcarve.operators.oplists.build_settings import build_settings, cmake_path, kernel_names
from opcarve.operators.oplists.lists import Stamp, merge_requirements, with_traced
from opcarve.operators.oplists.read import read_list
from opcarve.operators.vendors.executorch.checkout import built_runners, cmake_list, require_checkout
from opcarve.operators.vendors.pytorch import torchgen
from opcarve.operators.vendors.pytorch.scenarios import SETTINGS

log = logging.getLogger(__name__)

MAX_BATCH = 4096

_LIMITS = {
    "pytorch": "a traced list holds for the traced paths: inference on this CPU, with "
    + "; ".join(setting.label for setting in SETTINGS),
    "executorch": "the list holds for this lowering; a delegate's kernels belong to its backend and are not listed",
    "onnxruntime": "the list holds for the CPU provider of this version of ONNX Runtime",
}
_NOT_BUILT = {
    "pytorch": "opcarve does not build PyTorch",
    "executorch": "--prove CHECKOUT builds one",
    "onnxruntime": "ONNX Runtime's build fetches its dependencies itself, so no checkout is enough",
}
_ALL_DTYPES = "every dtype is kept: only an instrumented PyTorch can tell which a kernel needs; --traced takes its file"


def _stamp(runtime: str, platform: str | None, opset: int | None, pytorch_options: bool) -> Stamp:
    if runtime not in vendor_files.EXTRAS:
        raise InputError(f"unknown runtime {runtime!r}; choose from {', '.join(vendor_files.EXTRAS)}")
    if pytorch_options and runtime != "pytorch":
        raise InputError("--generate and --batch go with --for pytorch only; leave them out")
    if (platform or opset is not None) and runtime != "onnxruntime":
        raise InputError("--platform and --opset go with --for onnxruntime only; leave them out")
    if platform not in (None, "amd64", "arm"):
        raise InputError(f"unknown platform {platform!r}; choose from amd64, arm")
    if opset is not None and not 18 <= opset <= 23:
        raise InputError(f"the ONNX exporter cannot write opset {opset}; choose from 18 to 23")
    if extra := vendor_files.EXTRAS[runtime]:
        extras.require(extra, f"a list for {runtime}")
    if runtime != "onnxruntime":
        return Stamp(runtime)
    from opcarve.operators.vendors.onnx.selection import host_platform

    return Stamp(runtime, platform or host_platform(), opset)


@dataclass(frozen=True)
class _Read:
    label: str
    requirements: Requirements
    captured: Captured | None = None
    """None for a vendor's own file, which has no eager model to be compared with."""


def _requirements(
    given: tuple[Any, ...], stamp: Stamp, shapes: Shapes, dynamic: Dynamic, batches: Sequence[int]
) -> list[_Read]:
    """One for a model, or one for each of its entries."""
    model, (args, kwargs) = given[0], (*given[1:], None, None)[:2]
    if runtime := vendor_files.runtime_of(model):
        label = os.fspath(model)
        if runtime != stamp.runtime:
            raise InputError(f"{label} is a model for {runtime}; use --for {runtime}, or give the PyTorch model")
        found = vendor_files.requirements(ModelRequest(model, args, kwargs, shapes, dynamic), stamp, batches)
        return [_Read(label, found)]
    with in_onnx_export(stamp.runtime == "onnxruntime"):
        entries = capture_entries(ModelRequest(model, args, kwargs, shapes, dynamic), to_run=False)
    log.info("finding what %s needs of %s", entries.label, stamp.runtime)
    return [_Read(each.label, runtimes.requirements(each, stamp, batches), each) for each in entries.captured.values()]


def _check_destinations(models: Sequence[Any], out: Path | None, generate: Path | None) -> None:
    """Before the work, which can take minutes."""
    if out and out.is_dir():
        raise InputError(f"{out} is a folder; give -o the name of a file")
    files = [each for each in models if isinstance(each, str | os.PathLike)]
    if out and any(os.path.realpath(each) == os.path.realpath(out) for each in files):
        raise InputError(f"{out} is one of the models; give -o another name")
    if generate and generate.exists() and not generate.is_dir():
        raise InputError(f"{generate} is a file; give --generate a folder")


def _check_proof(models: Sequence[Any], runtime: str, checkout: Path) -> None:
    if runtime != "executorch":
        raise InputError("--prove goes with --for executorch only; leave it out")
    for model in models:
        if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".pte":
            raise InputError(f"--prove compares with eager PyTorch, and {model} is a .pte; give the PyTorch model")
    require_checkout(checkout)


def _prove(checkout: Path, selection: str, models: Sequence[_Read]) -> ProvedRunner:
    from opcarve.operators.vendors.executorch.proof import mismatch

    with built_runners(checkout, selection) as runners:
        for model in models:
            assert model.captured is not None
            log.info("running %s", model.label)
            if problem := mismatch(runners.reduced, model.captured):
                whose = "so does the full one" if mismatch(runners.full, model.captured) else "the full one is right"
                remedy = "`opcarve check -t executorch` names the calls"
                raise OpcarveError(f"the reduced runner fails on {model.label}: {problem}; {whose}, and {remedy}")
        return ProvedRunner(bytes=runners.reduced.stat().st_size, full_bytes=runners.full.stat().st_size)


def select(
    model: Model | Sequence[Model | tuple[Any, ...]],
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    runtime: str,
    out: str | os.PathLike[str] | None = None,
    generate: str | os.PathLike[str] | None = None,
    platform: str | None = None,
    opset: int | None = None,
    batches: Sequence[int] = (),
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    prove: str | os.PathLike[str] | None = None,
    traced: str | os.PathLike[str] | None = None,
) -> Selection:
    """The operators that `runtime` needs for one model, or for a list of models, in its own list format.

    In a list, a module comes as `(module, args)` or `(module, args, kwargs)`. `prove` is a checkout of ExecuTorch,
    from which a runner is built and run. `traced` is a file from PyTorch's `model_tracer`, whose dtypes are kept.
    """
    stamp = _stamp(runtime.lower(), platform, opset, generate is not None or bool(batches))
    if any(not 1 <= size <= MAX_BATCH for size in batches):
        raise InputError(f"--batch is past its limits; choose from 1 to {MAX_BATCH}")
    listed = model if isinstance(model, list | tuple) else [model]
    models = [each if isinstance(each, tuple) else (each, args, kwargs) for each in listed]
    if not models:
        raise InputError("there is no model to select for; give at least one")
    out, generate = (None if each is None else user_path(each) for each in (out, generate))
    _check_destinations([each[0] for each in models], out, generate)
    checkout = None if prove is None else user_path(prove)
    if checkout:
        _check_proof([each[0] for each in models], stamp.runtime, checkout)
    if traced is not None and stamp.runtime != "pytorch":
        raise InputError("--traced goes with --for pytorch only; leave it out")
    trace = None if traced is None else read_list(traced)
    shapes, dynamic = (
        parse_shapes(shapes),
        {f"{name}:{axis}": each for (name, axis), each in parse_dynamic(dynamic).items()},
    )

    read = [each for given in models for each in _requirements(given, stamp, shapes, dynamic, batches)]
    found: dict[str, Requirements] = {}
    for each in read:
        is_new = found.get(each.label, each.requirements) == each.requirements
        found[each.label if is_new else f"{each.label} #{len(found) + 1}"] = each.requirements
    found = dict(sorted(found.items()))
    oplist = (
        merge_requirements(stamp, found)
        if trace is None
        else with_traced(merge_requirements(stamp, found), trace, str(traced))
    )
    text, proved = runtimes.write_checked(oplist)
    not_proved = [] if checkout else ["no reduced runtime was built or run", _NOT_BUILT[stamp.runtime]]
    if stamp.runtime == "pytorch":
        not_proved.append(_ALL_DTYPES if trace is None else f"the dtypes hold for the runs that {traced} traced")
    for_cmake = cmake_list(kernel_names(oplist), str(stamp)) if stamp.runtime == "executorch" else ""
    runner = _prove(checkout, for_cmake, read) if checkout else None
    if runner:
        proved.append("a runner built from it by ExecuTorch's CMake gives eager's answers on the examples")
    if generate:
        log.info("running torchgen, with and without the list")
        proved.append(f"torchgen generated ATen's sources from it, in {generate}")
    generated = torchgen.generate(text, generate) if generate else ()
    if out:
        write_text(out, text)
        if for_cmake:
            write_text(cmake_path(out), for_cmake)
    caveats = [f"{label}: {caveat}" for label, each in found.items() for caveat in each.caveats]
    return Selection(
        runtime=stamp.runtime,
        platform=stamp.platform,
        models=tuple(found),
        operators=tuple(
            SelectedOperator(name, entry.root, tuple(sorted(entry.types)), entry.models)
            for name, entry in oplist.entries.items()
        ),
        covered={label: each.covered for label, each in found.items()},
        proved=tuple(proved),
        not_proved=(*not_proved, _LIMITS[stamp.runtime], *caveats),
        output=None if out is None else str(out),
        generated=generated,
        text=text,
        settings=build_settings(oplist, out),
        runner=runner,
    )
