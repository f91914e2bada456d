"""What a model that is already in a runtime's own format needs of it: a `.pte`, `.onnx` or TorchScript file."""

import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from opcarve.common.files import user_path
from opcarve.common.records.select import Requirements
from opcarve.common.worker import ForkedWorker, WorkerError
from opcarve.errors import InputError
from opcarve.operators.oplists.lists import Stamp
from opcarve.operators.vendors.pytorch import torchscript
from opcarve.operators.vendors.pytorch.scenarios import Inputs
from opcarve.operators.vendors.pytorch.selection import GIVEN

log = logging.getLogger(__name__)

TIME_LIMIT = 1800
EXTRAS = {"pytorch": None, "executorch": "executorch", "onnxruntime": "onnx"}
"""The extra of opcarve that reads each runtime's files."""
_SUFFIXES = {".pte": "executorch", ".onnx": "onnxruntime"}


def runtime_of(model: object) -> str | None:
    """The runtime whose own file this is, or None for every other kind of model."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = user_path(model)
    runtime = _SUFFIXES.get(path.suffix.lower()) or ("pytorch" if torchscript.is_torchscript(path) else None)
    if runtime and not path.is_file():
        raise InputError(f"{os.fspath(model)} is not a file; check the path")
    return runtime


def requirements(
    model: str | os.PathLike[str],
    stamp: Stamp,
    args: Sequence[Any] | torch.Tensor | None,
    kwargs: Mapping[str, Any] | None,
    shapes: Mapping[str, tuple[int, ...]],
    *,
    dynamic: bool,
    batches: Sequence[int] = (),
) -> Requirements:
    """The needs of a file of the stamp's runtime. Only TorchScript is run, on the inputs or on ones of the shapes."""
    if dynamic or (shapes and stamp.runtime != "pytorch"):
        remedy = "leave out --shape and --dynamic"
        raise InputError(f"{os.fspath(model)} is already exported, so its sizes cannot change; {remedy}")
    if stamp.runtime != "pytorch":
        return _read(user_path(model), stamp)
    args = (args,) if isinstance(args, torch.Tensor) else args
    inputs = Inputs(GIVEN, tuple(args or ()), dict(kwargs or {})) if args or kwargs else None
    return torchscript.requirements(user_path(model), shapes, inputs, batches)


def _read(path: Path, stamp: Stamp) -> Requirements:
    """In a worker, since these readers are native code that a damaged file can abort."""
    log.info("reading %s", path)
    try:
        with path.open("rb") as stream:
            start = stream.read(64)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from error
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    if stamp.runtime == "executorch" and start[4:6] != b"ET":
        raise InputError(f"{path} is not an ExecuTorch program; give the .pte file that to_executorch() wrote")
    vendor = "onnx" if stamp.runtime == "onnxruntime" else "executorch"
    reader = ForkedWorker(
        lambda _: import_module(f"opcarve.operators.vendors.{vendor}.selection"),
        verbose=log.isEnabledFor(logging.DEBUG),
    )
    with tempfile.TemporaryDirectory() as folder, reader:
        job: tuple[Any, ...] = "read_program", path, Path(folder)
        if vendor == "onnx":
            job = "read_model", path, Path(folder), stamp.platform
        try:
            found: Requirements = reader.call(*job, timeout=TIME_LIMIT)
        except WorkerError as error:
            cause = "its reader crashed, so the file is damaged" if error.kind == "died" else error
            raise InputError(f"{stamp.runtime} cannot read {path}: {cause}; copy or export it again") from error
    return found
