"""Drafts beside a build's destination, which other processes and other releases share."""

import fcntl

import pytest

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


def test_a_live_draft_holds_its_lock_file(tmp_path):
    with installing(tmp_path / "out") as draft, (draft.parent / "lock").open() as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
