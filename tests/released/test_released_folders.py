"""Folders and packages of earlier releases give the same answers, and get today's defaults.

The quick form compiles the sources in `second_build`. The sweep has each release write its own, from git's history.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import opcarve
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import runnable_cpus
from opcarve.native.toolchain.targets import HOST, TARGETS
from opcarve.runtime.checksums import write_checksums
from released.write_folders import INPUTS
from runtime.interrupts import interrupt_network
from shipping.unpacking import files_of

HERE = Path(__file__).parent
FIRST, SECOND = "6c9e55b", "5d0fa93"
STORED = "second_build"
IN_NODE = """
    const { load, read } = await import(process.argv[1]);
    const inputs = { ids: { data: [9, 0, 4], shape: [3] }, offset: [0.5, -1, 2, 0.25] };
    const rows = Array.from((await load()).run(inputs).rows.data);
    const weights = read && (await read(new URL("model.weights", process.argv[1])));
    if (weights) weights[100] ^= 1;
    const failure = (options) => load(options).then(() => null, (error) => error.message);
    console.log(JSON.stringify([rows, await failure({ weights }), await failure({ weights, checkWeights: false })]));
"""


def compile_stored(folder, target, cpu, extra_files):
    """Make `folder` a whole build of the second release, by compiling its stored sources."""
    shutil.copytree(HERE / STORED, folder)
    find_toolchain(target).compile(folder, "model", cpu, library_only=True)
    manifest = json.loads((folder / "manifest.json").read_text())
    files = [name for name in (*manifest["files"], *extra_files) if (folder / name).exists()]
    (folder / "manifest.json").write_text(json.dumps(manifest | {"target": target.name, "cpu": cpu, "files": files}))
    write_checksums(folder, files)


def write_with(release, out):
    """Have the release at this commit write its own folders and packages."""
    archive = subprocess.check_output(["git", "archive", release, "src"], cwd=HERE.parents[1])
    subprocess.run(["tar", "-x"], input=archive, cwd=out, check=True)
    environment = os.environ | {"PYTHONPATH": str(out / "src")}
    subprocess.run([sys.executable, HERE / "write_folders.py", out], env=environment, check=True)


@pytest.fixture(scope="module")
def written(request, tmp_path_factory):
    """A folder with what write_folders.py writes. For STORED it has only `plain`, `wasm` and `rows.npy`."""
    out = tmp_path_factory.mktemp("released")
    if request.param == STORED:
        compile_stored(out / "plain", HOST, "x86-64-v3", [])
        compile_stored(out / "wasm", TARGETS["wasm32"], "simd128", ["model.js", "model.wasm"])
        shutil.copy(HERE / "second_rows.npy", out / "rows.npy")
    else:
        write_with(request.param, out)
    return out


def for_releases(*releases):
    """Run a test on these releases. All but STORED need git's history and a build, so they are sweeps."""
    marked = [pytest.param(release, marks=() if release == STORED else pytest.mark.sweep) for release in releases]
    return pytest.mark.parametrize("written", marked, indirect=True, scope="module")


def flip_a_weight(path):
    weights = bytearray(path.read_bytes())
    weights[100] ^= 1
    path.write_bytes(weights)


def wheel_runner(wheel, site, module):
    """Unpack a wheel, and return a function that runs its model in a new process."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    program = f"import {module}; print({module}.load()([9, 0, 4], [0.5, -1, 2, 0.25])['rows'].tolist())"
    return lambda: subprocess.run([sys.executable, "-c", program], cwd=site, capture_output=True, text=True)


def in_node(folder):
    """Return the model's rows in Node, and the errors of loading damaged weights with and without the check."""
    command = ["node", "--input-type=module", "-e", IN_NODE, (folder / "model.js").as_uri()]
    return json.loads(subprocess.check_output(command))


@for_releases(STORED, FIRST, SECOND)
def test_a_folder_gives_the_same_bytes_and_does_not_fail_verify(written):
    np.testing.assert_array_equal(opcarve.load(written / "plain")(**INPUTS)["rows"], np.load(written / "rows.npy"))
    result = opcarve.verify(written / "plain")
    has_answers = (written / "plain/answers.npz").exists()
    assert (result.ok, result.samples > 0) == ((True, True) if has_answers else (None, False))


@for_releases(STORED, SECOND)
def test_its_damaged_weights_are_noticed_unless_the_check_is_skipped(written, tmp_path):
    folder = shutil.copytree(written / "plain", tmp_path / "plain")
    flip_a_weight(folder / "model.weights")
    with pytest.raises(opcarve.InputError, match="weights file is truncated"):
        opcarve.load(folder)
    assert opcarve.load(folder, check_weights=False)(**INPUTS)["rows"].shape == (3, 4)


@for_releases(STORED, FIRST, SECOND)
def test_its_wheel_serves_lower_isa_levels_and_holds_no_path(written, tmp_path):
    packaged = opcarve.package(written / "plain", format="wheel", out=tmp_path / "dist")
    answer = wheel_runner(packaged.path, tmp_path / "site", "model")
    np.testing.assert_array_equal(json.loads(answer().stdout), np.load(written / "rows.npy"))
    assert opcarve.load(tmp_path / "site/model/build", cpu=runnable_cpus()[1]).cpu == "x86-64-v2"
    for name, content in files_of(tmp_path / "dist").items():
        assert b"/home/someone" not in content and bytes(HERE) not in content, name
    if (written / "plain/answers.npz").exists():  # The first release's weights have no checksum.
        flip_a_weight(tmp_path / "site/model/build/model.weights")
        assert "weights file is truncated" in answer().stderr


@for_releases(STORED, SECOND)
def test_its_npm_package_checks_the_weights(written, tmp_path):
    opcarve.package(written / "wasm", format="npm", out=tmp_path / "npm")
    rows, checked, unchecked = in_node(tmp_path / "npm")
    np.testing.assert_allclose(rows, np.load(written / "rows.npy").ravel(), rtol=1e-5)
    assert "damaged" in checked and unchecked is None


@for_releases(STORED, FIRST, SECOND)
def test_a_refused_build_leaves_it_whole(written, tmp_path):
    folder = shutil.copytree(written / "plain", tmp_path / "plain")
    with pytest.raises(opcarve.InputError, match="--max-memory"):  # By then the new sources have been written.
        opcarve.build(torch.nn.ReLU(), (torch.ones(64),), out=folder, max_memory=1)
    assert files_of(folder) == files_of(written / "plain") and list(tmp_path.iterdir()) == [folder]


@for_releases(SECOND)
def test_its_own_packages_and_pickles_still_work_and_can_be_replaced(written, tmp_path):
    expected = np.load(written / "rows.npy")
    answer = wheel_runner(next((written / "dist").iterdir()), tmp_path / "site", "released")
    np.testing.assert_array_equal(json.loads(answer().stdout), expected)
    np.testing.assert_array_equal(pickle.loads((written / "network.pickle").read_bytes())(**INPUTS)["rows"], expected)
    package = shutil.copytree(written / "npm", tmp_path / "npm")
    rows = in_node(package)[0]
    opcarve.package(written / "wasm", format="npm", out=package)
    assert in_node(package)[0] == rows


@for_releases(FIRST)
def test_its_webassembly_module_still_runs(written):
    np.testing.assert_allclose(in_node(written / "wasm")[0], np.load(written / "rows.npy").ravel(), rtol=1e-5)


@for_releases(FIRST, SECOND)
def test_interrupts_leave_its_network_right(written):
    interrupt_network(written / "counting", 10_000)
