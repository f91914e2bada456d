"""This script measures what checking the weights' check_weightsum adds to a cold start.

    python benchmarks/weights_check.py [BUILD...]

Each figure is the least of several fresh processes, with the file in the page cache. Without a folder it builds a
model whose first run reads all of its 256 MiB of weights.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 7
ONE_START = """
import json, sys, time
import numpy as np
from opcarve.runtime import Network

folder, threads, check_weights = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
start = time.perf_counter()
network = Network(folder, threads, check_weights=check_weights)
opened = time.perf_counter()
entry = next(iter(network.entries.values()))
entry.run({spec.name: np.ones(entry.shape_of(spec), spec.dtype) for spec in entry.inputs})
print(json.dumps([opened - start, time.perf_counter() - start]))
"""


def least_milliseconds(folder: Path, threads: int, check_weights: bool) -> tuple[float, float]:
    """Return the least time until the build is open, and the least until its first answer."""
    command = [sys.executable, "-c", ONE_START, str(folder), str(threads), str(check_weights)]
    opened, answered = zip(*(json.loads(subprocess.check_output(command)) for _ in range(ROUNDS)), strict=True)
    return 1e3 * min(opened), 1e3 * min(answered)


def report(folder: Path) -> None:
    size = next(folder.glob("*.weights")).stat().st_size
    print(f"{folder.name}: {size / 1e6:.1f} MB of weights")
    for threads in (1, 2):
        for check_weights in (False, True):
            opened, answered = least_milliseconds(folder, threads, check_weights)
            label = "checked" if check_weights else "unchecked"
            print(f"  {threads} threads, {label:9}  open {opened:7.1f} ms  first answer {answered:7.1f} ms")


def build_large_model(out: Path) -> Path:
    import torch

    import opcarve

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(4))).eval()
    opcarve.build(model, (torch.randn(1, 4096),), out=out)
    return out


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        builds = sys.argv[1:] or [build_large_model(Path(scratch, "linear"))]
        for build in builds:
            report(Path(build))
