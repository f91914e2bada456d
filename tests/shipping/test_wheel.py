"""Wheels, installed by pip into an environment that has nothing of opcarve's."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import opcarve
from opcarve.native.toolchain.cpus import runnable_cpus
from opcarve.shipping import isa_levels as cpu_levels
from opcarve.shipping import wheel
from opcarve.shipping.names import checked_name
from tasks import saved_models


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, pixels, scale):
        return self.layer(pixels).exp() * scale, pixels.sum()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel") / "build"
    opcarve.build(Net().eval(), (torch.ones(2, 4), torch.ones(3)), out=folder)
    return folder


@pytest.fixture(scope="module")
def installed(built):
    """The environment's Python, the wheel of a model on arrays, and the build of one that embeds."""
    place = built.parent
    opcarve.build(saved_models.bert(place / "bert"), task="embed", out=place / "embed", cpu="native")
    plain = opcarve.package(built, format="wheel", name="My.Net", version="1.2", out=place / "dist")
    embedder = opcarve.package(place / "embed", format="wheel", name="embedder", out=place / "dist")
    assert (plain.module, plain.requires) == ("my_net", ("numpy>=1.26",))
    run(sys.executable, "-m", "venv", "--without-pip", place / "env")
    python = place / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", plain.path, embedder.path)
    return python, plain.path, place / "embed"


def test_it_runs_with_neither_opcarve_nor_torch(built, installed):
    python, _, embed = installed
    program = """
import importlib.util, json, numpy, embedder, my_net
assert not any(map(importlib.util.find_spec, ("opcarve", "torch", "transformers")))
y, total = my_net.load(threads=2)(pixels=numpy.ones((2, 4)), scale=numpy.ones(3))
print(json.dumps([y.tolist(), embedder.load().embed(["a text", "Another, 世界"]).tolist()]))
"""
    y, embeddings = json.loads(run(python, "-I", "-c", program))
    np.testing.assert_array_equal(y, opcarve.load(built)(np.ones((2, 4)), np.ones(3))[0])
    np.testing.assert_array_equal(embeddings, opcarve.load(embed).embed(["a text", "Another, 世界"]))


def test_a_default_wheel_serves_every_level_up_to_its_builds(built, installed):
    program = """
import json, sys, my_net
models = [my_net.load(cpu=level) for level in (None, *sys.argv[1:])]
print(json.dumps([(model.cpu, model([[1] * 4] * 2, [1] * 3)[0].tolist()) for model in models]))
"""
    levels, expected = runnable_cpus()[1:], opcarve.load(built)(np.ones((2, 4)), np.ones(3))[0]
    chosen, answers = zip(*json.loads(run(installed[0], "-I", "-c", program, *levels)), strict=True)
    assert chosen == (levels[-1], *levels)
    np.testing.assert_allclose(answers, [expected] * len(answers), 1e-5)


def test_a_level_that_answers_otherwise_is_refused(built, tmp_path, monkeypatch):
    def with_a_fault(contents, folder, cpus, write=cpu_levels._write_sources):
        write(contents, folder, cpus)
        kernels = (folder / "model_kernels.c").read_text()
        fault = "\n#ifndef __AVX__\n#define oc_exp(x) (x)\n#define expf(x) (x)\n#endif\n\n"
        (folder / "model_kernels.c").write_text(kernels.replace("\n\n", fault, 1))

    monkeypatch.setattr(cpu_levels, "_write_sources", with_a_fault)
    with pytest.raises(opcarve.InputError, match="compiled for x86-64-v2, the build differs from itself"):
        opcarve.package(built, format="wheel", out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_notes_name_a_level_that_was_chosen_and_pypis_limit(installed, tmp_path, monkeypatch):
    monkeypatch.setattr(wheel, "_PYPI_FILE_BYTES", 1000)
    level, size = opcarve.package(installed[2], format="wheel", out=tmp_path).notes
    assert f"refuses CPUs below {runnable_cpus()[-1]}" in level and "PyPI" in size


def test_the_next_package_clears_the_draft_of_one_that_was_killed(installed, tmp_path):
    def killed_while_writing():
        wheel._texts = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        opcarve.package(installed[2], format="wheel", out=tmp_path)

    child = multiprocessing.get_context("fork").Process(target=killed_while_writing)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and list(tmp_path.rglob("*.whl"))
    written = opcarve.package(installed[2], format="wheel", out=tmp_path).path
    assert [str(path) for path in tmp_path.iterdir()] == [written]


def test_twine_and_auditwheel_accept_it(installed):
    _, path, _ = installed
    assert "PASSED" in run(sys.executable, "-m", "twine", "check", "--strict", path)
    shown = " ".join(run(sys.executable, "-m", "auditwheel", "show", path).split())
    tag = shown.partition('following platform tag: "')[2].partition('"')[0]
    needed, ours = (int(each.split("_")[2]) for each in (tag, path.rpartition("-")[2]))
    assert tag.startswith("manylinux") and needed <= ours + 1  # auditwheel knows only some versions.


def test_a_type_checker_knows_the_models_own_names(installed, tmp_path):
    lines = ["import my_net", "y, total = my_net.load()(pixels=[1.0], scale=[2.0])", "my_net.load()(image=y)"]
    (tmp_path / "use.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--python-executable", installed[0], "use.py"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()[:-1]
    assert {each.split(":")[1] for each in errors if "error" in each} == {"3"} and '"image"' in errors[0]


def test_one_build_gives_one_wheel_that_names_no_source_file(built, tmp_path):
    first, second = (opcarve.package(built, format="wheel", out=tmp_path / each).path for each in "ab")
    with zipfile.ZipFile(first) as one, zipfile.ZipFile(second) as other:
        assert [(each.filename, each.CRC) for each in one.infolist()] == [(e.filename, e.CRC) for e in other.infolist()]
        assert __file__.encode() not in one.read("model/build/manifest.json")


def test_a_damaged_or_unverified_build_is_refused(built, tmp_path, cli):
    copy = shutil.copytree(built, tmp_path / "copy")
    weights = bytearray((copy / "model.weights").read_bytes())
    weights[70] ^= 1
    (copy / "model.weights").write_bytes(weights)
    done = cli("package", copy, "--format", "wheel", "-o", tmp_path / "dist")
    assert done.returncode == 2 and "model.weights has changed" in done.stderr
    opcarve.build(nn.ReLU(), (torch.ones(2),), out=tmp_path / "mac", target="aarch64-macos")
    with pytest.raises(opcarve.InputError, match="is unverified"):
        opcarve.package(tmp_path / "mac", format="wheel", out=tmp_path / "dist")
    with pytest.raises(opcarve.InputError, match="build with --target wasm32"):
        opcarve.package(built, format="npm", out=tmp_path / "dist")
    with pytest.raises(opcarve.InputError, match="write it as 1"):
        opcarve.package(built, format="wheel", out=tmp_path / "dist", version="latest")
    assert not (tmp_path / "dist").exists()


@given(st.text(max_size=30) | st.sampled_from(["json", "numpy", "class", "fs", "3d", "a" * 300]), st.booleans())
def test_a_refused_name_comes_with_one_that_would_do(name, for_npm):
    kind = "npm" if for_npm else "wheel"
    try:
        assert checked_name(name, kind) == name and name.isascii() and " " not in name
    except opcarve.InputError as error:
        better = str(error).rpartition("--name ")[2]
        assert checked_name(better, kind) == better
