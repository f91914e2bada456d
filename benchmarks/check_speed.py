"""Time `check` and `ops` on minilm against doing the same by hand, each in a fresh process.

python benchmarks/check_speed.py [ROUNDS]. It exits 1 if a ratio of medians misses its target.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 128
OPCARVE = [sys.executable, "-m", "opcarve"]
CHECK = [*OPCARVE, "check", f"hf:{MODEL}", "--shape", f"input_ids=1x{TOKENS}"]
CHECK += ["-t", "onnx:20", "-t", "onnxruntime", "-t", "executorch"]
TARGETS = [("first check", "by hand", 1.25), ("repeated check", "by hand", 1 / 3), ("ops", "torch load", 1 / 10)]


def export():
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL).eval()
    model.config.use_cache = False
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "token_type_ids": tokens % 2}
    with torch.no_grad():
        return torch.export.export(model, (), inputs), inputs, model(**inputs).to_tuple()


def by_hand(folder: str) -> None:
    """One export, one ONNX file for both of its targets, and one run on each runtime."""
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


def save(path: str) -> None:
    """With a plain tuple for its result, so that loading it needs torch alone and not transformers."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL, return_dict=False, use_cache=False).eval()
    torch.export.save(torch.export.export(model, (torch.ones(1, TOKENS, dtype=torch.int64),)), path)


def seconds(command: list[str], cache: str) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OPCARVE_CACHE_DIR": cache})
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start


def main(rounds: int) -> int:
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        saved = f"{folder}/minilm.pt2"
        seconds([sys.executable, __file__, "save", saved], folder)
        commands = {
            "by hand": [sys.executable, __file__, "by_hand", folder],
            "first check": CHECK,
            "repeated check": CHECK,
            "torch load": [sys.executable, "-c", f"import torch; torch.export.load({saved!r})"],
            "ops": [*OPCARVE, "ops", saved],
        }
        for number in range(rounds):
            for name, command in commands.items():
                times.setdefault(name, []).append(seconds(command, f"{folder}/cache{number}"))
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, each in times.items():
        print(f"{name:15} {medians[name]:7.2f} s  ({min(each):.2f} to {max(each):.2f})")
    for ours, theirs, limit in TARGETS:
        print(f"{ours} / {theirs}: {medians[ours] / medians[theirs]:.3f}, at most {limit:.3f} wanted")
    return int(any(medians[ours] / medians[theirs] > limit for ours, theirs, limit in TARGETS))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        {"by_hand": by_hand, "save": save}[sys.argv[1]](sys.argv[2])
    else:
        sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 3))
