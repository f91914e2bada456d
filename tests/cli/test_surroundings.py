"""These tests give the commands odd paths, unwritable outputs, signals, closed pipes and poor terminals."""

import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import OrderedDict
from functools import partial
from pathlib import Path

import pytest
import torch

import opcarve
import processes
from cases import tiny
from cli import surroundings
from opcarve.cli.app import app
from processes import Process

WRITERS = {
    "build": ("build", "net.pt2", "-o", "{}/built"),
    "run": ("run", "net.pt2", "--handlers", "aten", "--output", "{}/result.npz"),
    "run a build": ("run", "built", "--output", "{}/result.npz"),
    "check": ("check", "net.pt2", "-t", "core-aten", "--fix", "{}/fixed.pt2"),
    "select": ("select", "net.pt2", "--for", "pytorch", "-o", "{}/list.yaml"),
    "metrics": ("metrics", "net.pt2", "-o", "{}/metrics.json"),
    "ops": ("ops", "net.pt2", "-o", "{}/page.html"),
}
PRINTERS = {
    "json": ("cache", "--json"),
    "cache": ("cache",),
    "ops": ("ops", "net.pt2"),
    "csv": ("ops", "net.pt2", "--format", "csv"),
    "run": ("run", "built"),
    "check": ("check", "net.pt2", "-t", "native"),
    "explain": ("explain", "aten.relu.default", "--no-targets"),
    "diff": ("diff", "a.txt", "b.txt"),
}


