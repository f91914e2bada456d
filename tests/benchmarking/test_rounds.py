from collections import Counter
from itertools import pairwise

import pytest

from opcarve.benchmarking.rounds import round_order


@pytest.mark.parametrize("count", range(1, 7))
def test_every_runtime_takes_every_position_and_follows_every_other_equally(count):
    rows = [round_order(range(count), number) for number in range(2 * count)]
    assert all(sorted(row) == list(range(count)) for row in rows)
    positions = Counter(pair for row in rows for pair in enumerate(row))
    neighbours = Counter(pair for row in rows for pair in pairwise(row))
    assert list(positions.values()) == [2] * count**2
    assert list(neighbours.values()) == [2] * (count * (count - 1))


def test_a_round_is_empty_once_every_runtime_has_failed():
    assert round_order([], 3) == []
