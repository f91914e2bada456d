"""This peer is ONNX Runtime's CPU provider, on the default exporter's model, fully optimised ahead of time."""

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
"""From this opset, attention is one operator with a fused kernel. The optimiser does not recover it from its parts."""
_MODEL_FILE = "model.onnx"


def _open_session(path: Path, options: Any) -> Any:
    """Open a session directly, since `vendors.onnx.runtime` would bring torch into the measured process."""
    import onnxruntime

    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def int8_sums_saturate() -> bool:
    """Return whether this CPU adds 8-bit products in 16 bits, for which ONNX Runtime advises 7-bit weights."""
    import numpy as np

    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return bool(features.get("AVX2") and not features.get("AVX512VNNI"))


def _quantise(source: Path, target: Path) -> str:
    """Write the model with dynamic int8 quantisation, and return the settings in words."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantiser transposes Gemm's weights, then trips over their recorded shapes.
    saturates = int8_sums_saturate()
    quantize_dynamic(
        model,
        target,
        op_types_to_quantize=["MatMul", "Gather"],  # opcarve quantises the same. Gemm becomes MatMul first.
        per_channel=True,
        reduce_range=saturates,
        weight_type=QuantType.QInt8,
        use_external_data_format=True,
    )
    return f"dynamic int8 per channel{' in 7 bits' if saturates else ''}"


def _save_optimised(source: Path, folder: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.optimized_model_filepath = str(folder / _MODEL_FILE)
    # Weights in a file of their own are mapped. Inside the model, they are held twice while it loads.
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    _open_session(source, options)


def _prepare_at(opset: int, captured: Captured, folder: Path, settings: Settings) -> str:
    """Export, quantise and optimise the model at one opset, and run it once to see that the runtime takes it."""
    from tempfile import TemporaryDirectory

    import torch

    from opcarve.operators.vendors.onnx import exporters

    with TemporaryDirectory() as scratch:
        exported, quantised = Path(scratch, "exported.onnx"), Path(scratch, "quantised.onnx")
        with torch.no_grad():  # With gradients the exporter fails on some models that it otherwise takes, such as T5.
            exporters.export(captured.program, exported, opset)
        if settings.precision == "int8":
            precision = _quantise(exported, quantised)
            _save_optimised(quantised, folder)
        else:
            precision = "float32"
            _save_optimised(exported, folder)
    load(folder, settings.threads, inputs_of(captured)).run()
    return f"{precision}, opset {opset}, all optimisations applied ahead of time"


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    """Prepare the model at the opset with fused attention, or failing that at the default one."""
    from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET

    try:
        return _prepare_at(_ATTENTION_OPSET, captured, folder, settings)
    except Exception:  # Its attention kernel refuses some masks, and other kernels stop at an earlier opset.
        for path in folder.iterdir():
            path.unlink()
    return _prepare_at(DEFAULT_OPSET, captured, folder, settings)


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    """Open the optimised model without optimising it again, which would lengthen the cold start."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    session = _open_session(folder / _MODEL_FILE, options)
    feeds = {spec.name: array for spec, array in zip(session.get_inputs(), graph_arrays(inputs), strict=True)}
    return Session(partial(session.run, [spec.name for spec in session.get_outputs()], feeds))


PEER = Peer(
    name="onnxruntime",
    prepare=prepare,
    load=load,
    distributions=("onnxruntime", "onnxscript", "onnx", "torch"),
    libraries=("*/onnxruntime/capi/*",),
    extra="onnx",
    reduced_precisions=("int8",),
)
