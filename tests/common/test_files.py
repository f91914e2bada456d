"""Locks, scratch folders and atomic writes."""

import pytest

from opcarve.common.files import locked, replacing, scratch_folder


def test_a_folders_lock_has_one_holder_and_leaves_no_file(tmp_path):
    with locked(tmp_path) as first, locked(tmp_path, wait=False) as second:
        assert (first, second) == (True, False)
    with locked(tmp_path, wait=False) as third:
        assert third and not list(tmp_path.iterdir())


def test_only_a_scratch_folder_that_nothing_holds_is_removed(tmp_path):
    (tmp_path / ".opcarve-scratch-killed").mkdir()
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())


def test_an_interrupted_write_leaves_the_earlier_file_alone(tmp_path):
    path = tmp_path / "result.txt"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"