def for_commands(commands):
    return pytest.mark.parametrize("arguments", commands.values(), ids=commands)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Return the folder in which the commands run, with a model, its build and two operator lists."""
    folder = tmp_path_factory.mktemp("home") / "my modèles 模型"
    folder.mkdir()
    torch.export.save(torch.export.export(*tiny.model()), folder / "net.pt2")
    opcarve.build(folder / "net.pt2", out=folder / "built")
    (folder / "a.txt").write_text("aten::relu\n")
    (folder / "b.txt").write_text("aten::linear\n")
    return folder


@pytest.fixture
def start(home):
    """Return a function that starts a command in a process of its own, after the step `first`."""

    def started(*arguments, first=None, **environment):
        steps = [first] if first else []
        return Process(*steps, partial(processes.opcarve, *arguments), cwd=home, **environment)

    return started


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_ends(done, code, message):
    """Assert that a command ended with this exit code, one message of ours, and no traceback."""
    assert "Traceback" not in done.stderr
    assert done.returncode == code, done.stderr
    last = done.stderr.splitlines()[-1]
    assert last.startswith("opcarve: ") and message in last


@for_commands(WRITERS)
def test_an_output_goes_anywhere_and_stays_whole_when_the_next_cannot_be_written(start, tmp_path, arguments):
    folder = tmp_path / "-my résultats; $HOME 'é' \udcff"
    arguments = [argument.format(folder) for argument in arguments]
    done = start(*arguments, "--json").wait()
    assert done.returncode == 0 and "ERROR" not in done.stderr, done.stderr
    assert json.loads(done.stdout)["format"] == 1
    earlier = contents(folder)
    assert {path.parts[0] for path in earlier} == {Path(arguments[-1]).name}

    assert_ends(start(*arguments, first=surroundings.full_disk).wait(), 2, "File too large")
    assert contents(folder) == earlier

    folder.chmod(0o555)
    assert_ends(start(*arguments, first=surroundings.no_privileges).wait(), 2, "cannot write")
    assert contents(folder) == earlier


@pytest.mark.parametrize("name", ["~$net.pt2", "n" * 300 + ".pt2", "net.pt2/inside.pt2"], ids=["tilde", "long", "file"])
def test_a_path_that_the_system_refuses_is_bad_input(cli, home, monkeypatch, name):
    monkeypatch.chdir(home)
    for arguments in (
        ("build", name, "-o", "never"),
        ("build", f"{name}.py:model", "-o", "never"),
        ("check", name, "-t", "native"),
        ("check", "net.pt2", "-t", f"snapshot:{name}"),
        ("diff", name, name),
        ("explain", "relu", "--load-library", name),
        ("metrics", "net.pt2", "--baseline", name),
        ("ops", name),
        ("run", name),
        ("run", "built", "--input", name),
        ("select", name, "--for", "pytorch"),
    ):
        assert_ends(cli(*arguments), 2, name[:20])


def test_a_tilde_in_an_output_is_the_home_folder_and_a_file_keeps_its_mode(cli, home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "result.npz").touch(0o600)
    assert cli("run", home / "built", "--output=~/result.npz").returncode == 0
    status = (tmp_path / "result.npz").stat()
    assert status.st_size > 0 and status.st_mode & 0o777 == 0o600


@for_commands({**PRINTERS, "help": ("--help",)})
def test_a_closed_pipe_is_quiet_and_a_full_stdout_is_named(start, arguments):
    done = start(*arguments, first=surroundings.closed_pipe).wait()
    assert done.returncode == 141 and "pipe" not in done.stderr.lower()
    assert_ends(start(*arguments, first=surroundings.full_stdout).wait(), 2, "No space left")


def test_streams_that_are_closed_from_the_start(home):
    command = ["bash", "-c", '"$0" -m opcarve run "$1" <&- >&- 2>&-', sys.executable]
    assert [subprocess.run([*command, folder], cwd=home).returncode for folder in ("built", ".")] == [0, 2]


def test_a_locale_without_the_letters_escapes_them(home):
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [sys.executable, "-m", "opcarve", "run", home / "built"], env=environment, capture_output=True
    )
    assert done.returncode == 0 and rb"my mod\xe8les \u6a21\u578b" in done.stdout


@for_commands(PRINTERS)
def test_a_narrow_terminal_without_colour_loses_nothing(start, arguments):
    piped = start(*arguments).wait()
    with surroundings.Terminal() as terminal:
        done = start(*arguments, first=terminal.attach, NO_COLOR="1", TERM="xterm-256color", COLUMNS="30").wait()
        shown = terminal.read()
    assert done.returncode == piped.returncode == 0
    assert surroundings.colours(shown) == []
    assert surroundings.letters(shown) == surroundings.letters(piped.stdout)


def test_hostile_module_names_stay_text_in_csv(cli, tmp_path):
    names = ["=1+1", "*/ int x;", "</script><b>", "a,b"]
    model = torch.nn.Sequential(OrderedDict((name, torch.nn.Linear(2, 2)) for name in names))
    torch.export.save(torch.export.export(model, (torch.ones(2),)), tmp_path / "net.pt2")
    _, row = csv.reader(cli("ops", tmp_path / "net.pt2", "--format", "csv").stdout.splitlines())
    assert len(row) == 4 and not any(cell.startswith("=") for cell in row)
    assert [name for name in names if f"({name})" not in row[-1]] == []


def test_every_command_answers_help(cli):
    for command in app.registered_commands:
        done = cli(command.name, "--help")
        assert done.returncode == 0 and "--json" in done.stdout


def wait_for(condition):
    deadline = time.monotonic() + processes.TIME_LIMIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def held_build(start, tmp_path):
    """Return a function that starts a build whose compiler waits until the file `go` appears."""
    compiler = tmp_path / "held-cc"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *_kernels.c*) touch {tmp_path}/$WHO; '
        f'until [ -e {tmp_path}/go ]; do sleep 0.05; done;; esac\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)

    def started(out, name="model"):
        process = start("build", "net.pt2", "-o", out, "--name", name, CC=str(compiler), WHO=name)
        wait_for(lambda: (tmp_path / name).exists() or not process.running())
        return process

    yield started
    (tmp_path / "go").touch()


@pytest.mark.parametrize(("number", "message"), [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "terminated")])
def test_a_build_that_is_stopped_leaves_the_earlier_one_and_no_draft(home, tmp_path, held_build, number, message):
    out = shutil.copytree(home / "built", tmp_path / "out/built")
    earlier = contents(out.parent)
    process = held_build(out)
    os.killpg(process.pid, number)
    assert_ends(process.wait(), 128 + number, message)
    assert contents(out.parent) == earlier


def test_after_a_kill_two_builds_into_one_folder_leave_one_whole_build(home, tmp_path, held_build):
    out = shutil.copytree(home / "built", tmp_path / "out/built")
    earlier = contents(out)
    killed = held_build(out)
    os.killpg(killed.pid, signal.SIGKILL)
    assert killed.wait().returncode == -signal.SIGKILL
    assert contents(out) == earlier

    rivals = [held_build(out, name) for name in ("first", "second")]
    (tmp_path / "go").touch()
    assert [rival.wait().returncode for rival in rivals] == [0, 0]
    assert list(out.parent.iterdir()) == [out]
    with opcarve.load(out) as network:
        assert {str(path) for path, data in contents(out).items() if data} == set(network.manifest["files"])
        assert network(*tiny.model()[1]).shape == (2, 300)


def test_a_worker_does_not_outlive_a_killed_command(tmp_path):
    marker = tmp_path / "worker"
    process = Process(partial(surroundings.stop_a_worker, marker))
    wait_for(lambda: marker.exists() or not process.running())
    worker = int(marker.read_text())
    os.kill(process.pid, signal.SIGKILL)
    assert process.wait().returncode == -signal.SIGKILL
    wait_for(lambda: surroundings.has_ended(worker))


def test_hugging_face_without_a_network_uses_its_cache_or_says_so(start, tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1, "image_size": 16}
    cached, commit = tmp_path / "models--cached--model", "1" * 40
    ViTModel(ViTConfig(**sizes)).save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        offline = {"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        started = [start("check", f"hf:{name}/model", "-t", "native", **offline) for name in ("absent", "cached")]
        absent, present = (process.wait() for process in started)
    assert_ends(absent, 2, "absent/model is not in Hugging Face's cache, and the hub cannot be reached")
    assert present.returncode == 0 and "Could not reach the Hub" in present.stderr
    assert "Retrying" not in absent.stderr + present.stderr  # The hub's client would back off for 23 s at a time.
