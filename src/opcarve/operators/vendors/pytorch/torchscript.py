"""Finds what a TorchScript or lite-interpreter (`.ptl`) model needs of a PyTorch runtime."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import Any, Literal

import torch

from opcarve.capture.sizes import require_input
from opcarve.capture.sources.archive import ZIP_ERRORS
from opcarve.common.records.select import Need, Requirements
from opcarve.common.torch_private.profiling import called_operators
from opcarve.common.torch_private.torchscript import load_script, mobile_operators, script_operators
from opcarve.errors import InputError, first_line
from opcarve.operators.vendors.pytorch.scenarios import BATCHES, GIVEN, Inputs, other_inputs
from opcarve.operators.vendors.pytorch.selection import Tracer

NOT_TRACED = "NOT TRACED"
"""The caveat of a file that could not be run starts with this."""
_MAX_DTYPE_GUESSES = 64


def _container(path: Path) -> Literal["flatbuffer", "bytecode", "script"] | None:
    """Return which of TorchScript's three file formats this is, or None for any other file."""
    with suppress(*ZIP_ERRORS):
        with path.open("rb") as stream:
            stream.seek(4)  # A flatbuffer's identifier follows the offset of its root.
            if stream.read(4) == b"PTMF":
                return "flatbuffer"
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
        if "bytecode.pkl" in members:
            return "bytecode"
        if "constants.pkl" in members:
            return "script"
    return None


def is_torchscript(path: Path) -> bool:
    """Return whether the path is a TorchScript file, by its suffix `.ptl` or by its content."""
    # Unlike `Path.is_file`, `os.path.isfile` raises for no path, however long.
    return path.suffix.lower() == ".ptl" or (os.path.isfile(path) and _container(path) is not None)  # noqa: PTH113


def _inputs_of_shape(module: Any, shapes: Mapping[str, tuple[int, ...]]) -> Inputs:
    """Return the first mix of float32 and int64 inputs that runs, since TorchScript does not record their dtypes."""
    _self, *parameters = module.forward.schema.arguments
    for name in shapes:
        require_input("--shape", name, [parameter.name for parameter in parameters])
    required = [parameter.name for parameter in parameters if not parameter.has_default_value()]
    if absent := [name for name in required if name not in shapes]:
        raise InputError(f"the model also takes {', '.join(absent)}; give a --shape for each input")
    generator = torch.Generator().manual_seed(0)
    errors = []
    for are_floats in islice(product((True, False), repeat=len(shapes)), _MAX_DTYPE_GUESSES):
        kwargs = {
            name: torch.randn(shape, generator=generator) if is_float else torch.ones(shape, dtype=torch.int64)
            for (name, shape), is_float in zip(shapes.items(), are_floats, strict=True)
        }
        try:
            with torch.no_grad():
                module(**kwargs)
        except Exception as error:
            errors.append(str(error).strip().rpartition("\n")[2][:200])
        else:
            return Inputs(GIVEN, (), kwargs)
    raise InputError(f"the model does not run on inputs of that --shape: {errors[0]}; check the sizes")


def requirements(
    path: Path, shapes: Mapping[str, tuple[int, ...]], given: Inputs | None, batches: Sequence[int]
) -> Requirements:
    """Return the file's needs, traced on the given inputs, or on ones of the shapes, or on those that it bundles."""
    tracer = Tracer()
    container = _container(path)
    try:
        with called_operators() as loading:
            module = load_script(path, flatbuffer=container == "flatbuffer")
        names = script_operators(path, module) if container == "script" else mobile_operators(path)
    except Exception as error:
        raise InputError(f"torch cannot load {path} as TorchScript: {first_line(error, 120)}; save it again") from error
    tracer.record(loading, "its weights being loaded", usual=True)
    if given is None and shapes:
        given = _inputs_of_shape(module, shapes)
    examples = [given] if given else []
    if not examples and hasattr(module, "get_all_bundled_inputs"):
        with called_operators() as unpacking:
            examples = [Inputs(GIVEN, tuple(args), {}) for args in module.get_all_bundled_inputs()]
        tracer.record(unpacking, "its bundled inputs", usual=False)
    for example in examples:
        tracer.trace_all(module, [example, *other_inputs(example, (*BATCHES, *batches))])
    if not examples:
        tracer.caveats.append(
            f"{NOT_TRACED}: the file has no example inputs, so the operators that its kernels call are absent and a "
            "runtime of this list alone will fail; give --shape NAME=SIZES for each input"
        )
    return tracer.requirements(Need(name, "the model calls it") for name in names)
