"""Python, C and JavaScript all refuse unequal lengths for two axes that share a size, where eager would broadcast."""

import ctypes
import json
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import opcarve

OK, BAD_SIZE = 0, 7  # Statuses of the C API.


class Conditioned(nn.Module):
    def forward(self, sample, timestep):
        return sample + timestep[:, None]


def build(folder, **options):
    """Build from an exported program, which states that the two axes are equal, so no variant serves other lengths."""
    rows = {0: torch.export.Dim("rows", min=1, max=4)}
    shapes = rows | {1: 4 * torch.export.Dim("quads", min=2, max=8)}, rows
    program = torch.export.export(Conditioned(), (torch.randn(2, 8), torch.randn(2)), dynamic_shapes=shapes)
    opcarve.build(program, out=folder, **options)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build(tmp_path_factory.mktemp("tied"))


def test_python_refuses_and_goes_on(folder):
    network = opcarve.load(folder)
    with pytest.raises(opcarve.InputError, match="timestep:0 is 1, not 3 as sample:0 makes it"):
        network(np.zeros((3, 8)), np.ones(1))
    for rows in (1, 3):
        np.testing.assert_array_equal(network(np.zeros((rows, 8)), np.ones(rows)), np.ones((rows, 8)))


@pytest.mark.parametrize(
    ("runs", "statuses"),
    [
        ([{"timestep": 1, "sample": 3}, {}, {"timestep": 3}], [BAD_SIZE, BAD_SIZE, OK]),
        ([{"sample": 3, "timestep": 1}], [BAD_SIZE]),
        ([{"timestep": 2, "sample": 3}], [BAD_SIZE]),
        ([{"timestep": 1, "sample": 1}, {"sample": 3}], [OK, BAD_SIZE]),
        ([{"sample": 1}, {"sample": 4}, {"timestep": 3}, {"sample": 1, "timestep": 1}], [OK] * 4),
    ],
)
def test_c_refuses_a_run_whose_tied_axes_differ(folder, runs, statuses):
    library = ctypes.CDLL(str(folder / "libmodel.so"))
    context = ctypes.c_void_p()
    assert library.model_open(ctypes.byref(context), bytes(folder / "model.weights"), 1) == OK
    buffers = [(ctypes.c_float * 32)() for _ in range(3)]
    for lengths, status in zip(runs, statuses, strict=True):
        for name, length in lengths.items():
            assert library.model_set_size(context, f"{name}:0".encode(), ctypes.c_int64(length)) == OK
        assert library.model_run(context, *buffers) == status
    assert library.model_set_size(context, b"sample:1", ctypes.c_int64(10)) == BAD_SIZE
    library.model_close(context)
    assert '"timestep:0"  1 to 4, at first 2; shares the size of "sample:0"' in (folder / "model.h").read_text()


def test_javascript_refuses_them_and_damaged_weights_too(tmp_path):
    program = """
        import { load, read } from "./model.js";
        const failure = async (work) => { try { await work(); } catch (error) { return error.message; } };
        const ones = (...shape) => ({ data: new Float32Array(shape.reduce((a, b) => a * b)).fill(1), shape });
        const weights = await read("model.weights");
        weights[24] ^= 1;
        const model = await load({ weights, checkWeights: false });
        console.log(JSON.stringify([
            await failure(() => load({ weights })),
            await failure(() => model.run({ sample: ones(3, 8), timestep: ones(1) })),
            await failure(() => model.run({ sample: ones(3, 10), timestep: ones(3) })),
            [1, 3].map((rows) => model.run({ sample: ones(rows, 8), timestep: ones(rows) }).output.data.join("")),
        ]));
    """
    printed = subprocess.check_output(
        ["node", "--input-type=module", "-e", program], cwd=build(tmp_path, target="wasm32")
    )
    damaged, broadcast, off_step, sums = json.loads(printed)
    assert "in steps of 4; pad or resize it" in off_step
    assert "damaged" in damaged and "timestep:0 is 1, not 3" in broadcast and sums == ["2" * 8, "2" * 24]
