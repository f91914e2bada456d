"""Drafts lie beside a build's destination, where other processes and other releases see them."""

import pytest
from filelock import FileLock, Timeout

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
