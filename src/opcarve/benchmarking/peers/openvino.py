"""This peer is OpenVINO's CPU plugin, set for latency.

It is held to float32, but beside a bfloat16 build it keeps its own default precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from opcarve.benchmarking.inputs import Input, graph_arrays, inputs_of
from opcarve.benchmarking.peer import Peer, Session, Settings

if TYPE_CHECKING:
    from opcarve.capture.model import Captured


_DEFAULT_PRECISION_FILE = "default-precision"
"""This empty file tells `load` to leave the precision to OpenVINO."""
_MODEL_FILE = "model.xml"
_DYNAMIC_SIZE = -1


def _input_shapes(captured: Captured, inputs: Sequence[Input]) -> list[list[int]]:
    """Return the shapes of the graph's inputs in OpenVINO's notation."""
    from opcarve.capture.graph.signature import user_inputs

    shapes = []
    for node, leaf in zip(user_inputs(captured.program), inputs, strict=True):
        if leaf.is_variable:
            shape = getattr(node.meta["val"], "shape", ())
            shapes.append([size if isinstance(size, int) else _DYNAMIC_SIZE for size in shape])
    return shapes


def prepare(captured: Captured, folder: Path, settings: Settings) -> str:
    """Convert the exported program, or failing that its ONNX export, to OpenVINO's own format."""
    from tempfile import TemporaryDirectory

    from opcarve.operators.vendors import openvino
    from opcarve.operators.vendors.onnx import exporters

    has_default_precision = settings.precision == "bfloat16"
    if has_default_precision:
        (folder / _DEFAULT_PRECISION_FILE).touch()
    inputs, path = inputs_of(captured), folder / _MODEL_FILE
    shapes = _input_shapes(captured, inputs)
    try:
        openvino.convert(captured.program, path, shapes)
        load(folder, settings.threads, inputs).run()
        route = "the exported program"
    except Exception:  # Its PyTorch front end lacks operators that its ONNX front end has.
        with TemporaryDirectory() as scratch:
            exporters.export(captured.program, Path(scratch, "model.onnx"))
            openvino.convert(Path(scratch, "model.onnx"), path)
        route = "ONNX"
    precision = f"{openvino.default_precision()}, its default" if has_default_precision else "float32"
    return f"{precision}, latency hint, converted from {route}"


def load(folder: Path, threads: int, inputs: Sequence[Input]) -> Session:
    """Compile the model for this CPU, and share the inputs and outputs with it so that nothing is copied."""
    from opcarve.operators.vendors import openvino

    in_float32 = not (folder / _DEFAULT_PRECISION_FILE).exists()
    request = openvino.open_request(folder / _MODEL_FILE, threads, in_float32=in_float32)
    run = partial(request.infer, graph_arrays(inputs), share_inputs=True, share_outputs=True)
    return Session(run, lambda _: [tensor.data for tensor in request.output_tensors])


# Importing the package also loads a front end for every other framework, which running a model does not need.
_LIBRARIES = ("libopenvino.so*", "libopenvino_intel_cpu*", "libopenvino_arm_cpu*", "libopenvino_ir_*", "libtbb*")

PEER = Peer(
    name="openvino",
    prepare=prepare,
    load=load,
    distributions=("openvino", "onnxscript", "torch"),
    libraries=("*/openvino/_pyopenvino*", *(f"*/openvino/libs/{pattern}" for pattern in _LIBRARIES)),
    extra="bench",
    reduced_precisions=("bfloat16",),
)
