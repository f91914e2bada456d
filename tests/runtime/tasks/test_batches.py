"""Sorting texts into batches. The tests of the tasks hold the batches' results against their references."""

from hypothesis import given
from hypothesis import strategies as st

from opcarve.runtime.tasks import batches


@given(st.lists(st.integers(1, 600), max_size=200), st.integers(0, 20))
def test_batches_hold_each_text_once_and_little_padding(lengths, max_padding):
    planned = list(batches.plan_batches(lengths, 64, max_padding))
    assert sorted(index for batch in planned for index in batch) == list(range(len(lengths)))
    for batch in planned:
        assert len(batch) <= 64 and 0 <= sum(lengths[batch[0]] - lengths[index] for index in batch) <= max_padding
