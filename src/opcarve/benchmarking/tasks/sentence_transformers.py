"""sentence-transformers on each of its back ends, prepared as its guide to speeding up inference does."""

import platform
import shutil
from pathlib import Path
from typing import Any

from opcarve.benchmarking.tasks.peers import Job, Session, TaskPeer

CALIBRATION_TEXTS = 300
"""As many as its own quantisation takes."""


def _open(folder: Path, backend: str, **options: Any) -> Any:
    from sentence_transformers import SentenceTransformer

    model_class: Any = SentenceTransformer
    return model_class(str(folder), device="cpu", backend=backend, model_kwargs=options)


def _exported(job: Job, folder: Path, backend: str, **options: Any) -> Any:
    model = _open(job.model, backend, export=True, **options)
    model.save(str(folder), create_model_card=False)
    return model


def _instruction_set() -> str:
    if platform.machine() != "x86_64":
        return "arm64"
    flags = Path("/proc/cpuinfo").read_text(errors="replace").split()
    return "avx512_vnni" if "avx512_vnni" in flags else "avx512" if "avx512bw" in flags else "avx2"


def _prepare_onnx(job: Job, folder: Path) -> None:
    """Attention is fused before the weights are quantised, so that the fused operator is quantised too."""
    from sentence_transformers import export_optimized_onnx_model

    export_optimized_onnx_model(_exported(job, folder, "onnx"), "O3", str(folder))
    fused, final = folder / "onnx/model_O3.onnx", folder / "onnx/model.onnx"
    if job.is_narrow:
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic

        saturates, typed = _instruction_set() in ("avx2", "avx512"), {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(fused, final, per_channel=True, reduce_range=saturates, extra_options=typed)
        fused.unlink()
    else:
        fused.replace(final)


def _load_onnx(job: Job, folder: Path) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    return Session(_open(folder, "onnx", provider="CPUExecutionProvider", session_options=options).encode)


def _prepare_openvino(job: Job, folder: Path) -> None:
    """Its own function for int8 would download a data set. This calibrates on the texts that are to be timed."""
    model = _exported(job, folder, "openvino")
    if job.is_narrow:
        import nncf
        import openvino

        file = folder / "openvino/openvino_model.xml"
        graph = openvino.Core().read_model(shutil.copytree(file.parent, folder / "float32") / file.name)
        rows = [
            model.tokenizer([text], truncation=True, return_tensors="np") for text in job.inputs[:CALIBRATION_TEXTS]
        ]
        names = [each.any_name for each in graph.inputs]
        texts = nncf.Dataset([{name: row.get(name, 0 * row["input_ids"]) for name in names} for row in rows])
        openvino.save_model(nncf.quantize(graph, texts, model_type=nncf.ModelType.TRANSFORMER), file, False)
        shutil.rmtree(folder / "float32")


def _load_openvino(job: Job, folder: Path) -> Session:
    """Unasked, OpenVINO computes in bfloat16 where the CPU can."""
    precision = {} if job.is_narrow else {"INFERENCE_PRECISION_HINT": "f32"}
    return Session(_open(folder, "openvino", ov_config={"INFERENCE_NUM_THREADS": job.threads, **precision}).encode)


TORCH = TaskPeer(
    distribution="sentence-transformers",
    load=lambda job, _: Session(_open(job.model, "torch").float().encode),
    settings=lambda _: "float32 on torch",
)
ONNX = TaskPeer(
    distribution="onnxruntime",
    prepare=_prepare_onnx,
    load=_load_onnx,
    settings=lambda job: f"O3, {'dynamic int8' if job.is_narrow else 'float32'}",
)
OPENVINO = TaskPeer(
    distribution="openvino",
    prepare=_prepare_openvino,
    load=_load_openvino,
    settings=lambda job: "static int8" if job.is_narrow else "float32",
)
