"""What int8 costs minilm's embeddings, beside what it costs ONNX Runtime's.

The sentences of sentences.txt are model-written.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from models import MODELS
from transformers import AutoModel, AutoTokenizer

import opcarve
from opcarve.benchmarking.peer import Settings
from opcarve.benchmarking.peers import onnxruntime as peer
from opcarve.capture.pipeline import capture

HERE = Path(__file__).parent


def accuracy(folder):
    """Each sentence runs alone at its own length, so that no padding widens a range."""
    source, shapes = MODELS["minilm"]
    name = source.removeprefix("hf:")
    captured = capture(source, shapes=shapes, dynamic=["input_ids:1=1..512"])
    full = opcarve.build(captured, out=folder / "float32")
    small = opcarve.build(captured, out=folder / "int8", precision="int8")
    peer.prepare(captured, folder, Settings(threads=1, cpu="native", precision="int8"))
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    network, model = opcarve.load(folder / "int8"), AutoModel.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    cosines = {"opcarve": [], "onnxruntime": []}
    for sentence in (HERE / "sentences.txt").read_text(encoding="utf-8").splitlines():
        inputs = dict(tokenizer(sentence, return_tensors="np"))
        with torch.no_grad():
            exact = model(**{key: torch.from_numpy(value) for key, value in inputs.items()})[0].numpy().mean(1)[0]
        theirs = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})[0]
        for found, states in zip(cosines.values(), (network(**inputs)["last_hidden_state"], theirs), strict=True):
            embedding = states.mean(1)[0]
            found.append(embedding @ exact / np.linalg.norm(embedding) / np.linalg.norm(exact))
    share = small.weight_bytes / full.weight_bytes
    print(f"minilm: the weights file is {share:.1%} of float32's")
    for runtime, found in cosines.items():
        print(f"  {runtime}: cosine {np.mean(found):.4f} on average, {min(found):.4f} at worst, of {len(found)}")
    ours, theirs = cosines.values()
    return share <= 0.3 and np.mean(ours) >= max(0.995, np.mean(theirs)) and min(ours) >= max(0.98, min(theirs))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        sys.exit(not accuracy(Path(place)))
