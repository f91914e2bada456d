"""These tests cover the build's folder, the command that writes it, and real models."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch import nn

import opcarve
from cases import native_gaps
from native.harness import assert_equal
from opcarve.native import headers
from opcarve.native.toolchain.compilers import KERNEL_FLAGS

RELU = nn.ReLU(), (torch.ones(3),)


def needed_libraries(path):
    with path.open("rb") as file:
        return {tag.needed for tag in ELFFile(file).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")}


def assert_small_and_self_contained(folder):
    assert (folder / "libmodel.so").stat().st_size <= 200_000
    assert needed_libraries(folder / "libmodel.so") <= {"libc.so.6", "libm.so.6", "libpthread.so.0"}


def symbols(folder, *flags):
    listing = subprocess.check_output(["nm", "--defined-only", *flags], cwd=folder, text=True)
    return set(re.findall(r"^\w+ \w (\S+)$", listing, re.MULTILINE))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a build") / "démo"
    opcarve.build("demo", out=folder)
    return folder


def test_the_command_reports_what_it_kept(tmp_path, cli):
    done = cli("build", "demo", "-o", tmp_path, "--name", "tiny", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["format"]) == (0, 1)
    assert report["code_bytes"] == (tmp_path / "libtiny.so").stat().st_size
    assert report["weight_bytes"] == (tmp_path / "tiny.weights").stat().st_size
    assert report["arena_bytes"] > 0 and 0 <= report["verification"]["max_error"] < 1e-5
    assert {"aten::conv2d", "aten::scaled_dot_product_attention", "aten::layer_norm"} <= set(report["operators"])
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert files == set(json.loads((tmp_path / "manifest.json").read_text())["files"])
    assert all(
        name.startswith("tiny_")
        for name in symbols(tmp_path, "-g", "libtiny.a") | symbols(tmp_path, "-D", "libtiny.so")
    )
    assert re.search(r"kernels +11: .*\n +code +\d+\.\d kB", cli("build", "demo", "-o", tmp_path).stdout)
    assert not list(tmp_path.glob("*tiny*"))


def test_a_library_holds_only_what_its_model_calls(tmp_path, demo):
    opcarve.build(
        nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), (torch.randn(1, 784),), out=tmp_path
    )
    other_kernels = re.compile("conv|atten|softmax|norm|depthwise|winograd")
    assert not list(filter(other_kernels.search, symbols(tmp_path, "libmodel.a")))
    assert list(filter(other_kernels.search, symbols(demo, "libmodel.a")))
    assert_small_and_self_contained(tmp_path)


@pytest.mark.parametrize("compiler", [["gcc"], [sys.executable, "-m", "ziglang", "cc"]], ids=["gcc", "clang"])
def test_the_c_compiles_without_warnings(demo, tmp_path, compiler):
    for name, path in headers.paths().items():
        shutil.copy(path, tmp_path / name)
    all_headers = tmp_path / "all_headers.c"
    need_a_builds_own_types = ("runner.h", "choice.h", "generate.h")
    paths = [path for path in tmp_path.glob("*.h") if not path.name.startswith("isa_")]  # microkernels.h adds those.
    includes = [f'#include "{path}"' for path in paths if path.name not in need_a_builds_own_types]
    all_headers.write_text("\n".join(["#define _GNU_SOURCE", *includes, ""]))
    flags = ["-std=c11", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-Wno-unused-parameter", *KERNEL_FLAGS]
    for source in (all_headers, "model.c", "model_kernels.c", "model_run.c"):
        subprocess.run([*compiler, *flags, "-c", source, "-o", tmp_path / "unit.o"], cwd=demo, check=True)


def test_unserved_calls_are_all_listed_and_nothing_is_written(tmp_path, cli):
    done = cli("build", f"{native_gaps.__file__}:model", "-o", tmp_path / "out")
    assert done.returncode == 1 and list(tmp_path.iterdir()) == []
    modules = re.findall(r"aten::(\w+) +native_gaps.py:\d+ +(\w+)", done.stdout)
    assert dict(modules) == {
        "pinverse": "whiten",
        "linalg_matrix_exp": "flow",
        "linalg_eigvalsh": "spectrum",
        "special_bessel_y0": "ripple",
        "special_airy_ai": "caustic",
    }


def test_a_rebuild_replaces_the_build_and_keeps_the_users_files(tmp_path):
    opcarve.build(*RELU, out=tmp_path)
    earlier = opcarve.load(tmp_path)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("keep")
    opcarve.build(nn.Hardtanh(), RELU[1], out=tmp_path)
    x = np.float32([-3, 0, 3])
    assert (opcarve.load(tmp_path)(x).tolist(), earlier(x).tolist()) == ([-1, 0, 1], [0, 0, 3])
    assert (tmp_path / "notes/mine.txt").read_text() == "keep"


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_that_is_not_a_build_is_left_alone(tmp_path, cli, name):
    (tmp_path / name).write_text('{"name": "mine", "format": 1, "files": []}')
    for out, message in (
        (tmp_path, "is not empty and is not a build"),
        (tmp_path / name, "is a file"),
        (tmp_path / name / "x", "cannot"),
    ):
        done = cli("build", "demo", "-o", out)
        assert done.returncode == 2 and message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("flags", "compiler", "message"),
    [
        ([], "/no/such/cc", "no C compiler"),
        ([], "false", "failed"),
        (["--cpu", "pentium"], "cc", "choose from native, x86-64-v2"),
        (["--name", "my-model"], "cc", "not a C identifier"),
        (["--name", "m"], "cc", "clashes"),
        (["--rtol", "nan"], "cc", "finite"),
    ],
)
def test_bad_options(tmp_path, cli, monkeypatch, flags, compiler, message):
    monkeypatch.setenv("CC", compiler)
    done = cli("build", "demo", "-o", tmp_path / "out", *flags)
    assert done.returncode == 2 and message in done.stderr.splitlines()[-1]
    assert list(tmp_path.iterdir()) == []


def test_with_no_system_compiler_zig_builds(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert opcarve.build("demo", out=tmp_path / "out").verification.ok


def test_names_stay_text(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(OrderedDict({"*/ int x; %s??/ é /*": nn.Embedding(3, 2)}))

        def forward(self, int, table):
            return {"*/ int y;": self.body(int), "": table["a b"] + table["a_b"], "file": -int}

    inputs = torch.tensor([1]), {"a b": torch.ones(2), "a_b": torch.ones(2)}
    opcarve.build(Net(), inputs, out=tmp_path)
    subprocess.run(["g++", "-Wall", "-Werror", "-fsyntax-only", "-xc++", "model.h"], cwd=tmp_path, check=True)
    network = opcarve.load(tmp_path)
    assert list(network(*inputs)) == ["*/ int y;", "", "file"]
    with pytest.raises(opcarve.InputError, match=re.escape("(body.*/ int x; %s??/ é /*)")):
        network(torch.tensor([3]), inputs[1])


def test_an_older_cpu_is_refused_with_a_status(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([-1, 2, 3]))
    results = {}
    for cpu in ("x86-64-v2", "x86-64-v4"):
        opcarve.build(*RELU, out=tmp_path / cpu, cpu=cpu)
        command = ["qemu-x86_64", "-cpu", "Nehalem", f"{cpu}/model_run", "x.npy", "y.npy"]
        results[cpu] = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert results["x86-64-v2"].returncode == 0 and np.load(tmp_path / "y.npy").tolist() == [0, 2, 3]
    assert results["x86-64-v4"].returncode == 2 and "lower --cpu" in results["x86-64-v4"].stderr


def test_a_build_for_a_newer_cpu_says_what_was_verified(tmp_path, monkeypatch):
    monkeypatch.setattr("opcarve.native.verify.machines.runnable_cpus", lambda: ("x86-64", "x86-64-v2"))
    result = opcarve.build(*RELU, out=tmp_path, cpu="x86-64-v4")
    assert (result.cpu, result.verification.cpu, result.verification.ok) == ("x86-64-v4", "x86-64-v2", None)


def test_the_same_model_gives_the_same_files(demo, tmp_path):
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-m", "opcarve", "build", "demo", "-o", tmp_path], env=environment, check=True)
    for name in ("model_kernels.c", "model.weights", "libmodel.so"):
        assert (tmp_path / name).read_bytes() == (demo / name).read_bytes()


@pytest.mark.sweep
def test_minilm_gives_transformers_embeddings_for_padded_sentences(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    opcarve.build(f"hf:{name}", out=tmp_path, shapes=["input_ids=1x128"])
    assert_small_and_self_contained(tmp_path)
    network = opcarve.load(tmp_path)
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    for text in (
        ["A library that holds one model."],
        ["Is it small?", "It is, and it is checked against eager PyTorch."],
    ):
        tokens = tokenizer(*text, padding="max_length", max_length=128, return_tensors="pt")
        with torch.no_grad():
            assert_equal(network(**tokens), dict(model(**tokens)))
            assert_equal(
                network(tokens.input_ids, tokens.attention_mask), dict(model(tokens.input_ids, tokens.attention_mask))
            )
    shutil.rmtree(tmp_path)


@pytest.mark.sweep
def test_resnet50_builds_and_verifies(tmp_path):
    result = opcarve.build("hf:microsoft/resnet-50", out=tmp_path)
    assert result.verification.max_error < 1e-3
    assert_small_and_self_contained(tmp_path)
    shutil.rmtree(tmp_path)
