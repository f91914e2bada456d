from collections import Counter
from itertools import pairwise

import pytest

from opcarve.benchmarking.rounds import round_order


@pytest.mark.parametrize("count", range(1, 7))
def test_every_runtime_takes_every_place_and_follows_every_other_equally(count):
    rows = [round_order(range(count), number) for number in range(2 * count)]
    assert all(sorted(row) == list(range(count)) for row in rows)
    places = Counter(pair for row in rows for pair in enumerate(row))
    neighbours = Counter(pair for row in rows for pair in pairwise(row))
    assert list(places.values()) == [2] * count**2
    assert list(neighbours.values()) == [2] * (count * (count - 1))
