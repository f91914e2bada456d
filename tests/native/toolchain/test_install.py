"""Drafts lie beside a build's destination, where other processes and other releases see them."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from opcarve.native.toolchain import install
from opcarve.native.toolchain.install import installing


def test_a_draft_is_removed_only_once_nothing_holds_its_lock_file(tmp_path):
    theirs = tmp_path / ".opcarve-draft-theirs"
    (theirs / "build").mkdir(parents=True)
    with FileLock(theirs / "lock"), installing(tmp_path / "first"):
        assert theirs.exists()
    (theirs / "lock").touch()  # A killed build leaves its lock file, which some releases of filelock remove.
    with installing(tmp_path / "second"):
        assert not theirs.exists()


def test_a_live_draft_holds_its_lock_file(tmp_path):
    with installing(tmp_path / "out") as draft, pytest.raises(Timeout):
        FileLock(draft.parent / "lock").acquire(blocking=False)


def install_build(target, version):
    with installing(target) as draft:
        files = ["manifest.json", "model.weights"]
        manifest = {"kind": "opcarve-build", "format": 1, "name": "model", "files": files}
        (draft / "manifest.json").write_text(json.dumps(manifest))
        (draft / "model.weights").write_text(version)


@pytest.mark.parametrize("exchanges", [True, False])
def test_a_kill_at_any_step_leaves_a_whole_build_and_no_lasting_draft(tmp_path, monkeypatch, exchanges):
    if not exchanges:
        monkeypatch.setattr(install, "_RENAME_EXCHANGE", -1)  # The system refuses these flags.
    monkeypatch.setattr(install, "_MAX_SECONDS_TO_LOCK", 0)

    def install_until(target, steps):
        def counted(function):
            def call(*args, **kwargs):
                nonlocal steps
                if (steps := steps - 1) < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return call

        for name in ("mkdir", "replace", "unlink", "rmdir", "link"):
            setattr(os, name, counted(getattr(os, name)))
        Path.touch = counted(Path.touch)
        install_build(target, "new")

    versions = []
    for steps in range(100):
        target = tmp_path / str(steps) / "out"
        install_build(target, "old")
        (target / "notes.txt").write_text("mine")
        child = multiprocessing.get_context("fork").Process(target=install_until, args=(target, steps))
        child.start()
        child.join()
        assert target.exists() or not exchanges
        install_build(target.with_name("next"), "other")
        assert sorted(path.name for path in target.parent.iterdir()) == ["next", "out"]
        assert (target / "notes.txt").read_text() == "mine" and (target / "manifest.json").exists()
        versions.append((target / "model.weights").read_text())
        if child.exitcode == 0:
            break
    assert versions == sorted(versions, reverse=True) and versions.count("old") > 3 and versions.count("new") > 3
