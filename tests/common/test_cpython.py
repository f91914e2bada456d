"""The adjustments to the interpreter change no result, and leave nothing behind."""

import gc
import resource
import weakref

import pytest

from opcarve.common.cpython import in_one_stack_chunk, without_full_collections


def test_thresholds_come_back_after_an_error_and_after_blocks_that_overlap():
    before = gc.get_threshold()
    with pytest.raises(KeyError), without_full_collections():
        assert gc.get_threshold() != before
        raise KeyError
    first, second = without_full_collections(), without_full_collections()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == before


def test_young_cycles_are_still_freed():
    class Cycle:
        def __init__(self):
            self.itself = self

    with without_full_collections():
        first = weakref.ref(Cycle())
        for _ in range(100_000):
            Cycle()
        assert first() is None


def test_deep_calls_map_no_memory():
    def descend(depth):
        return depth and 1 + descend(depth - 1)

    @in_one_stack_chunk
    def faults(*, rounds):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        assert all(descend(500) == 500 for _ in range(rounds))
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    assert faults(rounds=1000) < 1000  # In chunks of 16 KiB, every round has several.
