"""Finds what a model that is already in a runtime's own format needs of it: a `.pte`, `.onnx` or TorchScript file."""

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import torch

from opcarve.capture.request import ModelRequest
from opcarve.common.paths import user_path
from opcarve.common.records.select import Requirements
from opcarve.common.worker import ForkedWorker, WorkerError
from opcarve.errors import InputError
from opcarve.operators.oplists.lists import Stamp
from opcarve.operators.vendors.pytorch import torchscript
from opcarve.operators.vendors.pytorch.scenarios import GIVEN, Inputs

log = logging.getLogger(__name__)

EXTRAS = {"pytorch": None, "executorch": "executorch", "onnxruntime": "onnx"}
"""Reading each runtime's files needs this extra of opcarve."""

_RUNTIMES_BY_SUFFIX = {".pte": "executorch", ".onnx": "onnxruntime"}
_TIMEOUT_SECONDS = 1800


def runtime_of(model: object) -> str | None:
    """Return the runtime whose own file this is, or None for every other kind of model."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = user_path(model)
    runtime = _RUNTIMES_BY_SUFFIX.get(path.suffix.lower())
    if runtime is None and torchscript.is_torchscript(path):
        runtime = "pytorch"
    if runtime and not path.is_file():
        raise InputError(f"{os.fspath(model)} is not a file; check the path")
    return runtime


def requirements(request: ModelRequest, stamp: Stamp, batches: Sequence[int] = ()) -> Requirements:
    """Return the needs of a file of the stamp's runtime. Only TorchScript is run, on the inputs or on the shapes."""
    assert isinstance(request.model, str | os.PathLike)
    if request.dynamic or (request.input_shapes and stamp.runtime != "pytorch"):
        remedy = "leave out --shape and --dynamic"
        raise InputError(f"{os.fspath(request.model)} is already exported, so its sizes cannot change; {remedy}")
    path = user_path(request.model)
    if stamp.runtime != "pytorch":
        return _read_in_worker(path, stamp)
    args = (request.args,) if isinstance(request.args, torch.Tensor) else tuple(request.args or ())
    inputs = Inputs(GIVEN, args, dict(request.kwargs or {})) if args or request.kwargs else None
    return torchscript.requirements(path, request.input_shapes, inputs, batches)


def _check_header(path: Path, runtime: str) -> None:
    """Refuse a file whose first bytes show that it is no model."""
    try:
        with path.open("rb") as stream:
            header = stream.read(64)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from error
    if header.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    flatbuffer_identifier = header[4:8]
    if runtime == "executorch" and not flatbuffer_identifier.startswith(b"ET"):
        raise InputError(f"{path} is not an ExecuTorch program; give the .pte file that to_executorch() wrote")


def _read(path: Path, folder: Path, stamp: Stamp) -> Requirements:
    if stamp.runtime == "executorch":
        from opcarve.operators.vendors.executorch.selection import read_program

        return read_program(path, folder)
    from opcarve.operators.vendors.onnx.selection import host_platform, read_model

    return read_model(path, folder, stamp.platform or host_platform())


def _read_in_worker(path: Path, stamp: Stamp) -> Requirements:
    """Read a `.pte` or `.onnx` file in a worker, since the readers are native code that a damaged file can abort."""
    log.info("reading %s", path)
    _check_header(path, stamp.runtime)
    worker = ForkedWorker(lambda _: SimpleNamespace(read=_read), verbose=log.isEnabledFor(logging.DEBUG))
    with tempfile.TemporaryDirectory() as folder, worker:
        try:
            required: Requirements = worker.call("read", path, Path(folder), stamp, timeout=_TIMEOUT_SECONDS)
        except WorkerError as error:
            cause = "its reader crashed, so the file is damaged" if error.kind == "died" else error
            raise InputError(f"{stamp.runtime} cannot read {path}: {cause}; copy or export it again") from error
    return required
