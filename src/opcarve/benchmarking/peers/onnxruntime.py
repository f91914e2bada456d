"""ONNX Runtime's CPU provider, on the default exporter's model with every optimisation applied ahead of time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcarve.benchmarking.inputs import Input, graph_arrays, inputs_of
from opcarve.benchmarking.peer import Peer, Session, Settings

if TYPE_CHECKING:
    from opcarve.capture.model import Captured

_ATTENTION_OPSET = 23
"""From here attention is one operator with a fused kernel, which the optimiser does not recover from its parts."""


def _open(path: Path, options: Any) -> Any:
    """`vendors.onnx.runtime` would bring torch into the measured process."""
    import onnxruntime

    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _quantise(source: Path, target: Path) -> str:
    import numpy as np
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantiser transposes Gemm's weights, then trips over their recorded shapes.
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    saturates = bool(features.get("AVX2") and not features.get("AVX512VNNI"))
    quantize_dynamic(
        model,
        target,
        op_types_to_quantize=["MatMul", "Gather"],  # What opcarve quantises. Gemm is rewritten to MatMul first.
        per_channel=True,
        reduce_range=saturates,
        weight_type=QuantType.QInt8,
        use_external_data_format=True,
    )
    return f"dynamic int8 per channel{' in 7 bits' if saturates else ''}"


def _prepare_at(opset: int, captured: Captured, folder: Path, settings: Settings) -> str:
    from tempfile import TemporaryDirectory

    import onnxruntime
    import torch

    from opcarve.operators.vendors.onnx import exporters

    with TemporaryDirectory() as scratch:
        path, precision = Path(scratch, "exported.onnx"), "float32"
        with torch.no_grad():  # With gradients the exporter fails on some models that it otherwise takes, such as T5.
            exporters.export(captured.program, path, opset)
        if settings.precision == "int8":
            exported, path = path, Path(scratch, "quantised.onnx")
            precision = _quantise(exported, path)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.optimized_model_filepath = str(folder / "model.onnx")
        # Weights in a file of their own are mapped; inside the model they are held twice while it loads.
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        _open(path, options)
    load(folder, settings.threads, inputs_of(captured)).run()
    return f"{precision}, opset {opset}, all optimisations applied ahead of time"


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET

    try:
        return _prepare_at(_ATTENTION_OPSET, captured, folder, settings)
    except Exception:  # Its attention kernel refuses some masks, and other kernels stop at an earlier opset.
        for path in folder.iterdir():
            path.unlink()
    return _prepare_at(DEFAULT_OPSET, captured, folder, settings)


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    session = _open(folder / "model.onnx", options)
    feeds = {slot.name: array for slot, array in zip(session.get_inputs(), graph_arrays(inputs), strict=True)}
    return Session(partial(session.run, [slot.name for slot in session.get_outputs()], feeds))


PEER = Peer(
    "onnxruntime",
    prepare,
    load,
    ("onnxruntime", "onnxscript", "onnx", "torch"),
    ("*/onnxruntime/capi/*",),
    extra="onnx",
    reduced_precisions=("int8",),
)
