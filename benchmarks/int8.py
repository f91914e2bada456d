"""This script measures how far int8 moves minilm's embeddings, in opcarve and in ONNX Runtime.

It exits with 1 if the build misses a target, or is less accurate than ONNX Runtime. The sentences are model-written.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from models import MODELS
from shared import sentences
from transformers import AutoModel, AutoTokenizer

import opcarve
from opcarve.benchmarking.peer import Settings
from opcarve.benchmarking.peers import onnxruntime as onnxruntime_peer
from opcarve.capture.pipeline import capture

MODEL, SHAPES = MODELS["minilm"]
MAX_WEIGHT_SHARE = 0.3
MIN_MEAN_COSINE = 0.995
MIN_COSINE = 0.98


def pooled_cosine(states, expected_states):
    """Return the cosine between two embeddings of one sentence, each the mean of its tokens' hidden states."""
    embedding, expected = states[0].mean(0), expected_states[0].mean(0)
    return embedding @ expected / np.linalg.norm(embedding) / np.linalg.norm(expected)


def cosines_to_float32(network, session):
    """Return each runtime's cosines. A sentence runs alone at its own length, so that no padding widens a range."""
    name = MODEL.removeprefix("hf:")
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    cosines = {"opcarve": [], "onnxruntime": []}
    for sentence in sentences():
        inputs = dict(tokenizer(sentence, return_tensors="np"))
        with torch.no_grad():
            expected = model(**{key: torch.from_numpy(value) for key, value in inputs.items()})[0].numpy()
        feeds = {spec.name: inputs[spec.name] for spec in session.get_inputs()}
        cosines["opcarve"].append(pooled_cosine(network(**inputs)["last_hidden_state"], expected))
        cosines["onnxruntime"].append(pooled_cosine(session.run(None, feeds)[0], expected))
    return cosines


def meets_targets(folder):
    captured = capture(MODEL, shapes=SHAPES, dynamic=["input_ids:1=1..512"])
    float32 = opcarve.build(captured, out=folder / "float32")
    int8 = opcarve.build(captured, out=folder / "int8", precision="int8")
    onnxruntime_peer.prepare(captured, folder, Settings(threads=1, cpu="native", precision="int8"))
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    cosines = cosines_to_float32(opcarve.load(folder / "int8"), session)
    weight_share = int8.weight_bytes / float32.weight_bytes
    print(f"minilm: the weights file is {weight_share:.1%} of float32's")
    for runtime, values in cosines.items():
        print(f"  {runtime}: cosine {np.mean(values):.4f} on average, {min(values):.4f} at worst, of {len(values)}")
    ours, theirs = cosines["opcarve"], cosines["onnxruntime"]
    return (
        weight_share <= MAX_WEIGHT_SHARE
        and np.mean(ours) >= max(MIN_MEAN_COSINE, np.mean(theirs))
        and min(ours) >= max(MIN_COSINE, min(theirs))
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not meets_targets(Path(scratch)))
