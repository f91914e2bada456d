"""The cache of JSON values: damage, eviction and concurrent processes."""

import multiprocessing
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opcarve.common.cache import Cache, digest

JSON = st.recursive(
    st.integers() | st.text() | st.booleans(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCARVE_CACHE_DIR", str(tmp_path))
    return tmp_path


@given(JSON)
def test_a_value_comes_back_as_it_went_in(value):
    Cache("roundtrip").put(digest(value), value)
    assert Cache("roundtrip").get(digest(value)) == value


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-3], lambda text: text.replace("41", "42"), lambda _: "7", lambda _: ""]
)
def test_a_damaged_entry_is_a_miss(cache_root, damage):
    cache = Cache("test")
    cache.put("key", {"answer": 41})
    path = cache.folder / "key"
    path.write_text(damage(path.read_text()))
    assert cache.get("key") is None


def test_the_least_recently_used_go_first(cache_root):
    cache = Cache("test", max_bytes=3 * 4096)
    for age, key in enumerate("abc"):
        cache.put(key, key)
        os.utime(cache.folder / key, (age, age))
    assert cache.get("a") == "a"
    cache.put("d", "d")
    assert sorted(entry.path.name for entry in cache.entries()) == ["a", "c", "d"]
    cache.clear()
    assert list(cache.entries()) == []


def test_an_unusable_folder_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPCARVE_CACHE_DIR", str(tmp_path / "file"))
    Cache("test").put("key", 1)
    assert Cache("test").get("key") is None


def _rewrite_and_read(number):
    cache = Cache("test")
    for _ in range(100):
        cache.put("shared", [number] * 2000)
        value = cache.get("shared")
        if value is None or len(value) != 2000 or len(set(value)) != 1:
            return False
    return True


def test_concurrent_processes_never_see_a_part_of_an_entry(cache_root):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        assert all(pool.map(_rewrite_and_read, range(4)))
    assert [entry.path.name for entry in Cache("test").entries()] == ["shared"]
