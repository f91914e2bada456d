"""Wraps OpenVINO's converter and its CPU runtime. Nothing here imports torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import openvino


def convert(source: Any, path: Path, shapes: Sequence[Sequence[int]] | None = None) -> None:
    """Write an ExportedProgram or an ONNX file as OpenVINO's IR.

    The PyTorch front end leaves every axis dynamic, which is slower; `shapes` fixes all but those given as -1.
    """
    model = openvino.convert_model(source)
    if shapes is not None:
        model.reshape(dict(zip(model.inputs, map(openvino.PartialShape, shapes), strict=True)))
    openvino.save_model(model, path, compress_to_fp16=False)


def default_precision() -> str:
    """Return the dtype in which the CPU plugin computes if left to itself, which is bfloat16 where the CPU has it."""
    return str(openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name())


def open_request(path: Path, threads: int, in_float32: bool = True) -> Any:
    """Compile OpenVINO's IR for the CPU and for latency, and return an inference request."""
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if in_float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    if threads > 1:
        # Without this it takes fewer threads than it is given, where threads share cores.
        settings["ENABLE_HYPER_THREADING"] = True
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
