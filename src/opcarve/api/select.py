"""This module holds `select`, which writes the operator list for a selective build of a runtime."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.model import Captured, Model
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.common import extras
from opcarve.common.files import write_text
from opcarve.common.paths import user_path
from opcarve.common.records.select import GeneratedFile, ProvedRunner, Requirements, SelectedOperator, Selection
from opcarve.common.torch_private.onnx_flag import in_onnx_export
from opcarve.errors import InputError, OpcarveError
from opcarve.operators.oplists import runtimes, vendor_files
from opcarve.operators.oplists.build_settings import build_settings, cmake_path, kernel_names
from opcarve.operators.oplists.lists import Stamp, merge_requirements, with_traced
from opcarve.operators.oplists.read import read_list
from opcarve.operators.vendors.executorch.checkout import built_runners, cmake_list, require_checkout
from opcarve.operators.vendors.onnx.opsets import OPSETS
from opcarve.operators.vendors.pytorch import torchgen
from opcarve.operators.vendors.pytorch.scenarios import SETTINGS

log = logging.getLogger(__name__)

MAX_BATCH = 4096

_PLATFORMS = ("amd64", "arm")
_WHERE_LIST_HOLDS = {
    "pytorch": "a traced list holds for the traced paths: inference on this CPU, with "
    + "; ".join(setting.label for setting in SETTINGS),
    "executorch": "the list holds for this lowering; a delegate's kernels belong to its backend and are not listed",
    "onnxruntime": "the list holds for the CPU provider of this version of ONNX Runtime",
}
_WHY_NOT_BUILT = {
    "pytorch": "opcarve does not build PyTorch",
    "executorch": "--prove CHECKOUT builds one",
    "onnxruntime": "ONNX Runtime's build fetches its dependencies itself, so no checkout is enough",
}
_ALL_DTYPES = "every dtype is kept: only an instrumented PyTorch can tell which a kernel needs; --traced takes its file"


@dataclass(frozen=True)
class _Graph:
    """A graph is a model, or one entry of a model, with what it needs of the runtime."""

    label: str
    requirements: Requirements
    captured: Captured | None = None
    """This is None for a runtime's own file, which has no eager model to be compared with."""


def _stamp(runtime: str, platform: str | None, opset: int | None, has_pytorch_options: bool) -> Stamp:
    """Return the stamp that says what a list is for, or raise `InputError` if the options do not suit the runtime."""
    if runtime not in vendor_files.EXTRAS:
        raise InputError(f"unknown runtime {runtime!r}; choose from {', '.join(vendor_files.EXTRAS)}")
    if has_pytorch_options and runtime != "pytorch":
        raise InputError("--generate and --batch go with --for pytorch only; leave them out")
    if (platform or opset is not None) and runtime != "onnxruntime":
        raise InputError("--platform and --opset go with --for onnxruntime only; leave them out")
    if platform not in (None, *_PLATFORMS):
        raise InputError(f"unknown platform {platform!r}; choose from {', '.join(_PLATFORMS)}")
    if opset is not None and opset not in OPSETS:
        raise InputError(f"the ONNX exporter cannot write opset {opset}; choose from {min(OPSETS)} to {max(OPSETS)}")
    if extra := vendor_files.EXTRAS[runtime]:
        extras.require(extra, f"a list for {runtime}")
    if runtime != "onnxruntime":
        return Stamp(runtime)
    from opcarve.operators.vendors.onnx.selection import host_platform

    return Stamp(runtime, platform or host_platform(), opset)


def _with_model(request: ModelRequest, model: Model, args: Any = None, kwargs: Any = None) -> ModelRequest:
    return replace(request, model=model, args=args, kwargs=kwargs)


