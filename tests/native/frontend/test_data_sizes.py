"""Sizes that depend on the data."""

import subprocess
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import opcarve
from cases.edge_cases import Fn
from native.csrc.sanitized import assert_clean, compile_sanitized
from native.harness import assert_equal, assert_matches_eager, built
from opcarve.common.torch_private.oldest import IS_2_12
from opcarve.errors import UnservedError

WEIGHT = torch.linspace(-1, 1, 60).view(3, 20)


def selections(x):
    rows, changed = x[x[:, 0] > 0], x.clone()
    changed[x > 1] = x[x > 1].cumsum(0)
    return (
        x.nonzero(), x[:, x[0] > 0], x.masked_select(x[1] > 0), torch.nonzero_static(x > 0, size=7), changed,
        (rows @ WEIGHT).softmax(-1), rows.T @ rows, rows[-2:], torch.cat([rows, x]).sort(0).values, rows.shape[0],
        torch.cond(x.sum() > 0, lambda: x[x < 0], lambda: x[0].clone()),
    )  # fmt: skip


def counts(x):
    whole = x.long().abs()
    return (
        x.unique(return_inverse=True, return_counts=True), whole.unique(dim=0, return_counts=True),
        x[:, 0].unique_consecutive(return_inverse=True), x.histc(4, -1, 2),
        whole[:, 0].bincount(None if IS_2_12 else x[:, 1]),
        x.repeat_interleave(whole[:, 2], dim=0), x[: x[0, 0].long().item()], torch.arange(whole[1, 1].item()),
    )  # fmt: skip


def broadcast_mask_and_negative_axis(x):
    mask = x > 0
    return x[0].masked_select(mask), mask.long().unique_consecutive(return_counts=True, dim=-1)


def everything(x):
    return selections(x), counts(x), broadcast_mask_and_negative_axis(x)


@pytest.fixture(scope="module")
def network():
    return built(everything, torch.arange(15.0).view(5, 3) % 7 - 3)


@given(st.lists(st.integers(-3, 3), min_size=15, max_size=15))
@example([0] * 15)
@example([3] * 15)
def test_sizes_follow_the_data(network, values):
    x = torch.tensor(values, dtype=torch.float32).view(5, 3)
    assert_equal(network(x), everything(x))


def test_weighted_counts_are_refused_where_torch_traces_them_as_integers():
    arguments = torch.tensor([0, 2, 2]), torch.tensor([0.5, 0.25, 1.0])
    with pytest.raises(UnservedError, match=r"torch 2\.12") if IS_2_12 else nullcontext():
        assert_matches_eager(torch.bincount, *arguments)


def test_a_constant_mask_is_folded():
    upper = torch.ones(4, 4, dtype=torch.bool).triu(1)
    (output,) = assert_matches_eager(lambda x: x[:, upper], torch.randn(2, 4, 4)).manifest["outputs"]
    assert output["shape"] == [2, 6]


def test_bad_sizes_give_a_status_and_leave_the_context_usable():
    def forward(x, length):
        chosen = x[x > 0]
        return x.new_ones(length.item(), 2**20).cumsum(0)[:, 0], chosen.max(), chosen.squeeze()

    x = torch.tensor([1.0, -1, 2, 3])
    network = built(forward, x.abs(), torch.tensor(2))
    for values, length, message in [
        (x, -1, r"breaks the condition u\d >= 0"),
        (x, 2**40, "is not within"),
        (x, 2**30, "bytes, which cannot be had"),
        (-x.abs(), 1, r"the selection is empty.*aten::max at test_data_sizes\.py"),
        (-x, 1, "selects just one element"),
    ]:
        with pytest.raises(opcarve.InputError, match=message):
            network(values, torch.tensor(length))
        assert_equal(network(x, torch.tensor(0)), forward(x, torch.tensor(0)))


class RowFilter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 20))

    def forward(self, x):
        rows = x[x[:, 0] > 0]
        return self.layers(rows), F.relu(x), rows[:, 1].sort().values


