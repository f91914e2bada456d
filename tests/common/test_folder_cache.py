"""The cache of folders: damage, eviction, full disks and killed processes."""

import multiprocessing
import os
import resource
import signal
import subprocess

import pytest

from opcarve.common.folder_cache import open_cached


@pytest.fixture(autouse=True)
def section(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCARVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "v1" / "pieces"


def read_code(folder):
    return (folder / "code").read_bytes()


def fetch(key, content=b"first"):
    """Return what the cache holds under the key, storing `content` there if it holds nothing."""
    return open_cached(key, lambda folder: (folder / "code").write_bytes(content), read_code)


def exit_code_of(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("name", ["code", "entry.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_bytes(b"First")])
def test_an_entry_is_reused_until_it_is_damaged(section, name, damage):
    assert [fetch("key"), fetch("key", b"second")] == [b"first", b"first"]
    damage(section / "key" / name)
    assert [fetch("key", b"third"), fetch("key", b"fourth")] == [b"third", b"third"]


def test_the_bound_holds_under_concurrent_processes(section, monkeypatch):
    monkeypatch.setenv("OPCARVE_CACHE_MAX_BYTES", str(2 * 8192))
    jobs = [(f"key{n % 5}", bytes([n % 5]) * 100) for n in range(200)]
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert pool.starmap(fetch, jobs) == [content for _, content in jobs]
    fetch("last")
    assert 1 <= len(list(section.iterdir())) <= 2


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert [fetch("key"), fetch("key", b"second")] == [b"first", b"second"]


def test_a_full_cache_only_costs_time(section):
    """A limit on the size of files, for as long as the work is in the cache, refuses writes as a full disk does."""

    def fill(folder):
        if folder.is_relative_to(section):
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        subprocess.run(["sh", "-c", "echo first > code"], cwd=folder, check=True)

    def work():
        assert open_cached("key", fill, read_code) == b"first\n"

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert exit_code_of(work) == 0


def test_another_failure_is_raised_without_a_second_try():
    tries = []
    with pytest.raises(FileNotFoundError):
        open_cached("key", tries.append, read_code)
    assert len(tries) == 1


def test_what_a_kill_leaves_is_removed_and_living_work_is_not(section):
    def killed(folder):
        (folder / "code").write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)

    def beside_another(folder):
        (folder / "code").write_bytes(b"mine")
        assert exit_code_of(lambda: fetch("other")) == 0

    assert exit_code_of(lambda: open_cached("key", killed, print)) == -signal.SIGKILL
    assert len(list(section.iterdir())) == 1
    assert open_cached("key", beside_another, read_code) == b"mine"
    assert sorted(path.name for path in section.iterdir()) == ["key", "other"]