def _requests(models: Any, args: Any, kwargs: Any, shapes: Shapes, dynamic: Dynamic) -> list[ModelRequest]:
    """Return a request for each model. All share the sizes, and one that comes as a tuple has its own examples."""
    shared = ModelRequest(models, args, kwargs, shapes, dynamic)
    if not isinstance(models, list | tuple):
        return [shared]
    if not models:
        raise InputError("there is no model to select for; give at least one")
    return [
        _with_model(shared, *model) if isinstance(model, tuple) else replace(shared, model=model) for model in models
    ]


def _check_destinations(model_files: Sequence[str], out: Path | None, generate: Path | None) -> None:
    """Refuse, before work that can take minutes, a path that cannot be written or that is a model's."""
    if out and out.is_dir():
        raise InputError(f"{out} is a folder; give -o the name of a file")
    if out and os.path.realpath(out) in map(os.path.realpath, model_files):
        raise InputError(f"{out} is one of the models; give -o another name")
    if generate and generate.exists() and not generate.is_dir():
        raise InputError(f"{generate} is a file; give --generate a folder")


def _check_proof_is_possible(model_files: Sequence[str], runtime: str, checkout: Path) -> None:
    if runtime != "executorch":
        raise InputError("--prove goes with --for executorch only; leave it out")
    for file in model_files:
        if Path(file).suffix.lower() == ".pte":
            raise InputError(f"--prove compares with eager PyTorch, and {file} is a .pte; give the PyTorch model")
    require_checkout(checkout)


def _graphs_of(request: ModelRequest, stamp: Stamp, batches: Sequence[int]) -> list[_Graph]:
    """Return the model's graph, or one for each of its entries."""
    if file_runtime := vendor_files.runtime_of(request.model):
        assert isinstance(request.model, str | os.PathLike)
        path = os.fspath(request.model)
        if file_runtime != stamp.runtime:
            raise InputError(
                f"{path} is a model for {file_runtime}; use --for {file_runtime}, or give the PyTorch model"
            )
        return [_Graph(path, vendor_files.requirements(request, stamp, batches))]
    with in_onnx_export(stamp.runtime == "onnxruntime"):
        entries = capture_entries(request, to_run=False)
    log.info("finding what %s needs of %s", entries.label, stamp.runtime)
    return [
        _Graph(captured.label, runtimes.requirements(captured, stamp, batches), captured)
        for captured in entries.captured.values()
    ]


def _requirements_by_label(graphs: Sequence[_Graph]) -> dict[str, Requirements]:
    """Return the graphs' requirements, sorted by label. A graph whose label is taken by a different one is numbered."""
    by_label: dict[str, Requirements] = {}
    for graph in graphs:
        label = graph.label
        if label in by_label and by_label[label] != graph.requirements:
            label = f"{label} #{len(by_label) + 1}"
        by_label[label] = graph.requirements
    return dict(sorted(by_label.items()))


def _prove(checkout: Path, cmake_text: str, graphs: Sequence[_Graph]) -> ProvedRunner:
    """Build ExecuTorch's runner with only the listed kernels, and compare its outputs with eager's on every graph."""
    from opcarve.operators.vendors.executorch.proof import mismatch

    with built_runners(checkout, cmake_text) as runners:
        for graph in graphs:
            assert graph.captured is not None
            log.info("running %s", graph.label)
            if problem := mismatch(runners.reduced, graph.captured):
                full = "so does the full one" if mismatch(runners.full, graph.captured) else "the full one is right"
                remedy = "`opcarve check -t executorch` names the calls"
                raise OpcarveError(f"the reduced runner fails on {graph.label}: {problem}; {full}, and {remedy}")
        return ProvedRunner(bytes=runners.reduced.stat().st_size, full_bytes=runners.full.stat().st_size)


