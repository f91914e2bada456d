"""This script checks how builds and runs of minilm scale: with dynamic sizes, with depth, and over a long run.

    python benchmarks/scaling.py [dynamic] [depth] [endurance]

It exits with 1 if a part misses its targets.
"""

import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from models import MODELS
from shared import seconds_of

import opcarve
from opcarve.benchmarking.measured import peak_rss_bytes
from opcarve.common.compare import compare
from opcarve.common.worker import Worker

MINILM, SHAPES = MODELS["minilm"]
HUB_NAME = MINILM.removeprefix("hf:")
CHECKED_SHAPES = (1, 1), (32, 1), (1, 512), (3, 17), (7, 129), (2, 511), (32, 512)
CONTEXTS = 4

MAX_DYNAMIC_SLOWDOWN = 1.1
MAX_BUILD_TIME_GROWTH = 12
MAX_CODE_GROWTH = 2
MAX_MEMORY_OVER_WEIGHTS = 3
MAX_LEAK_BYTES = 64 * 1024
"""This is not zero, since Python's allocator takes pages as it pleases."""


def padded_tokens(batch, length):
    """Return seeded inputs, in which every row is padded from a length of its own."""
    generator = np.random.default_rng(batch * length)
    mask = np.arange(length) < generator.integers(1, length + 1, (batch, 1))
    return {"input_ids": generator.integers(30000, size=(batch, length)), "attention_mask": mask.astype(np.int64)}


def as_tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def resident_bytes():
    _, resident_pages, *_ = Path("/proc/self/statm").read_text().split()
    return int(resident_pages) * resource.getpagesize()


def differences_from_eager(folder):
    model = transformers.AutoModel.from_pretrained(HUB_NAME)
    differences = []
    with torch.no_grad(), opcarve.load(folder) as network:
        for shape in CHECKED_SHAPES:
            inputs = padded_tokens(*shape)
            expected = model(**as_tensors(inputs))
            differences += [compare(actual, expected[name]) for name, actual in network(**inputs).items()]
    return differences


def dynamic(folder):
    """Check that a build with dynamic axes is right at many sizes, and about as fast as a fixed one at that size."""
    fixed_folder, dynamic_folder = folder / "fixed", folder / "dynamic"
    opcarve.build(MINILM, shapes=SHAPES, out=fixed_folder)
    opcarve.build(MINILM, shapes=SHAPES, dynamic=["input_ids:0=1..32", "input_ids:1=1..512"], out=dynamic_folder)
    fixed_network, dynamic_network = opcarve.load(fixed_folder, threads=1), opcarve.load(dynamic_folder, threads=1)
    inputs = padded_tokens(1, 128)
    fixed_times, dynamic_times = [], []
    for _ in range(60):
        fixed_times.append(seconds_of(fixed_network, **inputs))
        dynamic_times.append(seconds_of(dynamic_network, **inputs))
    slowdown = statistics.median(dynamic_times) / statistics.median(fixed_times)
    differences = differences_from_eager(dynamic_folder)
    max_error = max(difference.max_error for difference in differences)
    print(f"dynamic build: {slowdown:.3f}x the fixed one's time at 1x128; largest error {max_error:.1e}")
    return slowdown <= MAX_DYNAMIC_SLOWDOWN and not any(difference.problem for difference in differences)


class BuildCost(NamedTuple):
    seconds: float
    code_bytes: int
    memory_over_weights: float
    """This is the growth of peak memory, as a multiple of the weights."""


def build_with_layers(layers, folder):
    """Build minilm with this many layers, and return the fields of a `BuildCost`. Call it in a fresh process."""
    # What torch, transformers and opcarve load for any build belongs in the baseline.
    opcarve.build("demo", out=folder)
    config = transformers.AutoConfig.from_pretrained(HUB_NAME, num_hidden_layers=layers)
    architecture = transformers.BertModel
    baseline = resident_bytes()
    model = architecture(config).eval()
    start = time.perf_counter()
    result = opcarve.build(model, kwargs=as_tensors(padded_tokens(1, 128)), out=folder)
    seconds = time.perf_counter() - start
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    return seconds, result.code_bytes, (peak_rss_bytes() - baseline) / weight_bytes


def cost_of_building(layers, folder):
    with Worker() as worker:
        cost = BuildCost(*worker.call("scaling:build_with_layers", layers, folder))
    memory = f"{cost.memory_over_weights:.2f}x the weights in memory"
    print(f"{layers} layers: {cost.seconds:.1f} s, {cost.code_bytes} bytes of code, {memory}")
    return cost


def depth(folder):
    """Check that ten times the layers take about ten times as long to build, and little more code."""
    shallow, deep = cost_of_building(6, folder / "deep"), cost_of_building(60, folder / "deep")
    time_growth, code_growth = deep.seconds / shallow.seconds, deep.code_bytes / shallow.code_bytes
    print(f"ten times the layers: {time_growth:.1f}x the time, {code_growth:.2f}x the code")
    return (
        time_growth <= MAX_BUILD_TIME_GROWTH
        and code_growth <= MAX_CODE_GROWTH
        and max(shallow.memory_over_weights, deep.memory_over_weights) <= MAX_MEMORY_OVER_WEIGHTS
    )


def endurance(folder):
    """Check that 10,000 runs on four contexts at once give the same bits, and leak no memory."""
    opcarve.build(MINILM, shapes=["input_ids=1x8"], out=folder / "short")
    networks = [opcarve.load(folder / "short", threads=2) for _ in range(CONTEXTS)]
    inputs = padded_tokens(1, 8)
    expected = networks[0](**inputs)["last_hidden_state"]

    def count_differing(network, runs):
        return sum(not np.array_equal(network(**inputs)["last_hidden_state"], expected) for _ in range(runs))

    with ThreadPoolExecutor(CONTEXTS) as pool:
        differing = sum(pool.map(partial(count_differing, runs=50), networks))
        baseline = resident_bytes()
        differing += sum(pool.map(partial(count_differing, runs=10_000 // CONTEXTS), networks))
        growth = resident_bytes() - baseline
    print(f"10,000 runs on four contexts: {differing} differ; resident memory grew by {growth} bytes")
    return differing == 0 and growth <= MAX_LEAK_BYTES


if __name__ == "__main__":
    parts = {"dynamic": dynamic, "depth": depth, "endurance": endurance}
    with tempfile.TemporaryDirectory() as scratch:
        passed = [parts[name](Path(scratch)) for name in sys.argv[1:] or parts]
    sys.exit(not all(passed))
