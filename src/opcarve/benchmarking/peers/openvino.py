"""OpenVINO's CPU plugin, set for latency. It is held to float32, but beside bfloat16 it keeps its default precision."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from opcarve.benchmarking.inputs import Input, graph_arrays, inputs_of
from opcarve.benchmarking.peer import Peer, Session, Settings

if TYPE_CHECKING:
    from opcarve.capture.model import Captured


_AT_DEFAULT = "default-precision"
"""The file that tells `load` to leave the precision to OpenVINO."""


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    from tempfile import TemporaryDirectory

    from opcarve.capture.graph.signature import user_inputs
    from opcarve.operators.vendors import openvino
    from opcarve.operators.vendors.onnx import exporters

    if settings.precision == "bfloat16":
        (folder / _AT_DEFAULT).touch()
    inputs, path = inputs_of(captured), folder / "model.xml"
    values = [
        node.meta["val"] for node, each in zip(user_inputs(captured.program), inputs, strict=True) if each.variable
    ]
    shapes = [[size if isinstance(size, int) else -1 for size in getattr(value, "shape", ())] for value in values]
    try:
        openvino.convert(captured.program, path, shapes)
        load(folder, settings.threads, inputs).run()
        route = "the exported program"
    except Exception:  # Its PyTorch front end lacks operators that its ONNX front end has.
        with TemporaryDirectory() as scratch:
            exporters.export(captured.program, Path(scratch, "model.onnx"))
            openvino.convert(Path(scratch, "model.onnx"), path)
        route = "ONNX"
    precision = f"{openvino.default_precision()}, its default" if settings.precision == "bfloat16" else "float32"
    return f"{precision}, latency hint, converted from {route}"


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    from opcarve.operators.vendors import openvino

    request = openvino.open_request(folder / "model.xml", threads, in_float32=not (folder / _AT_DEFAULT).exists())
    run = partial(request.infer, graph_arrays(inputs), share_inputs=True, share_outputs=True)
    return Session(run, lambda _: [tensor.data for tensor in request.output_tensors])


# Importing the package also loads a front end for every other framework, which running a model does not need.
_LIBRARIES = ("libopenvino.so*", "libopenvino_intel_cpu*", "libopenvino_arm_cpu*", "libopenvino_ir_*", "libtbb*")

PEER = Peer(
    "openvino",
    prepare,
    load,
    ("openvino", "onnxscript", "torch"),
    ("*/openvino/_pyopenvino*", *(f"*/openvino/libs/{pattern}" for pattern in _LIBRARIES)),
    extra="bench",
    reduced_precisions=("bfloat16",),
)
