"""What int8 costs and gains: minilm's embeddings beside ONNX Runtime's, and SmolLM2's tokens a second.

The sentences of sentences.txt are model-written.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from models import MODELS
from transformers import AutoModel, AutoTokenizer

import opcarve
from opcarve.benchmarking.peer import Settings
from opcarve.benchmarking.peers import onnxruntime as peer
from opcarve.capture.model import capture

HERE = Path(__file__).parent
SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 5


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


def generation(folder):
    networks, speeds = {}, {"float32": [], "int8": []}
    for precision in speeds:
        out = folder / f"decoder-{precision}"
        result = opcarve.build(SMOLLM2, task="generate", out=out, precision=precision, max_length=1024)
        networks[precision] = opcarve.load(out)
        print(f"smollm2 in {precision}: {result.weight_bytes / 1e6:.0f} MB of weights")
    print(f"  int8's relative error in the logits: {result.verification.relative_error:.2f}")
    for _ in range(ROUNDS):
        for precision, found in speeds.items():
            reply = networks[precision].generate_tokens(list(range(1000, 1032)), max_new_tokens=65, min_new_tokens=65)
            next(reply)  # The prompt is read.
            start = time.perf_counter()
            found.append(len(list(reply)) / (time.perf_counter() - start))
    full, small = map(statistics.median, speeds.values())
    print(f"  64 tokens after 32: {small:.0f} a second in int8, {full:.0f} in float32: {small / full:.2f}x")
    return small >= 2.5 * full


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, generation)}
    with tempfile.TemporaryDirectory() as place:
        met = [parts[name](Path(place)) for name in sys.argv[1:] or parts]
    sys.exit(not all(met))
