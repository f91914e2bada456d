"""Builds with several entries, from Python, C, the runner and JavaScript."""

import ctypes
import json
import re
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import opcarve
from cases import notebook
from native.harness import assert_equal

FACTORY = f"{notebook.__file__}:entries"
SMALL = nn.ReLU(), (torch.ones(3),)


@pytest.fixture(scope="module")
def notebook_build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entries")
    return folder, opcarve.build(FACTORY, out=folder, dynamic=notebook.DYNAMIC)


def assert_same_results(actual):
    for got, want in zip(actual, notebook.eager_results(), strict=True):
        if want is not None:
            assert_equal(got, want)


def test_entries_see_one_anothers_state_through_any_view(notebook_build):
    network = opcarve.load(notebook_build[0])
    for _ in range(2):
        assert_same_results([getattr(network, name)(**inputs) for name, inputs in notebook.calls()])
        network.reset()
    assert not network.peek().any()


def test_the_result_and_the_manifest_list_the_entries(notebook_build):
    folder, result = notebook_build
    manifest = json.loads((folder / "manifest.json").read_text())
    assert result.verification.ok and result.entries == tuple(manifest["entries"]) == ("write", "read", "peek", "mark")
    assert manifest["format"] == 2 and "inputs" not in manifest
    assert [axis["name"] for axis in manifest["entries"]["read"]["axes"]] == ["query:0"]


def test_entries_share_weights_kernels_and_the_arena(tmp_path):
    torch.manual_seed(0)
    entry = nn.Sequential(nn.Linear(64, 96), nn.Softmax(-1), nn.Linear(96, 8)), (torch.randn(50, 64),)
    single = opcarve.build({"first": entry}, out=tmp_path / "single")
    double = opcarve.build({"first": entry, "second": torch.export.export(*entry)}, out=tmp_path / "double")
    assert (double.weight_bytes, double.arena_bytes) == (single.weight_bytes, single.arena_bytes)
    assert [kernel.uses for kernel in double.kernels] == [2 * kernel.uses for kernel in single.kernels]

    # An only entry answers to its name, and as a model on its own does.
    network, expected = opcarve.load(tmp_path / "single"), entry[0](*entry[1])
    assert_equal([network.first(*entry[1]), network(*entry[1])], [expected, expected])
    assert network.manifest["inputs"][0]["name"] == network.inputs[0].name == "input"
    assert {"model_first(", "model_run("} <= set((tmp_path / "single/model.h").read_text().replace("(", "( ").split())