def _not_proved(
    runtime: str, requirements: Mapping[str, Requirements], traced: str | os.PathLike[str] | None, was_built: bool
) -> Iterator[str]:
    """Yield each limit on what is known of the list."""
    if not was_built:
        yield "no reduced runtime was built or run"
        yield _WHY_NOT_BUILT[runtime]
    if runtime == "pytorch":
        yield _ALL_DTYPES if traced is None else f"the dtypes hold for the runs that {traced} traced"
    yield _WHERE_LIST_HOLDS[runtime]
    for label, graph_requirements in requirements.items():
        for caveat in graph_requirements.caveats:
            yield f"{label}: {caveat}"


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
    """List the operators that a runtime needs for one model or for several, in that runtime's own format.

    `model`, `args`, `kwargs`, `shapes` and `dynamic` name the model, as `help(opcarve)` describes. It may also be a
    TorchScript, `.ptl`, `.pte` or `.onnx` file, or a list of models, in which a module comes as `(module, args)` or
    `(module, args, kwargs)`.

    `runtime` is `pytorch`, `executorch` or `onnxruntime`, and `out` names the file to write. Each has its options:

    - For `pytorch`, `batches` are further batch sizes to trace, `traced` is a file from `model_tracer` whose dtypes
      alone are kept, and `generate` is a folder in which torchgen writes ATen's sources for the list.
    - For `executorch`, `prove` is a checkout of ExecuTorch, from which a runner is built with the list.
      `OpcarveError` is raised if that runner does not give eager's outputs.
    - For `onnxruntime`, `platform` is the device's `amd64` or `arm`, and `opset` is the one to export at.

    The result holds the list's `text`, the build `settings` that use it, and what was and was not proved of it.
    """
    stamp = _stamp(runtime.lower(), platform, opset, has_pytorch_options=generate is not None or bool(batches))
    if any(not 1 <= size <= MAX_BATCH for size in batches):
        raise InputError(f"--batch is past its limits; choose from 1 to {MAX_BATCH}")
    requests = _requests(model, args, kwargs, shapes, dynamic)
    model_files = [os.fspath(request.model) for request in requests if isinstance(request.model, str | os.PathLike)]
    out = None if out is None else user_path(out)
    generate = None if generate is None else user_path(generate)
    _check_destinations(model_files, out, generate)
    if prove is not None:
        _check_proof_is_possible(model_files, stamp.runtime, user_path(prove))
    if traced is not None and stamp.runtime != "pytorch":
        raise InputError("--traced goes with --for pytorch only; leave it out")
    traced_list = None if traced is None else read_list(traced)

    graphs = [graph for request in requests for graph in _graphs_of(request, stamp, batches)]
    requirements = _requirements_by_label(graphs)
    oplist = merge_requirements(stamp, requirements)
    if traced_list is not None:
        oplist = with_traced(oplist, traced_list, str(traced))
    text, proved = runtimes.write_checked(oplist)
    cmake_text = cmake_list(kernel_names(oplist), str(stamp)) if stamp.runtime == "executorch" else ""

    runner = None
    if prove is not None:
        runner = _prove(user_path(prove), cmake_text, graphs)
        proved.append("a runner built from it by ExecuTorch's CMake gives eager's answers on the examples")
    generated: tuple[GeneratedFile, ...] = ()
    if generate:
        log.info("running torchgen, with and without the list")
        generated = torchgen.generate(text, generate)
        proved.append(f"torchgen generated ATen's sources from it, in {generate}")
    if out:
        write_text(out, text)
        if cmake_text:
            write_text(cmake_path(out), cmake_text)

    return Selection(
        runtime=stamp.runtime,
        platform=stamp.platform,
        models=tuple(requirements),
        operators=tuple(
            SelectedOperator(name, entry.root, tuple(sorted(entry.types)), entry.models)
            for name, entry in oplist.entries.items()
        ),
        covered={label: needs.covered for label, needs in requirements.items()},
        proved=tuple(proved),
        not_proved=tuple(_not_proved(stamp.runtime, requirements, traced, was_built=runner is not None)),
        output=None if out is None else str(out),
        generated=generated,
        text=text,
        settings=build_settings(oplist, out),
        runner=runner,
    )
