"""Runs a model on a runner that was built from a checkout, and compares the outputs with eager's."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type, scalar_type_enum

from opcarve.capture.export.tracing import quiet_torch
from opcarve.capture.graph.signature import user_outputs
from opcarve.capture.model import Captured
from opcarve.errors import OpcarveError
from opcarve.operators.vendors.executorch import programs
from opcarve.reference.sampled_program import SampledProgram
from opcarve.reference.synthetic import probe_inputs

_TIMEOUT_SECONDS = 1800


def _encoded(value: Any) -> bytes:
    """Return an input as the file that runner.cpp reads."""
    if isinstance(value, torch.Tensor):
        words = ["tensor", int(scalar_type_enum(value.dtype)), value.dim(), *value.shape]
        elements: bytes = value.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return f"{' '.join(map(str, words))}\n".encode() + elements
    if isinstance(value, bool):
        return f"bool {int(value)}\n".encode()
    if isinstance(value, int | float):
        return f"{type(value).__name__} {value}\n".encode()
    return b"other\n"


def _decoded(content: bytes) -> Any:
    """Return the output in a file that runner.cpp wrote."""
    line, _, elements = content.partition(b"\n")
    kind, *words = line.decode().split()
    if kind == "other":
        return None
    if kind == "float":
        return float(words[0])
    if kind in ("int", "bool"):
        return int(words[0])
    scalar_type, rank, *shape_and_order = map(int, words)
    dtype = get_scalar_type(ScalarType(scalar_type))
    shape, order = shape_and_order[:rank], shape_and_order[rank:]
    flat = torch.frombuffer(bytearray(elements), dtype=dtype) if elements else torch.empty(0, dtype=dtype)
    return flat.reshape([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(rank)])


def _run(runner: Path, program: Path, leaves: Sequence[Any]) -> list[Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index, leaf in enumerate(leaves):
            (folder / f"input{index}").write_bytes(_encoded(leaf))
        try:
            process = subprocess.run(
                [runner, program, folder], capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise OpcarveError(f"no answer within {_TIMEOUT_SECONDS} s") from None
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2] or f"it ended with {process.returncode}"
            raise OpcarveError(programs.explain(OpcarveError(cause), process.stderr))
        count = len(list(folder.glob("output*")))
        return [_decoded((folder / f"output{index}").read_bytes()) for index in range(count)]


def mismatch(runner: Path, model: Captured) -> str | None:
    """Return why the runner fails on the model or how it differs from eager, or None if it agrees."""
    samples = probe_inputs(model.program, model.inputs, model.ranges)
    sampled = SampledProgram(model.program, samples, model.eager, python_state=model.notes.python_state)
    output_count = len(user_outputs(model.program))
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "model.pte")
        with quiet_torch():
            program.write_bytes(programs.lower(model.program).buffer)

        def run(leaves: list[Any]) -> list[Any]:
            _, outputs = programs.split_results(_run(runner, program, leaves), output_count)
            return sampled.computed(outputs)

        try:
            return sampled.mismatch(run)
        except OpcarveError as error:
            return str(error)
