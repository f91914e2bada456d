"""What users wrote and stored with the first release keeps working."""

import json
import pickle
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import opcarve

HERE = Path(__file__).parent
ANSWERS = (HERE / "first_answers.txt").read_text()


def printed_by_python(folder, capsys):
    runpy.run_path(HERE / "program.py")["main"](folder)
    return capsys.readouterr().out


def printed_by_c(folder, _):
    link = f"-I{folder}", f"-L{folder}", "-lmodel", f"-Wl,-rpath,{folder}"
    subprocess.run(["cc", "-Wall", "-Werror", HERE / "program.c", *link, "-o", folder.parent / "program"], check=True)
    return subprocess.check_output([folder.parent / "program", folder / "model.weights"], text=True)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The first release's folder, with its library compiled as that release did."""
    folder = shutil.copytree(HERE / "first_build", tmp_path_factory.mktemp("stored") / "build")
    flags = "-std=c11 -O2 -march=x86-64-v2 -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math -fPIC -shared"
    command = ["cc", *flags.split(), "model.c", "model_kernels.c", "-lm", "-pthread", "-o", "libmodel.so"]
    subprocess.run(command, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    """Today's build of the same model, in place of the stored one."""
    folder = shutil.copytree(HERE / "first_build", tmp_path_factory.mktemp("rebuilt") / "build")
    module, args = runpy.run_path(HERE / "model.py")["model"]()
    opcarve.build(module, args, out=folder, cpu="x86-64-v2", dynamic=["ids:0=1..8"])
    return folder


@pytest.mark.parametrize("printed", [printed_by_python, printed_by_c])
def test_a_stored_build_gives_the_same_bytes(stored, printed, capsys):
    assert printed(stored, capsys) == ANSWERS


@pytest.mark.parametrize("printed", [printed_by_python, printed_by_c])
def test_programs_run_unchanged_on_a_new_build(rebuilt, printed, capsys):
    """The answers need only be close, since new kernels may round differently."""

    def floats(line):
        return np.frombuffer(bytes.fromhex(line), ">f4")

    for line, first_line in zip(printed(rebuilt, capsys).splitlines(), ANSWERS.splitlines(), strict=True):
        if first_line.startswith("ids:0 is 9"):
            assert line.startswith("ids:0 is 9")
        else:
            np.testing.assert_allclose(floats(line), floats(first_line), rtol=1e-5)


def test_a_stored_build_whose_state_cannot_be_read_refuses_to_be_pickled(stored):
    with pytest.raises(opcarve.InputError, match="build it again"):
        pickle.dumps(opcarve.load(stored))


def test_a_stored_webassembly_build_is_refused_for_npm(tmp_path):
    """Only the manifest decides this, so the stored folder stands in for one that was built for wasm32."""
    folder = shutil.copytree(HERE / "first_build", tmp_path / "build")
    manifest = json.loads((folder / "manifest.json").read_text())
    files = [name for name in manifest["files"] if (folder / name).exists()]
    (folder / "manifest.json").write_text(json.dumps(manifest | {"target": "wasm32", "files": files}))
    with pytest.raises(opcarve.InputError, match="bundlers refuse; build it again"):
        opcarve.package(folder, format="npm", out=tmp_path / "npm")
