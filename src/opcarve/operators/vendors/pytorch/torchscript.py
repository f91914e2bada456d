"""What a TorchScript or lite-interpreter (`.ptl`) model needs of a PyTorch runtime."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, Literal

import torch

from opcarve.capture.sizes import require_input
from opcarve.capture.sources.archive import ZIP_ERRORS
from opcarve.common.records.select import Need, Requirements
from opcarve.common.torch_private.profiling import called_operators
from opcarve.common.torch_private.torchscript import load_script, mobile_operators, script_operators
from opcarve.errors import InputError, first_line
from opcarve.operators.vendors.pytorch.scenarios import BATCHES, Inputs, input_variants
from opcarve.operators.vendors.pytorch.selection import GIVEN, Tracer

MAX_DTYPE_GUESSES = 64
NOT_TRACED = "NOT TRACED"


def _container(path: Path) -> Literal["flatbuffer", "bytecode", "script"] | None:
    with suppress(*ZIP_ERRORS):
        with path.open("rb") as stream:
            if stream.read(8)[4:] == b"PTMF":
                return "flatbuffer"
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
        if "bytecode.pkl" in members:
            return "bytecode"
        if "constants.pkl" in members:
            return "script"
    return None


def is_torchscript(path: Path) -> bool:
    return path.suffix.lower() == ".ptl" or (os.path.isfile(path) and _container(path) is not None)  # noqa: PTH113


def _inputs_of_shape(module: Any, shapes: Mapping[str, tuple[int, ...]]) -> Inputs:
    """TorchScript does not record its inputs' dtypes, so take the first of float32 and int64 that run."""
    parameters = module.forward.schema.arguments[1:]
    for name in shapes:
        require_input("--shape", name, [parameter.name for parameter in parameters])
    if absent := [each.name for each in parameters if each.name not in shapes and not each.has_default_value()]:
        raise InputError(f"the model also takes {', '.join(absent)}; give a --shape for each input")
    generator, errors = torch.Generator().manual_seed(0), []
    for _, floats in zip(range(MAX_DTYPE_GUESSES), product((True, False), repeat=len(shapes)), strict=False):
        kwargs = {
            name: torch.randn(shape, generator=generator) if is_float else torch.ones(shape, dtype=torch.int64)
            for (name, shape), is_float in zip(shapes.items(), floats, strict=True)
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
    """Traces the given inputs, or inputs of the given shapes, or those bundled in the file."""
    tracer, container = Tracer(), _container(path)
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
        tracer.trace_all(module, [example, *input_variants(example, (*BATCHES, *batches))])
    if not examples:
        tracer.caveats.append(
            f"{NOT_TRACED}: the file has no example inputs, so the operators that its kernels call are absent and a "
            "runtime of this list alone will fail; give --shape NAME=SIZES for each input"
        )
    return tracer.requirements(Need(name, "the model calls it") for name in names)
