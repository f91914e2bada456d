"""Runs ONNX Runtime on the CPU, with torch tensors in and out."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch


def open_session(path: Path, threads: int = 0) -> Any:
    """Return a session with the default optimisations. Zero threads is the runtime's own choice."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Return a complex tensor as the pairs of reals that the exporter stores it as."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _to_runtime(value: Any) -> Any:
    tensor = _as_real(torch.as_tensor(value).detach()).contiguous()
    if tensor.dtype == torch.bfloat16:  # NumPy has no bfloat16, so its bits are passed.
        bits = tensor.view(torch.uint16).numpy()
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(tensor.numpy())


def _from_runtime(value: Any) -> torch.Tensor:
    if value.element_type() == onnx.TensorProto.BFLOAT16:
        bits = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint16)
        return torch.from_numpy(bits.copy()).view(torch.bfloat16).reshape(value.shape())
    return torch.from_numpy(np.array(value.numpy()))


def run(session: Any, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Run on one tensor or number for each input of the graph, in its order."""
    feeds = {spec.name: _to_runtime(value) for spec, value in zip(session.get_inputs(), inputs, strict=True)}
    return [_from_runtime(value) for value in session.run_with_ort_values(None, feeds)]


def like_eager(output: torch.Tensor, eager: Any) -> torch.Tensor:
    """Return an output as a complex tensor again, where eager's is one."""
    holds_pairs = output.shape[-1:] == (2,) and output.dtype in (torch.float32, torch.float64)
    if holds_pairs and isinstance(eager, torch.Tensor) and eager.is_complex():
        return torch.view_as_complex(output)
    return output
