"""Drafts beside a build's destination, which other processes and other releases share."""

import fcntl

import pytest

from opcarve.common.files import scratch_folder
from opcarve.native.toolchain.install import installing


def test_a_draft_is_removed_only_once_nothing_holds_its_lock_file(tmp_path):
    theirs = tmp_path / ".opcarve-draft-theirs"
    (theirs / "build").mkdir(parents=True)
    with (theirs / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with installing(tmp_path / "first"):
            assert theirs.exists()
    with installing(tmp_path / "second"):
        assert not theirs.exists()


def test_only_a_scratch_folder_that_nothing_holds_is_cleared(tmp_path):
    (abandoned := tmp_path / ".opcarve-scratch-killed").mkdir()
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second} and not abandoned.exists()
    assert not list(tmp_path.iterdir())


def test_a_live_draft_holds_its_lock_file(tmp_path):
    with installing(tmp_path / "out") as draft, (draft.parent / "lock").open() as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
