"""This script times `check` and `ops` on minilm against doing the same by hand, each in a fresh process.

    python benchmarks/check_speed.py [ROUNDS]

It exits with 1 if a ratio of medians misses its target.
"""

import os
import statistics
import sys
import tempfile
from collections import defaultdict

from shared import run, seconds_of

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 128
DEFAULT_ROUNDS = 3
OPCARVE = [sys.executable, "-m", "opcarve"]
CHECK = [*OPCARVE, "check", f"hf:{MODEL}", "--shape", f"input_ids=1x{TOKENS}"]
CHECK += ["-t", "onnx:20", "-t", "onnxruntime", "-t", "executorch"]
TARGETS = [("first check", "by hand", 1.25), ("repeated check", "by hand", 1 / 3), ("ops", "torch load", 1 / 10)]
"""Each target names our command, its baseline, and the largest ratio of their times that passes."""


def export():
    """Return the exported model, its inputs and eager's outputs."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL).eval()
    model.config.use_cache = False
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "token_type_ids": tokens % 2}
    with torch.no_grad():
        return torch.export.export(model, (), inputs), inputs, model(**inputs).to_tuple()


def by_hand(folder):
    """Do the least that answers what `check` does: one export, one ONNX file, and one run on each runtime."""
    import onnxruntime
    import torch
    from executorch.exir import to_edge
    from executorch.runtime import Runtime

    program, inputs, expected = export()
    torch.onnx.export(program, (), f"{folder}/model.onnx", opset_version=20, verbose=False)
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", providers=["CPUExecutionProvider"])
    outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    torch.testing.assert_close(tuple(map(torch.from_numpy, outputs)), expected, rtol=1e-3, atol=1e-3)
    buffer = to_edge(program).to_executorch().buffer
    outputs = Runtime.get().load_program(buffer).load_method("forward").execute(list(inputs.values()))
    torch.testing.assert_close(tuple(outputs), expected, rtol=1e-3, atol=1e-3)


def save(path):
    """Save the model with a plain tuple for its result, so that loading it needs torch and not transformers."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL, return_dict=False, use_cache=False).eval()
    torch.export.save(torch.export.export(model, (torch.ones(1, TOKENS, dtype=torch.int64),)), path)


def measure(rounds):
    """Return each command's seconds in every round. A round begins with an empty cache."""
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        saved = f"{folder}/minilm.pt2"
        run(sys.executable, __file__, "save", saved)
        commands = {
            "by hand": [sys.executable, __file__, "by_hand", folder],
            "first check": CHECK,
            "repeated check": CHECK,
            "torch load": [sys.executable, "-c", f"import torch; torch.export.load({saved!r})"],
            "ops": [*OPCARVE, "ops", saved],
        }
        for number in range(rounds):
            environment = {**os.environ, "OPCARVE_CACHE_DIR": f"{folder}/cache{number}"}
            for name, command in commands.items():
                times[name].append(seconds_of(run, *command, env=environment))
    return times


def main(rounds):
    times = measure(rounds)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in times.items():
        print(f"{name:15} {medians[name]:7.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})")
    missed = False
    for ours, baseline, limit in TARGETS:
        ratio = medians[ours] / medians[baseline]
        print(f"{ours} / {baseline}: {ratio:.3f}, at most {limit:.3f} wanted")
        missed |= ratio > limit
    return int(missed)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["by_hand", folder]:
            by_hand(folder)
        case ["save", path]:
            save(path)
        case []:
            sys.exit(main(DEFAULT_ROUNDS))
        case [rounds]:
            sys.exit(main(int(rounds)))
        case _:
            sys.exit(__doc__)
