"""`opcarve verify`: a build's files and stored answers, checked where it is deployed."""

import dataclasses
import json
import random
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from cases.edge_cases import Fn
from opcarve.runtime import answers, checksums, library
from opcarve.runtime.seeded_inputs import SeededInput


class Push(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 600)
        self.register_buffer("total", torch.ones(600))

    def forward(self, x, seen):
        seen += 1
        self.total += self.mix(x).sum(0)
        return self.mix(x).log()


class Read(nn.Module):
    def __init__(self, push):
        super().__init__()
        self.push = push

    def forward(self, scale):
        return {"scaled": self.push.total * scale, "best": self.push.total.argmax()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A build of two entries, with state, a dynamic axis, a written input, integers and NaN."""
    torch.manual_seed(0)
    push = Push()
    folder = tmp_path_factory.mktemp("deployed")
    entries = {"push": (push, (torch.randn(4, 16), torch.zeros(2))), "read": (Read(push), (torch.ones(1),))}
    opcarve.build(entries, out=folder, dynamic=["push.x:0=2..9"])
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "build")


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | change(manifest)))


def rewrite_checksums(folder):
    checksums.write_checksums(folder, checksums.read_checksums(folder))


def test_a_whole_build_passes_without_torch(folder):
    (folder / "notes.txt").write_text("the user's own")
    script = "import sys; sys.modules['torch'] = None; from opcarve.cli.app import main; main()"
    report = json.loads(subprocess.check_output([sys.executable, "-c", script, "verify", folder, "--json"]))
    calls = answers.read_answers(folder)
    assert (report["ok"], report["problems"], report["unchecked"]) == (True, [], [])
    assert report["files"] == sum(path.is_file() for path in folder.rglob("*")) - 2
    assert report["samples"] == len(calls) and [call.entry for call in calls[:4]] == ["push", "read"] * 2
    assert (folder / answers.FILE).stat().st_size < 64_000
    subprocess.run(["sha256sum", "--check", "--strict", "--quiet", checksums.FILE], cwd=folder, check=True)


def test_every_flipped_byte_is_noticed_and_nothing_damaged_is_loaded(folder, monkeypatch):
    loaded = {}
    monkeypatch.setattr(library, "_loaded", loaded)
    rng = random.Random(0)
    vital_files = ["libmodel.so", "model.weights", "manifest.json"]
    every_file = [str(path.relative_to(folder)) for path in folder.rglob("*.*") if path.name != checksums.FILE]
    for name in vital_files * 34 + every_file + [checksums.FILE] * 30:
        whole = (folder / name).read_bytes()
        flipped = bytearray(whole)
        flipped[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        (folder / name).write_bytes(flipped)
        result = opcarve.verify(folder)
        assert result.ok is False and (name == checksums.FILE or result.problems[0].startswith(name))
        (folder / name).write_bytes(whole)
    assert not loaded and opcarve.verify(folder).ok and loaded


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def without_line(word):
    return rewrite(checksums.FILE, lambda data: b"\n".join(line for line in data.split(b"\n") if word not in line))


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (rewrite(checksums.FILE, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b" \r\n\r\n")), 0, "passes"),
        (lambda folder: (folder / "model.weights").unlink(), 1, "model.weights is missing"),
        (lambda folder: (folder / "manifest.json").unlink(), 1, "manifest.json is missing"),
        (lambda folder: (folder / checksums.FILE).unlink(), 1, "checksums.sha256 is missing"),
        (rewrite(checksums.FILE, lambda data: b""), 1, "checksums.sha256 is damaged"),
        (rewrite(checksums.FILE, lambda data: data.replace(b"  model.h", b"  ../model.h")), 1, "is damaged"),
        (without_line(b"manifest"), 1, "checksums.sha256 is damaged"),
        (without_line(b"libmodel.so"), 1, "lost the line of libmodel.so"),
        (rewrite(checksums.FILE, lambda data: data.replace(b"format 1", b"format 2")), 2, "upgrade opcarve"),
        (shutil.rmtree, 2, "does not exist"),
    ],
)
def test_what_the_command_says(folder, cli, change, code, message):
    change(folder)
    done = cli("verify", folder)
    assert done.returncode == code and message in (done.stderr if code == 2 else done.stdout)


def test_whole_files_that_answer_otherwise_fail(folder):
    """Changed weights stand for a machine that computes wrongly."""
    weights = np.memmap(folder / "model.weights", np.float32, offset=64)
    weights *= 1.01
    checksum = struct.pack("<Q", zlib.crc32(weights))
    del weights
    rewrite("model.weights", lambda data: data[:24] + checksum + data[32:])(folder)
    rewrite_checksums(folder)
    result = opcarve.verify(folder)
    assert result.ok is False and "is wrong on stored call 1" in result.problems[0] and "CPU" in result.remedy


def test_the_stored_answers_hold_state_and_written_inputs(folder):
    first, *later = answers.read_answers(folder)
    unwritten = dataclasses.replace(
        first, inputs=first.inputs | {"seen": dataclasses.replace(first.inputs["seen"], seed=9)}
    )
    for calls, wrong in [(later, "read.scaled"), ([unwritten], "push.seen")]:
        answers.write_answers(folder, calls)
        rewrite_checksums(folder)
        assert opcarve.verify(folder).problems[0].startswith(wrong)


def test_a_build_for_another_machine_has_only_its_files_checked(folder):
    edit_manifest(folder, lambda _: {"target": "wasm32"})
    rewrite_checksums(folder)
    result = opcarve.verify(folder)
    assert (result.ok, result.samples) == (True, 0) and "the build is for wasm32" in result.unchecked[0]


def test_a_build_without_checksums_is_opened_and_called_unverified(folder, cli):
    later = [checksums.FILE, answers.FILE]
    for name in later:
        (folder / name).unlink()
    edit_manifest(folder, lambda manifest: {"files": [name for name in manifest["files"] if name not in later]})
    done = cli("verify", folder)
    assert done.returncode == 0 and "is unverified" in done.stdout and opcarve.verify(folder).ok is None
    rewrite("model.weights", lambda data: data[:-1])(folder)
    assert "truncated" in opcarve.verify(folder).problems[0]


def test_seeded_inputs_are_the_same_in_every_release():
    """Stored answers rest on these values."""
    seeded = SeededInput(dtype="float32", shape=(2, 2), seed=1, low=1, high=8, divisor=8, diagonal=2)
    assert seeded.array().tolist() == [[3.0, 0.875], [0.75, 2.375]]


def test_a_model_that_refuses_ordinary_noise_still_stores_calls(tmp_path):
    model = Fn(lambda covariance, steps: torch.linalg.cholesky(covariance) + torch.arange(1.0, 2.0)[steps])
    opcarve.build(model, (torch.eye(6), torch.zeros(6, dtype=torch.long)), out=tmp_path)
    result = opcarve.verify(tmp_path)
    assert (result.ok, result.samples) == (True, 2)


def test_a_loop_that_would_not_end_on_seeded_inputs_is_said_to_be_unchecked(tmp_path):
    model = Fn(lambda n: torch.while_loop(lambda n: n != 2, lambda n: (n - 1,), (n,))[0])
    opcarve.build(model, (torch.tensor(5),), out=tmp_path)
    result = opcarve.verify(tmp_path)
    assert (result.ok, result.samples) == (True, 0) and "stores no calls" in result.unchecked[0]


def test_holes_that_nobody_accepted_fail_verify_and_package(folder, cli, tmp_path):
    """Earlier releases built such ranges without being asked."""
    edit_manifest(folder, lambda _: {"holes": ["push.x:0=3"], "cpu_was_given": True})
    rewrite_checksums(folder)
    for command, code in [(["verify"], 1), (["package", "--format", "wheel", "-o", tmp_path / "dist"], 2)]:
        done = cli(*command, folder)
        assert done.returncode == code and "push.x:0=3" in done.stdout + done.stderr
        assert cli(*command, folder, "--allow-holes").returncode == 0
