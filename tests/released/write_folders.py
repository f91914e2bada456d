"""Write folders and packages with whichever release of opcarve is on the path, and record what it answers.

    python write_folders.py OUT [CPU]

`second_build` is the `plain` that commit 5d0fa93 wrote for x86-64-v3, without its machine code and checksums, and with
the `model.js` of its `wasm`. The folders of the paths in its manifest were then replaced by /home/someone.
`second_rows.npy` is its `rows.npy`.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import opcarve

HERE = Path(__file__).parent
INPUTS = {"ids": np.array([9, 0, 4]), "offset": np.float32([0.5, -1, 2, 0.25])}


class Counting(torch.nn.Module):
    """The model of runtime/interrupts.py. The first release has no sizes from data."""

    def __init__(self, selects):
        super().__init__()
        self.selects = selects
        self.register_buffer("runs", torch.zeros((), dtype=torch.int64))
        self.register_buffer("twice_the_runs", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.runs += 1
        self.twice_the_runs += 2
        return 2 * x, *([x[x > 0]] if self.selects else []), self.runs.clone(), self.twice_the_runs.clone()


def main(out, cpu=None):
    can_package = hasattr(opcarve, "package")
    model = f"{HERE / 'model.py'}:model"
    opcarve.build(model, out=out / "plain", dynamic=["ids:0=1..8"], cpu=cpu)
    opcarve.build(model, out=out / "wasm", dynamic=["ids:0=1..8"], target="wasm32")
    opcarve.build(Counting(can_package), (torch.randn(9, 16),), out=out / "counting", dynamic=["x:0=1..1000"])
    network = opcarve.load(out / "plain")
    np.save(out / "rows.npy", network(**INPUTS)["rows"])
    if can_package:
        (out / "network.pickle").write_bytes(pickle.dumps(opcarve.load(out / "plain")))
        opcarve.package(out / "plain", format="wheel", out=out / "dist", name="released")
        opcarve.package(out / "wasm", format="npm", out=out / "npm", name="released")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
