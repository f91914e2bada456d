"""This script compares a model's WebAssembly build with onnxruntime-web, in Node on one thread, by speed and size.

    python benchmarks/wasm.py [MODEL] [--rounds N] [--work DIR]

npm installs onnxruntime-web into the work folder. It gets the model exported at two opsets, with and without fused
attention, and its faster one counts. It exits with 1 if the build is slower, or not under a twentieth of the size.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from models import MODELS

import opcarve
from opcarve.capture.pipeline import capture
from opcarve.common.compare import as_array, dtype_name
from opcarve.operators.vendors.onnx import exporters

PEER = "onnxruntime-web@1.31.1"
OPSETS = (20, 23)
MAX_CODE_SHARE = 1 / 20


def prepare(name, work):
    """Write both runtimes' models, the inputs and eager's first output into a folder of `work`."""
    model, shapes = MODELS[name]
    captured = capture(model, shapes=shapes)
    folder = work / name
    built = opcarve.build(captured, out=folder / "build", target="wasm32")
    for opset in OPSETS:
        exporters.export(captured.program, folder / f"opset{opset}.onnx", opset)
    inputs = []
    for input_name, value in captured.inputs.items():
        if torch.is_tensor(value):
            as_array(value).tofile(folder / f"input{len(inputs)}")
            inputs.append({"name": input_name, "dtype": dtype_name(value), "shape": list(value.shape)})
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(captured.eager(*captured.args, **captured.kwargs))[0]
    as_array(expected).tofile(folder / "expected")
    (folder / "inputs.json").write_text(json.dumps(inputs))
    return folder, built


def print_runs(measured):
    print(f"{'':34}{'median ms':>10}{'least ms':>10}{'error':>10}")
    for name, run in measured["runs"].items():
        print(f"{name:34}{statistics.median(run['ms']):10.1f}{min(run['ms']):10.1f}{run['error']:10.1e}")
    for name, reason in measured["refused"].items():
        print(f"{name:34}refused: {reason}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="minilm", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--work", type=Path, default=Path(__file__).parents[1] / "out/wasm")
    options = parser.parse_args()
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", work, PEER], check=True)
    folder, built = prepare(options.model, work)
    command = ["node", Path(__file__).with_name("wasm_rounds.mjs"), folder, str(options.rounds)]
    measured = json.loads(subprocess.check_output(command))

    print(f"{options.model}, one thread, {options.rounds} interleaved rounds, Node {measured['node']}, {PEER}")
    print_runs(measured)
    ours = measured["runs"].pop("opcarve")["ms"]
    theirs = min((run["ms"] for run in measured["runs"].values()), key=statistics.median)
    speed = statistics.median(their_ms / our_ms for their_ms, our_ms in zip(theirs, ours, strict=True))
    # This is the smallest of its four .wasm files, and the one that ran.
    peer_bytes = (work / "node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.wasm").stat().st_size
    print(f"speed: {speed:.2f} times onnxruntime-web's (the median over rounds)")
    print(f".wasm: {built.code_bytes:,} bytes against {peer_bytes:,}, or 1/{peer_bytes / built.code_bytes:.0f}")
    return 0 if speed >= 1 and built.code_bytes < MAX_CODE_SHARE * peer_bytes else 1


if __name__ == "__main__":
    sys.exit(main())
