"""Running a model on a runner that was built from a checkout, against eager."""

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

TIME_LIMIT = 1800


def _encoded(value: Any) -> bytes:
    """As runner.cpp reads it."""
    if isinstance(value, torch.Tensor):
        words = ["tensor", int(scalar_type_enum(value.dtype)), value.dim(), *value.shape]
        elements: bytes = value.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return f"{' '.join(map(str, words))}\n".encode() + elements
    if isinstance(value, int | float):
        return f"{type(value).__name__} {value + 0}\n".encode()
    return b"other\n"


def _decoded(content: bytes) -> Any:
    line, _, elements = content.partition(b"\n")
    kind, *words = line.decode().split()
    if kind != "tensor":
        return None if kind == "other" else float(words[0]) if kind == "float" else int(words[0])
    number, rank, *axes = map(int, words)
    dtype, shape, order = get_scalar_type(ScalarType(number)), axes[:rank], axes[rank:]
    flat = torch.frombuffer(bytearray(elements), dtype=dtype) if elements else torch.empty(0, dtype=dtype)
    return flat.reshape([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(rank)])


def _run(runner: Path, program: Path, leaves: Sequence[Any]) -> list[Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for place, leaf in enumerate(leaves):
            (folder / f"input{place}").write_bytes(_encoded(leaf))
        try:
            done = subprocess.run(
                [runner, program, folder], capture_output=True, text=True, errors="replace", timeout=TIME_LIMIT
            )
        except subprocess.TimeoutExpired:
            raise OpcarveError(f"no answer within {TIME_LIMIT} s") from None
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"it ended with {done.returncode}"
            raise OpcarveError(programs.explain(OpcarveError(cause), done.stderr))
        count = len(list(folder.glob("output*")))
        return [_decoded((folder / f"output{place}").read_bytes()) for place in range(count)]


def mismatch(runner: Path, model: Captured) -> str | None:
    """Why the runner fails on the model, or how it differs from eager. None if it agrees."""
    samples = probe_inputs(model.program, model.inputs, model.ranges)
    sampled = SampledProgram(model.program, samples, model.eager, python_state=model.notes.python_state)
    count = len(user_outputs(model.program))
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "model.pte")
        with quiet_torch():
            program.write_bytes(programs.lower(model.program).buffer)

        def run(leaves: list[Any]) -> list[Any]:
            outputs = _run(runner, program, leaves)
            return sampled.computed(outputs[len(outputs) - count :])

        try:
            return sampled.mismatch(run)
        except OpcarveError as error:
            return str(error)
