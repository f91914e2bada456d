"""How builds and runs scale, on minilm: dynamic sizes, ten times the layers, and a long run on four contexts."""

import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from models import MODELS

import opcarve
from opcarve.common.compare import compare
from opcarve.common.worker import Worker

MINILM, SHAPES = MODELS["minilm"]
NAME = MINILM.removeprefix("hf:")


def tokens(batch, length):
    generator = np.random.default_rng(batch * length)
    mask = np.arange(length) < generator.integers(1, length + 1, (batch, 1))
    return {"input_ids": generator.integers(30000, size=(batch, length)), "attention_mask": mask.astype(np.int64)}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def dynamic(folder):
    opcarve.build(MINILM, shapes=SHAPES, out=folder / "fixed")
    opcarve.build(MINILM, shapes=SHAPES, dynamic=["input_ids:0=1..32", "input_ids:1=1..512"], out=folder / "any")
    fixed, flexible = (opcarve.load(folder / each, threads=1) for each in ("fixed", "any"))
    times, inputs = {fixed: [], flexible: []}, tokens(1, 128)
    for _ in range(60):
        for network, samples in times.items():
            start = time.perf_counter()
            network(**inputs)
            samples.append(time.perf_counter() - start)
    ratio = statistics.median(times[flexible]) / statistics.median(times[fixed])
    model, errors = transformers.AutoModel.from_pretrained(NAME), []
    with torch.no_grad(), opcarve.load(folder / "any") as network:
        for shape in [(1, 1), (32, 1), (1, 512), (3, 17), (7, 129), (2, 511), (32, 512)]:
            given = tokens(*shape)
            expected = model(**{name: torch.from_numpy(value) for name, value in given.items()})
            errors += [compare(actual, expected[name]) for name, actual in network(**given).items()]
    largest = max(each.max_error for each in errors)
    print(f"dynamic build: {ratio:.3f}x the fixed one's time at 1x128; largest error {largest:.1e}")
    return ratio <= 1.1 and not any(each.problem for each in errors)


def build_with_layers(layers, folder):
    """In a fresh process: seconds, code bytes, and the growth of peak memory as a multiple of the weights."""
    opcarve.build("demo", out=folder)  # So that what torch and opcarve load for any build is in the baseline.
    config = transformers.AutoConfig.from_pretrained(NAME, num_hidden_layers=layers)
    architecture, before = transformers.BertModel, resident_bytes()
    model = architecture(config).eval()
    start = time.perf_counter()
    result = opcarve.build(
        model, kwargs={name: torch.from_numpy(value) for name, value in tokens(1, 128).items()}, out=folder
    )
    seconds = time.perf_counter() - start
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return seconds, result.code_bytes, (peak - before) / sum(each.nbytes for each in model.parameters())


def depth(folder):
    results = []
    for layers in (6, 60):
        with Worker() as worker:
            results.append(worker.call("scaling:build_with_layers", layers, folder / "deep"))
        print("{} layers: {:.1f} s, {} bytes of code, {:.2f}x the weights in memory".format(layers, *results[-1]))
    (seconds, code, memory), (deep_seconds, deep_code, deep_memory) = results
    print(f"ten times the layers: {deep_seconds / seconds:.1f}x the time, {deep_code / code:.2f}x the code")
    return deep_seconds <= 12 * seconds and deep_code <= 2 * code and max(memory, deep_memory) <= 3


def endurance(folder):
    opcarve.build(MINILM, shapes=["input_ids=1x8"], out=folder / "short")
    networks, inputs = [opcarve.load(folder / "short", threads=2) for _ in range(4)], tokens(1, 8)
    first = networks[0](**inputs)["last_hidden_state"]

    def differing(network, runs):
        return sum(not np.array_equal(network(**inputs)["last_hidden_state"], first) for _ in range(runs))

    with ThreadPoolExecutor(4) as pool:
        different = sum(pool.map(differing, networks, [50] * 4))
        before = resident_bytes()
        different += sum(pool.map(differing, networks, [2500] * 4))
        growth = resident_bytes() - before
    print(f"10,000 runs on four contexts: {different} differ; resident memory grew by {growth} bytes")
    return different == 0 and growth <= 64 * 1024  # Python's allocator takes pages as it pleases.


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dynamic, depth, endurance)}
    with tempfile.TemporaryDirectory() as place:
        met = [parts[name](Path(place)) for name in sys.argv[1:] or parts]
    sys.exit(not all(met))
