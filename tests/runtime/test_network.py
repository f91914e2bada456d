"""Loading and running a build: from Python, from the command, and from the runner."""

import copy
import dataclasses
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from native.harness import assert_equal, built


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(10, 64), nn.Linear(64, 256)

    def forward(self, ids, offset):
        return {"sum": self.mix(self.embed(ids) + offset).softmax(-1), "file": ids + 1}


class Case(NamedTuple):
    folder: Path
    inputs: dict
    expected: dict


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    torch.manual_seed(0)
    model = Net()
    folder = tmp_path_factory.mktemp("net")
    inputs = {"ids": torch.randint(10, (2, 50)), "offset": torch.randn(50, 64)}
    opcarve.build(model, tuple(inputs.values()), out=folder, dynamic=["ids:0=1..4"])
    return Case(folder, {name: value.numpy() for name, value in inputs.items()}, model(**inputs))


def test_any_layout_gives_the_same_result(case):
    folder, inputs, expected = case
    ids, offset = inputs.values()
    frozen = offset.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"x" + offset.tobytes(), np.float32, offset=1).reshape(offset.shape)
    strided = np.repeat(offset, 2, 1)[:, ::2]
    tensor = torch.tensor(offset, requires_grad=True)
    with opcarve.load(folder) as network:
        for variant in (
            np.asfortranarray(offset),
            strided,
            frozen,
            unaligned,
            offset.astype(">f4"),
            tensor,
            offset.tolist(),
        ):
            assert_equal(network(ids, offset=variant), expected)
    with pytest.raises(opcarve.InputError, match="closed"):
        network(**inputs)


def test_structures_and_fixed_arguments():
    @dataclasses.dataclass
    class Pair:
        low: torch.Tensor
        high: torch.Tensor

    torch.export.register_dataclass(Pair, serialized_type_name="tests.Pair")

    def forward(batch, times, nothing):
        x = batch["rows"][0] * times + batch["rows"][1]
        return [x, None, 7], {"pair": Pair(x.min(), x.max().bfloat16()), 3: x.max(0)}

    batch = {"rows": (torch.ones(2), torch.arange(2.0))}
    network = built(forward, batch, 2, None)
    (x, none, seven), named = network(batch, 2, None)
    assert (x.tolist(), none, seven, named["pair"], named[3]) == ([2, 3], None, 7, {"low": 2, "high": 3}, (3, 1))
    assert type(network(batch)[0]) is list and named["pair"]["high"].dtype == np.float32
    with pytest.raises(opcarve.InputError, match="fixed at 2"):
        network(batch, 3)
    with pytest.raises(opcarve.InputError, match="must be a tuple of 2"):
        network({"rows": [torch.ones(2)]})


def test_contexts_run_side_by_side_with_identical_results(case):
    folder, inputs, _ = case
    shared = opcarve.load(folder, threads=3)
    first = shared(**inputs)["sum"]

    def repeat(network):
        return all(np.array_equal(network(**inputs)["sum"], first) for _ in range(100))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(repeat, [shared, shared, *(opcarve.load(folder, threads) for threads in (1, 2, 2, 16))]))


