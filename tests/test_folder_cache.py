import multiprocessing
import os

import pytest

from opcarve.folder_cache import open_cached


@pytest.fixture(autouse=True)
def pieces(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCARVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "v1" / "pieces"


def fetch(key, content=b"first"):
    return open_cached(key, lambda to: (to / "code").write_bytes(content), lambda at: (at / "code").read_bytes())


@pytest.mark.parametrize("name", ["code", "entry.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_bytes(b"First")])
def test_an_entry_is_reused_until_it_is_damaged(pieces, name, damage):
    assert [fetch("key"), fetch("key", b"second")] == [b"first", b"first"]
    damage(pieces / "key" / name)
    assert [fetch("key", b"third"), fetch("key", b"fourth")] == [b"third", b"third"]


def test_the_bound_holds_under_concurrent_processes(pieces, monkeypatch):
    monkeypatch.setenv("OPCARVE_CACHE_MAX_BYTES", str(2 * 8192))
    jobs = [(f"key{n % 5}", bytes([n % 5]) * 100) for n in range(200)]
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert pool.starmap(fetch, jobs) == [content for _, content in jobs]
    fetch("last")
    assert 1 <= len(list(pieces.iterdir())) <= 2


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert [fetch("key"), fetch("key", b"second")] == [b"first", b"second"]