HOST = """
#include <stdlib.h>
#include "model.h"
#define CHECK(holds) if (!(holds)) return __LINE__

static _Alignas(64) char memory[MODEL_MEMORY_BYTES], weights[1 << 16];

int main(void) {
    const size_t length = fread(weights, 1, sizeof weights, fopen("model.weights", "rb"));
    model_context *context;
    static float x[40 * 3], relu[40 * 3];
    const float *sorted;
    int64_t shape[1];
    for (int row = 0; row < 40; row++) x[3 * row] = 1, x[3 * row + 1] = (float)-row;
    CHECK(model_init(&context, memory, sizeof memory, weights, length, 1) == MODEL_OK);
    CHECK(model_output(context, "output_2", (const void **)&sorted, shape, NULL) == MODEL_BAD_ARGUMENT);
    for (int rows = 0; rows <= 40; rows += 8) {
        CHECK(model_set_size(context, "x:0", rows) == MODEL_OK && model_run(context, x, relu) == MODEL_OK);
        CHECK(model_output(context, "output_2", (const void **)&sorted, shape, NULL) == MODEL_OK && shape[0] == rows);
        for (int row = 0; row < rows; row++) CHECK(sorted[row] == row + 1 - rows);
    }
    CHECK(model_run(context, sorted, relu) == MODEL_BAD_ARGUMENT);

    const size_t least = model_memory_bytes(1, (int64_t[]){40}) + 1024;
    CHECK(model_init(&context, memory, least, weights, length, 1) == MODEL_OK);
    CHECK(model_set_size(context, "x:0", 40) == MODEL_OK);
    CHECK(model_run(context, x, relu) == MODEL_OUT_OF_MEMORY);
    for (int row = 1; row < 40; row++) x[3 * row] = -1;
    CHECK(model_run(context, x, relu) == MODEL_OK);
    return 0;
}
"""


@pytest.fixture(scope="module")
def row_filter(tmp_path_factory):
    """The model that `HOST` calls, and the folder of its build."""
    torch.manual_seed(0)
    model, folder = RowFilter().eval(), tmp_path_factory.mktemp("row_filter")
    opcarve.build(model, (torch.randn(6, 3),), dynamic=["x:0=0..40"], out=folder)
    return model, folder


def test_c_gets_the_outputs_that_the_context_owns(row_filter):
    _, folder = row_filter
    command = ["cc", "-include", "stdio.h", "-xc", "-", "-xnone", "libmodel.a", "-lm", "-pthread", "-o", "host"]
    subprocess.run(command, input=HOST, text=True, cwd=folder, check=True)
    assert subprocess.run(["./host"], cwd=folder).returncode == 0


ROW_FILTER_INPUTS = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)), -torch.ones(5, 3), torch.ones(0, 3)


def test_the_runner_gets_them_too(row_filter):
    model, folder = row_filter
    outputs = "layers.npy", "relu.npy", "sorted.npy"
    for x in ROW_FILTER_INPUTS:
        np.save(folder / "x.npy", x.numpy())
        subprocess.run(["./model_run", "x.npy", *outputs], cwd=folder, check=True)
        assert_equal([np.load(folder / file) for file in outputs], model(x), atol=2e-5)


@pytest.mark.sweep
def test_they_are_clean_under_the_sanitizers(row_filter):
    model, folder = row_filter
    compile_sanitized(folder, "address,undefined")
    for x in ROW_FILTER_INPUTS:
        assert_clean(folder, [x], model(x))


def test_javascript_gets_them_too(tmp_path):
    opcarve.build(Fn(lambda x: x[x > 0]), (torch.randn(4),), target="wasm32", out=tmp_path)
    script = """
        const network = await (await import("./model.js")).load();
        for (const inputs_0 of [[1, -2, 3, 4], [0, 0, 0, 0]]) {
          const { data, shape } = network.run({ inputs_0 }).output;
          console.log(JSON.stringify([[...data], shape]));
        }
    """
    done = subprocess.run(["node", "--input-type=module", "-e", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["[[1,3,4],[3]]", "[[],[0]]"], done.stderr
