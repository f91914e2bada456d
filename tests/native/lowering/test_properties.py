"""Random graphs against eager, with one batch of them for each ISA level in turn."""

import os

import pytest

from native.harness import assert_each_matches_eager
from native.kernels.driver_cases import CPUS
from native.lowering.random_graphs import random_graph

BATCHES = int(os.environ.get("GRAPH_BATCHES", "3"))
BATCH_SIZE = 20 if "GRAPH_BATCHES" in os.environ else 6
"""`make graphs` runs many more batches, and larger ones."""


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_graphs_match_eager(batch):
    cases = [random_graph(seed) for seed in range(batch * BATCH_SIZE, (batch + 1) * BATCH_SIZE)]
    assert_each_matches_eager(cases, cpu=CPUS[batch % len(CPUS)], atol=2e-5)
