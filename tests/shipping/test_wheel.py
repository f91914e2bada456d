"""Wheels, installed by pip into an environment that has nothing of opcarve's."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from torch import nn
from wheel.wheelfile import WheelFile

import opcarve
from opcarve.native.toolchain.cpus import runnable_cpus
from opcarve.runtime import entry
from opcarve.shipping import isa_levels, wheel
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
    """Two builds and their wheels, one on arrays and one that embeds, and a Python that has both installed."""
    folder = built.parent
    opcarve.build(saved_models.bert(folder / "bert"), task="embed", out=folder / "embed", cpu="native")
    plain = opcarve.package(built, format="wheel", name="My.Net", version="1.2", out=folder / "dist")
    embedder = opcarve.package(folder / "embed", format="wheel", name="embedder", out=folder / "dist")
    assert plain.module == "my_net"
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    python = folder / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", plain.path, embedder.path)
    return SimpleNamespace(
        python=python, plain_build=built, plain_wheel=plain, embed_build=folder / "embed", embed_wheel=embedder
    )


def test_it_runs_with_neither_opcarve_nor_torch(built, installed):
    program = """
import importlib.util, json, numpy, embedder, my_net
assert not any(map(importlib.util.find_spec, ("opcarve", "torch", "transformers")))
y, total = my_net.load(threads=2)(pixels=numpy.ones((2, 4)), scale=numpy.ones(3))
print(json.dumps([y.tolist(), embedder.load().embed(["a text", "Another, 世界"]).tolist()]))
"""
    y, embeddings = json.loads(run(installed.python, "-I", "-c", program))
    np.testing.assert_array_equal(y, opcarve.load(built)(np.ones((2, 4)), np.ones(3))[0])
    embedder = opcarve.load(installed.embed_build)
    np.testing.assert_array_equal(embeddings, embedder.embed(["a text", "Another, 世界"]))


def test_a_default_wheel_serves_every_isa_level_up_to_its_builds(built, installed):
    program = """
import json, sys, my_net
models = [my_net.load(cpu=level) for level in (None, *sys.argv[1:])]
print(json.dumps([(model.cpu, model([[1] * 4] * 2, [1] * 3)[0].tolist()) for model in models]))
"""
    levels = runnable_cpus()[1:]
    expected = opcarve.load(built)(np.ones((2, 4)), np.ones(3))[0]
    chosen, answers = zip(*json.loads(run(installed.python, "-I", "-c", program, *levels)), strict=True)
    assert chosen == (levels[-1], *levels)
    np.testing.assert_allclose(answers, [expected] * len(answers), 1e-5)


def test_an_isa_level_that_answers_otherwise_is_refused(built, tmp_path, monkeypatch):
    def with_a_fault(contents, folder, cpus, write=isa_levels._write_sources):
        write(contents, folder, cpus)
        kernels = (folder / "model_kernels.c").read_text()
        fault = "\n#ifndef __AVX__\n#define oc_exp(x) (x)\n#define expf(x) (x)\n#endif\n\n"
        (folder / "model_kernels.c").write_text(kernels.replace("\n\n", fault, 1))

    monkeypatch.setattr(isa_levels, "_write_sources", with_a_fault)
    with pytest.raises(opcarve.InputError, match="compiled for x86-64-v2, the build differs from itself"):
        opcarve.package(built, format="wheel", out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_notes_name_an_isa_level_that_was_chosen_and_pypis_limit(installed, tmp_path, monkeypatch):
    monkeypatch.setattr(wheel, "_PYPI_FILE_BYTES", 1000)
    cpu_note, size_note = opcarve.package(installed.embed_build, format="wheel", out=tmp_path).notes
    assert f"refuses CPUs below {runnable_cpus()[-1]}" in cpu_note and "PyPI" in size_note


def test_the_next_package_clears_the_draft_of_one_that_was_killed(installed, tmp_path):
    def killed_while_writing():
        wheel._add_python = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        opcarve.package(installed.embed_build, format="wheel", out=tmp_path)

    child = multiprocessing.get_context("fork").Process(target=killed_while_writing)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and list(tmp_path.rglob("*.whl"))
    written = opcarve.package(installed.embed_build, format="wheel", out=tmp_path).path
    assert [str(path) for path in tmp_path.iterdir()] == [written]


def test_twine_and_auditwheel_accept_it(installed):
    path = installed.plain_wheel.path
    assert "PASSED" in run(sys.executable, "-m", "twine", "check", "--strict", path)
    shown = " ".join(run(sys.executable, "-m", "auditwheel", "show", path).split())
    tag = shown.partition('following platform tag: "')[2].partition('"')[0]
    needed, claimed = (int(re.search(r"manylinux_2_(\d+)", text)[1]) for text in (tag, Path(path).name))
    assert needed <= claimed + 1  # auditwheel knows only some versions.


def test_a_type_checker_knows_the_models_own_names(installed, tmp_path):
    lines = ["import my_net", "y, total = my_net.load()(pixels=[1.0], scale=[2.0])", "my_net.load()(image=y)"]
    (tmp_path / "use.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--python-executable", installed.python, "use.py"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()[:-1]
    assert {line.split(":")[1] for line in errors if "error" in line} == {"3"} and '"image"' in errors[0]


def test_one_build_gives_the_same_bytes_at_any_time(installed, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 4e9)
    again = opcarve.package(installed.plain_build, format="wheel", name="My.Net", version="1.2", out=tmp_path)
    assert Path(again.path).read_bytes() == Path(installed.plain_wheel.path).read_bytes()


def test_it_holds_the_weights_uncompressed_and_the_runtime_unchanged(installed):
    with WheelFile(installed.plain_wheel.path) as archive:  # Reading checks a member against RECORD.
        assert archive.getinfo("my_net/build/model.weights").compress_type == zipfile.ZIP_STORED
        assert archive.read("my_net/build/model.weights") == (installed.plain_build / "model.weights").read_bytes()
        assert archive.read("my_net/_opcarve/runtime/entry.py") == Path(entry.__file__).read_bytes()
        assert __file__.encode() not in archive.read("my_net/build/manifest.json")


def test_it_requires_only_what_its_task_uses_at_opcarves_own_versions(installed):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = set(map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["text"]]))
    for packaged, names in [(installed.plain_wheel, ["numpy"]), (installed.embed_wheel, ["numpy", "tokenizers"])]:
        requirements = list(map(Requirement, packaged.requires))
        assert [requirement.name for requirement in requirements] == names and set(requirements) <= declared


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
