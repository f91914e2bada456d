"""The runtimes that `bench` times as embedders.

The peers are sentence-transformers on each of its back ends, prepared as its guide to speeding up inference does.
"""

import platform
import shutil
from pathlib import Path
from typing import Any

from opcarve.tasks.benchmark import Job, Peer, Session

CALIBRATION_TEXTS = 300
"""sentence-transformers' own quantisation for OpenVINO calibrates on this many."""


def own_session(network: Any) -> Session:
    """Return the session of a loaded build."""
    return Session(network.embed)


def _open(folder: Path, backend: str, **options: Any) -> Any:
    from sentence_transformers import SentenceTransformer

    model_class: Any = SentenceTransformer
    return model_class(str(folder), device="cpu", backend=backend, model_kwargs=options)


def _exported(job: Job, folder: Path, backend: str, **options: Any) -> Any:
    model = _open(job.model, backend, export=True, **options)
    model.save(str(folder), create_model_card=False)
    return model


def _int8_products_saturate() -> bool:
    """Return whether this is an x86-64 CPU without VNNI, on which ONNX Runtime's int8 weights need a reduced range."""
    if platform.machine() != "x86_64":
        return False
    return "avx512_vnni" not in Path("/proc/cpuinfo").read_text(errors="replace").split()


def _prepare_onnx(job: Job, folder: Path) -> None:
    """Export to ONNX. Attention is fused before the weights are quantised, so that it is quantised too."""
    from sentence_transformers import export_optimized_onnx_model

    export_optimized_onnx_model(_exported(job, folder, "onnx"), "O3", str(folder))
    fused, final = folder / "onnx/model_O3.onnx", folder / "onnx/model.onnx"
    if job.is_quantised:
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic

        options = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(fused, final, per_channel=True, reduce_range=_int8_products_saturate(), extra_options=options)
        fused.unlink()
    else:
        fused.replace(final)


def _load_onnx(job: Job, folder: Path) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    return Session(_open(folder, "onnx", provider="CPUExecutionProvider", session_options=options).encode)


def _prepare_openvino(job: Job, folder: Path) -> None:
    """Export to OpenVINO. For int8 this calibrates on the job's texts, where the library would download a data set."""
    model = _exported(job, folder, "openvino")
    if job.is_quantised:
        import nncf
        import openvino

        file = folder / "openvino/openvino_model.xml"
        graph = openvino.Core().read_model(shutil.copytree(file.parent, folder / "float32") / file.name)
        rows = [
            model.tokenizer([text], truncation=True, return_tensors="np") for text in job.inputs[:CALIBRATION_TEXTS]
        ]
        names = [graph_input.any_name for graph_input in graph.inputs]
        texts = nncf.Dataset([{name: row.get(name, 0 * row["input_ids"]) for name in names} for row in rows])
        openvino.save_model(nncf.quantize(graph, texts, model_type=nncf.ModelType.TRANSFORMER), file, False)
        shutil.rmtree(folder / "float32")


def _load_openvino(job: Job, folder: Path) -> Session:
    # Unasked, OpenVINO computes in bfloat16 where the CPU can.
    precision = {} if job.is_quantised else {"INFERENCE_PRECISION_HINT": "f32"}
    return Session(_open(folder, "openvino", ov_config={"INFERENCE_NUM_THREADS": job.threads, **precision}).encode)


PEERS = {
    "sentence-transformers": Peer(
        distribution="sentence-transformers",
        load=lambda job, _: Session(_open(job.model, "torch").float().encode),
        settings=lambda _: "float32 on torch",
    ),
    "sentence-transformers-onnx": Peer(
        distribution="onnxruntime",
        prepare=_prepare_onnx,
        load=_load_onnx,
        settings=lambda job: f"O3, {'dynamic int8' if job.is_quantised else 'float32'}",
    ),
    "sentence-transformers-openvino": Peer(
        distribution="openvino",
        prepare=_prepare_openvino,
        load=_load_openvino,
        settings=lambda job: "static int8" if job.is_quantised else "float32",
    ),
}
