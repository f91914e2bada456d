"""Tests the registry of handlers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from opcarve import InputError, Verdict
from opcarve.operators.plan import Registry


def handler(name, **neighbours):
    return SimpleNamespace(name=name, accepts=lambda call, options: Verdict("supported"), **neighbours)


def test_handlers_keep_their_chosen_places():
    registry = Registry(lambda: [handler("a"), handler("d"), handler("b", after="a")])
    registry.register(handler("c"), before="d")
    registry.register(handler("e"))
    assert [registered.name for registered in registry.handlers()] == list("abcde")


def test_a_duplicate_name_is_refused():
    with pytest.raises(InputError, match="'a' is already registered"):
        Registry(lambda: [handler("a")]).register(handler("a"))


def test_first_use_from_eight_threads_fills_once():
    fills, gate = [], threading.Barrier(8)

    def fill():
        fills.append(None)
        yield handler("a")
        time.sleep(0.05)  # The other threads arrive while it is half full.
        yield handler("b")

    def use(_):
        gate.wait()
        return [registered.name for registered in registry.handlers()]

    registry = Registry(fill)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(use, range(8))) == [["a", "b"]] * 8
    assert len(fills) == 1