def test_a_copy_into_state_or_an_input_broadcasts(tmp_path):
    class Fill(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("grid", torch.zeros(3, 4))

        def forward(self, row, target):
            before = self.grid + 0
            self.grid.copy_(row)
            target.copy_(row[:1])
            return before

    opcarve.build(Fill(), (torch.randn(4), torch.randn(2, 5)), out=tmp_path)
    network, target = opcarve.load(tmp_path), np.zeros((2, 5), np.float32)
    network([1, 2, 3, 4], target)
    assert network([7, 0, 0, 0], target).tolist() == [[1, 2, 3, 4]] * 3 and (target == 7).all()


def test_a_call_without_an_entry_lists_them(notebook_build, cli):
    network = opcarve.load(notebook_build[0])
    with pytest.raises(opcarve.InputError, match="write, read, peek, mark; name one"):
        network(torch.ones(3, 64))
    with pytest.raises(AttributeError, match="write, read, peek, mark"):
        network.erase()
    for options in ((), ("--entry", "erase")):
        done = cli("run", notebook_build[0], *options)
        assert done.returncode == 2 and "write, read, peek, mark" in done.stderr
    done = cli("run", notebook_build[0], "--entry", "read", "--json")
    assert [output["shape"] for output in json.loads(done.stdout)["outputs"]] == [[3, 4], [64]]


def test_a_size_out_of_range_names_its_entry(notebook_build):
    with pytest.raises(opcarve.InputError, match=r"read\.query:0 is 301, but the build takes 1 to 300"):
        opcarve.load(notebook_build[0]).read(np.ones((301, 64)))


def test_the_runner_makes_calls_in_turn(notebook_build, tmp_path):
    words, results = [], []
    for number, ((name, inputs), expected) in enumerate(zip(notebook.calls(), notebook.eager_results(), strict=True)):
        for key, value in inputs.items():
            np.save(tmp_path / f"{number}_{key}.npy", value.numpy())
        results.append([f"{number}_{n}.npy" for n, leaf in enumerate(pytree.tree_leaves(expected)) if leaf is not None])
        words += [name, *(f"{number}_{key}.npy" for key in inputs), *results[-1]]

    for wrong in (words[1:], words[:-1], []):
        done = subprocess.run([notebook_build[0] / "model_run", *wrong], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 2 and "\n  peek OUT:peek.output.npy\n" in done.stderr
    assert not (tmp_path / results[0][0]).exists()
    subprocess.run([notebook_build[0] / "model_run", *words], cwd=tmp_path, check=True)
    assert_same_results([[np.load(tmp_path / file) for file in files] for files in results])


C_PROGRAM = r"""
#include <stdio.h>
#include "model.h"

int main(int argc, char **argv) {
    model_context *context;
    if (argc != 2 || model_open(&context, argv[1], 1) != MODEL_OK) return 1;
    int64_t ids[] = {9, 0, 4}, rows[] = {3, 1, 0}, shape[2];
    float written[3 * 64], line[MODEL_PEEK_OUTPUT_COUNT];
    if (model_set_size(context, "ids:0", 3) != MODEL_BAD_ARGUMENT) return 2;
    if (model_set_size(context, "write.ids:0", 3) || model_set_size(context, "write.rows:0", 3)) return 3;
    if (model_output_shape(context, "write.output", shape, NULL) || shape[0] != 3) return 4;
    if (model_output_shape(context, "read.scores", shape, NULL) || shape[1] != 4) return 5;
    if (model_write(context, ids, rows, written)) return 6;
    if (model_run_entry(context, "peek", (void *[]){line})) return 7;
    if (model_run_buffers(context, (void *[]){line}) != MODEL_BAD_ARGUMENT) return 8;
    printf("%s\n", model_last_error(context));
    for (int column = 0; column < 64; column++) printf("%.9g\n", line[column]);
    model_close(context);
    return 0;
}
"""


def test_a_c_program_built_by_cmake_calls_the_entries(notebook_build, tmp_path):
    (tmp_path / "main.c").write_text(C_PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(
        f'cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_subdirectory("{notebook_build[0]}" model)\n'
        "add_executable(app main.c)\ntarget_link_libraries(app model)\n"
        "target_compile_options(app PRIVATE -Wall -Wextra -Werror)\n"
    )
    subprocess.run(["cmake", "-S", ".", "-B", "made"], cwd=tmp_path, check=True)
    subprocess.run(["cmake", "--build", "made", "--target", "app"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "made/app", notebook_build[0] / "model.weights"], text=True)
    message, *line = printed.splitlines()
    assert message == "name one of the build's entries: write, read, peek, mark"
    assert_equal(np.float32(line), 2 * notebook.eager_results()[1][1])


def test_the_es_module_has_a_method_for_every_entry(tmp_path):
    result = opcarve.build(notebook.entries(), out=tmp_path, target="wasm32", dynamic=notebook.DYNAMIC)
    assert (result.verification.ok, result.verification.emulator) == (True, "node")
    calls = [
        [name, {key: {"data": value.flatten().tolist(), "shape": value.shape} for key, value in inputs.items()}]
        for name, inputs in notebook.calls()
    ]
    script = f"""
import {{ load }} from "./model.js";
const model = await load();
const plain = (outputs) => Object.values(outputs).map(({{ data, shape }}) => [[...data], shape]);
const results = {json.dumps(calls)}.map(([name, inputs]) => plain(model[name](inputs)));
try {{ model.run({{}}); }} catch (error) {{ console.log(JSON.stringify([error.message, results])); }}
"""
    message, results = json.loads(subprocess.check_output(["node", "--input-type=module", "-e", script], cwd=tmp_path))
    assert "write, read, peek, mark; name one" in message
    assert_same_results([[np.float32(data).reshape(shape) for data, shape in outputs] for outputs in results])
    assert "  read(inputs: read_Inputs): read_Outputs;" in (tmp_path / "model.d.ts").read_text().splitlines()


@pytest.mark.sweep
def test_entries_are_verified_under_an_emulator(tmp_path):
    result = opcarve.build(notebook.entries(), out=tmp_path, target="aarch64-linux", dynamic=notebook.DYNAMIC)
    assert (result.verification.ok, result.verification.emulator) == (True, "qemu-aarch64")


@pytest.mark.parametrize(
    ("name", "cause", "remedy"),
    [
        ("encode-text", "not a C identifier", "encode_text"),
        ("2nd", "not a C identifier", "entry_2nd"),
        ("", "not a C identifier", "entry"),
        ("é\n", "not a C identifier", "entry"),
        ("open", "the C API", "open_step"),
        ("reset", "the C API", "reset_step"),
        ("run", "the loaded network", "run_step"),
        ("OK", "the C API", "OK_step"),
        ("program", "the C API", "program_step"),
        ("bind", "the loaded network", "bind_step"),
        ("manifest", "the loaded network", "manifest_step"),
        ("lambda", "keyword of Python", "lambda_step"),
        ("then", "JavaScript", "then_step"),
        (3, "not a string", "entry_3"),
    ],
)
def test_a_bad_name_is_refused_with_one_that_would_do(tmp_path, name, cause, remedy):
    with pytest.raises(opcarve.InputError, match=f"{cause}.*; call it '{remedy}'"):
        opcarve.build({"fine": SMALL, name: SMALL}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({}, {}, "is empty"),
        ({"a": SMALL[0]}, {}, r"the entry a is ReLU; give \(module, args\)"),
        ({"a": SMALL, "b": SMALL}, {"args": SMALL[1]}, "each with its own example inputs"),
        ({"a": SMALL, "b": SMALL}, {"dynamic": "input:0=1..4"}, r"none of the entries a, b; write it like a\.input"),
        ({"a": SMALL, "b": SMALL}, {"shapes": "c.input=4"}, "c.input names none of the entries"),
        ({"a": SMALL, "b": SMALL}, {"shapes": "b.x=4"}, "in the entry b, --shape: the model has no input 'x'"),
    ],
)
def test_bad_entries(tmp_path, model, options, message):
    with pytest.raises(opcarve.InputError, match=message):
        opcarve.build(model, out=tmp_path / "out", **options)


def test_the_header_states_the_memory_that_the_largest_sizes_need(notebook_build):
    folder, _ = notebook_build
    stated = re.search(r"#define MODEL_MEMORY_BYTES (\d+)", (folder / "model.h").read_text())[1]
    highest = [axis.high for entry in opcarve.load(folder).entries.values() for axis in entry.axes.values()]
    memory_bytes = ctypes.CDLL(str(folder / "libmodel.so")).model_memory_bytes
    assert memory_bytes(1, (ctypes.c_int64 * len(highest))(*highest)) == int(stated) > memory_bytes(1, None)


def test_the_generated_c_keeps_to_120_columns_and_describes_every_kernel(notebook_build):
    folder, result = notebook_build
    lines = [line for path in folder.glob("model*.[ch]") for line in path.read_text().splitlines()]
    assert [line for line in lines if len(line) > 120 and '"' not in line] == []
    for kernel in result.kernels:
        assert any(re.match(rf"/\* {kernel.name} (computes|copies|updates) ", line) for line in lines)