def test_a_forked_child_can_run_and_close(case):
    folder, inputs, expected = case
    network = opcarve.load(folder, threads=2)

    def child():
        assert np.allclose(network(**inputs)["sum"], expected["sum"].detach().numpy(), atol=1e-6)
        network.close()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_closing_ends_the_threads_and_the_default_follows_affinity(case):
    script = f"""
import os, opcarve
count = lambda: len(os.listdir("/proc/self/task"))
os.sched_setaffinity(0, {{min(os.sched_getaffinity(0))}})
default, before = opcarve.load({str(case.folder)!r}), count()
assert count() == before == (opcarve.load({str(case.folder)!r}), count())[1]
network = opcarve.load({str(case.folder)!r}, threads=4)
assert count() == before + 3
network.close()
while count() != before: pass
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_the_command_runs_without_torch(case, tmp_path):
    folder, inputs, expected = case
    np.savez_compressed(tmp_path / "in.npz", *inputs.values())
    script = "import sys; sys.modules['torch'] = None; from opcarve.cli.app import main; main()"
    command = [sys.executable, "-c", script, "run", folder, "--input", "in.npz", "--output", "out.npz", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path))
    shapes = [(output["name"], output["shape"]) for output in report["outputs"]]
    assert shapes == [("sum", [2, 50, 256]), ("file", [2, 50])]
    assert_equal(dict(np.load(tmp_path / "out.npz")), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids, offset: {"tokens": ids, "offset": offset}, "no input 'tokens'; its inputs are ids, offset"),
        (lambda ids, offset: {"ids": ids}, "offset is missing"),
        (lambda ids, offset: {"ids": ids, "offset": offset.T}, "has shape [64, 50], not [50, 64]"),
        (lambda ids, offset: {"ids": ids[0], "offset": offset}, "has shape [50]"),
        (lambda ids, offset: {"ids": ids, "offset": offset.astype(int)}, "has dtype int64, not float32"),
        (lambda ids, offset: {"ids": ids * 0 + 10, "offset": offset}, "index 10 is out of range"),
        (lambda ids, offset: {"ids": np.array([{}]), "offset": offset}, "more than plain arrays"),
    ],
)
def test_bad_inputs(case, tmp_path, cli, change, message):
    np.savez(tmp_path / "in.npz", **change(**case.inputs))
    done = cli("run", case.folder, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz")
    assert done.returncode == 2 and message in done.stderr and len(done.stderr.splitlines()) == 1
    assert not (tmp_path / "out.npz").exists()


def _flip_last_bit(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def _edit(name, change):
    """Return a function that applies `change` to the bytes of this file in a build."""
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_edit("model.weights", lambda data: data[:-1]), "weights file is truncated"),
        (_edit("model.weights", _flip_last_bit), "weights file is truncated, damaged"),
        (_edit("model.weights", lambda data: b""), "weights file is truncated"),
        (_edit("model.weights", lambda data: data[:32] + b"x" + data[33:]), "from another build"),
        (lambda folder: (folder / "model.weights").unlink(), "cannot be read"),
        (_edit("libmodel.so", lambda data: data[:9000]), "libmodel.so is truncated"),
        (_edit("manifest.json", lambda data: data[:100]), "manifest.json cannot be read"),
        (_edit("manifest.json", lambda data: data.replace(b" 256\n", b" 25\n")), "does not describe its library"),
        (_edit("manifest.json", lambda data: data.replace(b'"format": 1', b'"format": 9')), "upgrade opcarve"),
        (_edit("manifest.json", lambda data: data.replace(b'"inputs"', b'"other"')), "incomplete"),
    ],
)
def test_damaged_builds(case, tmp_path, cli, damage, message):
    damage(shutil.copytree(case.folder, tmp_path / "copy"))
    done = cli("run", tmp_path / "copy")
    assert done.returncode == 2 and message in done.stderr and len(done.stderr.splitlines()) == 1


def test_the_checksum_is_skipped_only_on_request(case, tmp_path, cli):
    folder = shutil.copytree(case.folder, tmp_path / "copy")
    _edit("model.weights", lambda data: data[:24] + b"sum!" + data[28:])(folder)
    with pytest.raises(opcarve.InputError, match="damaged"):
        opcarve.load(folder)
    assert_equal(copy.copy(opcarve.load(folder, check_weights=False))(**case.inputs), case.expected)
    assert cli("run", folder, "--no-check-weights").returncode == 0
    for name, array in case.inputs.items():
        np.save(tmp_path / name, array)
    files = "ids.npy", "offset.npy", "sum.npy", "file.npy"
    refused = subprocess.run([folder / "model_run", *files], cwd=tmp_path, capture_output=True, text=True)
    assert refused.returncode == 2 and "damaged" in refused.stderr and not (tmp_path / "sum.npy").exists()
    subprocess.run([folder / "model_run", "--no-check-weights", "--threads", "1", *files], cwd=tmp_path, check=True)


def test_a_manifest_saved_by_an_editor_reads_the_same(case, tmp_path):
    folder = shutil.copytree(case.folder, tmp_path / "copy")
    manifest = folder / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert_equal(opcarve.load(folder)(**case.inputs), case.expected)


def test_the_runner_reads_and_writes_npy(case, tmp_path):
    folder, inputs, expected = case

    def run(ids, offset, cut=None):
        np.save(tmp_path / "ids.npy", ids)
        np.save(tmp_path / "offset.npy", offset)
        if cut:
            os.truncate(tmp_path / "offset.npy", cut)
        command = [folder / "model_run", "ids.npy", "offset.npy", "sum.npy", "file.npy"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    ids, offset = inputs.values()
    for bad, message in [
        (run(ids.astype(np.int32), offset), "is not int64 with 2 axes"),
        (run(ids, offset[1:]), "has size 49 on axis 0"),
        (run(np.tile(ids, (3, 1)), offset), "ids:0 is 6"),
        (run(ids, offset, cut=200), "truncated"),
        (run(ids, offset, cut=30), "damaged"),
        (run(ids - 10, offset), "out of range"),
    ]:
        assert bad.returncode == 2 and message in bad.stderr
    assert not (tmp_path / "sum.npy").exists()
    assert run(ids[:1].astype(">i8"), np.asfortranarray(offset)).returncode == 0
    for name, output in expected.items():
        assert_equal(np.load(tmp_path / f"{name}.npy"), output[:1])
