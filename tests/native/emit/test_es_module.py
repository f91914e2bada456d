"""The ES module of a WebAssembly build, as a program in Node uses it."""

import json
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import opcarve


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.register_buffer("runs", torch.zeros(1))

    def forward(self, ids, scale):
        self.runs += 1
        return {"*/ `${y}` </script>": self.embed(ids) * scale, "__proto__": self.runs * 1}


PRELUDE = """
import { readFileSync } from "node:fs";
import { load } from "./net/tiny.js";
const model = await load();
const ids = { data: [1, 2, 9], shape: [3] }, scale = new Float32Array([1, 2, 3, 4]);
const plain = (outputs) => Object.entries(outputs).map(([name, { data, shape }]) => [name, [...data], shape]);
const refusal = async (action) => { try { await action(); } catch (error) { return error.message; } };
"""


@pytest.fixture(scope="module")
def wasm_build(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("a modúle #1"), Net()
    inputs = torch.tensor([4, 5]), torch.ones(4)
    opcarve.build(model, inputs, out=folder / "net", name="tiny", target="wasm32", dynamic=["ids:0=1..100000"])
    opcarve.build(nn.ReLU(), (torch.ones(3),), out=folder / "other", name="tiny", target="wasm32")
    return folder, model


def evaluate(folder, expression):
    (folder / "script.mjs").write_text(f"{PRELUDE}console.log(JSON.stringify(await ({expression})));")
    return json.loads(subprocess.check_output(["node", "script.mjs"], cwd=folder))


def test_it_runs_resizes_and_keeps_state(wasm_build):
    folder, model = wasm_build
    script = """(() => {
      const first = model.run({ ids, scale });
      const large = model.run({ ids: { data: new BigInt64Array(100000), shape: [100000] }, scale });
      model.reset();
      return [plain(first), plain(large)[0][2], plain(large)[1][1], plain(model.run({ ids, scale }))];
    })()"""
    first, large_shape, runs, after_reset = evaluate(folder, script)
    (name, values, shape), state = first
    assert (name, shape, state) == ("*/ `${y}` </script>", [3, 4], ["__proto__", [1], [1]])
    np.testing.assert_array_equal(values, (model.embed.weight[[1, 2, 9]] * torch.arange(1, 5)).detach().ravel())
    assert (large_shape, runs, after_reset) == ([100000, 4], [2], first)


def test_files_come_from_paths_urls_responses_and_bytes(wasm_build):
    script = """Promise.all([
      { wasm: "net/tiny.wasm", weights: new URL("net/tiny.weights", import.meta.url) },
      { wasm: new Response(readFileSync("net/tiny.wasm")), weights: readFileSync("net/tiny.weights") },
      { weights: new Uint8Array(readFileSync("net/tiny.weights")).buffer },
      undefined,
    ].map(async (sources) => plain((await load(sources)).run({ ids, scale }))))"""
    *others, default = evaluate(wasm_build[0], script)
    assert others == [default] * 3


REFUSALS = {
    "model.run({ ids })": "the input scale is missing",
    "model.run({ ids, scale, mask: [1] })": "no input mask; its inputs are ids, scale",
    "model.run({ ids: [1], scale })": "pass it as { data, shape }",
    "model.run({ ids, scale: [1, 2] })": "has 2 values, but its shape [4] holds 4",
    "model.run({ ids, scale: { data: scale, shape: [2, 2] } })": "has shape [2,2], not [4]",
    "model.run({ ids, scale: new Float64Array(4) })": "pass a Float32Array",
    "model.run({ ids, scale: [1, 2, 3, '4'] })": "cannot hold 4 at 3",
    "model.run({ ids: { data: [1.5], shape: [1] }, scale })": "cannot hold 1.5",
    "model.run({ ids: { data: [2n ** 64n], shape: [1] }, scale })": "cannot hold 18446744073709551616",
    "model.run({ ids: { data: [], shape: [0] }, scale })": "ids:0 is 0, but the build takes 1 to 100000",
    "model.run({ ids: { data: [1], shape: [0.5] }, scale })": "give a whole number",
    "model.run({ ids: { data: [10], shape: [1] }, scale })": "index 10 is out of range",
    "load({ weights: 'other/tiny.weights' })": "from another build",
    "load({ weights: readFileSync('net/tiny.weights').subarray(0, 70) })": "truncated",
    "load({ wasm: 'other/tiny.wasm', weights: 'other/tiny.weights' })": "from another build than tiny.js",
    "load({ wasm: readFileSync('net/tiny.wasm').subarray(0, 999) })": "tiny.wasm is damaged",
    "load({ weights: 7 })": "give a file as a URL",
    "load().then((other) => (other.close(), other.run({ ids, scale })))": "has been closed",
}


def test_bad_input_is_refused_and_the_model_runs_again(wasm_build):
    attempts = ", ".join(f"await refusal(() => {attempt})" for attempt in REFUSALS)
    *messages, shape = evaluate(wasm_build[0], f"[{attempts}, plain(model.run({{ ids, scale }}))[0][2]]")
    for expected, message in zip(REFUSALS.values(), messages, strict=True):
        assert expected in str(message)
    assert shape == [3, 4]


def test_python_says_where_to_run_it(wasm_build):
    with pytest.raises(opcarve.InputError, match=r"is for wasm32; import tiny\.js in Node"):
        opcarve.load(wasm_build[0] / "net")
