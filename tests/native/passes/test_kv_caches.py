"""State that is written in part, and attention over a KV cache."""

import math

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.nn.functional import scaled_dot_product_attention

from native.harness import assert_each_matches_eager, assert_equal, built, kinds
from opcarve.native.ir.steps import Attention
from opcarve.native.passes.pipeline import watching
from opcarve.native.toolchain.cpus import runnable_cpus


class Writer(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("cache", randn(3, 500, 40))

    def forward(self, rows, at):
        before = self.write(self.cache, rows, at)
        return self.cache[1, :12].sum(0), before


def slices(cache, rows, _):
    cache[1, 3:7] = rows


def layers(cache, rows, _):
    for layer in range(3):
        cache[layer][2:10:2] = rows + cache[layer - 1, 2]


def added(cache, rows, _):
    cache[:, 5:9] += rows


def indexed(cache, rows, at):
    cache[1][at] = rows
    cache[2].index_add_(0, at, rows)


def one_row(cache, rows, _):
    cache[1, -495] = rows[0]


def shifted(cache, rows, _):
    cache[1, 1:9] = cache[1, 0:8].clone()


def swapped(cache, rows, _):
    old = cache[1, 3:7].clone()
    cache[1, 3:7] = rows
    return old * cache[1, 3:7]


def run_writers(writes):
    models = nn.ModuleList(map(Writer, writes))

    class All(nn.Module):
        def __init__(self):
            super().__init__()
            self.models = models

        def forward(self, rows, at):
            return [model(rows, at) for model in self.models]

    network = built(All(), randn(4, 40), torch.tensor([1, 5, 7, 499]))
    for at in ([0, 1, 2, 3], [11, 3, 8, 400], [4, 5, 6, 7]):
        inputs = randn(4, 40), torch.tensor(at)
        actual, expected = network(*inputs), All()(*inputs)
        assert_equal([total for total, _ in actual], [total for total, _ in expected])
        assert_equal([old for _, old in actual if old is not None], [old for _, old in expected if old is not None])
    return network


def test_a_write_to_part_of_the_state_does_not_copy_it():
    network = run_writers([slices, added, indexed, one_row])
    assert network.manifest["arena_bytes"] < 500 * 40


def test_a_write_that_meets_a_read_of_the_old_contents_is_still_right():
    run_writers([shifted, swapped, layers])


class Cached(nn.Module):
    """Cached spells attention as transformers does: repeated heads, a widened KV cache, and a mask on positions."""

    def __init__(self, dtype, window, depth):
        super().__init__()
        self.window = window
        self.register_buffer("keys", randn(1, 2, 800, depth).to(dtype))
        self.register_buffer("values", randn(1, 2, 800, depth).to(dtype))

    def forward(self, query, new, positions):
        past = positions.shape[0] - 1
        length = past + query.shape[2]
        self.keys[:, :, past:length] = new
        self.values[:, :, past:length] = -new
        keys, values = (
            cache[:, :, :length].float()[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)
            for cache in (self.keys, self.values)
        )
        distance = torch.arange(length) - (torch.arange(query.shape[2]) + past)[:, None]
        mask = (distance <= 0) & (distance > -self.window) if self.window else distance <= 0
        return scaled_dot_product_attention(query, keys, values, mask)


@pytest.mark.parametrize(
    ("dtype", "window", "depth", "cpu"),
    [(torch.float32, None, 64, runnable_cpus()[-1]), (torch.float16, 70, 84, runnable_cpus()[-1])]
    + [pytest.param(torch.float16, 70, 84, cpu, marks=pytest.mark.sweep) for cpu in runnable_cpus()[1:-1]],
)
def test_attention_reads_a_kv_cache_where_it_lies(dtype, window, depth, cpu):
    def inputs(rows, past):
        return randn(1, 6, rows, depth), randn(1, 2, rows, depth), torch.zeros(past + 1, dtype=torch.bool)

    model, steps = Cached(dtype, window, depth), []
    dynamic = {"query:2": (1, 64), "new:2": (1, 64), "positions:0": (1, 700)}
    with watching(lambda _, program: steps.extend(step for step in program.steps if isinstance(step, Attention))):
        network = built(model, *inputs(5, 9), dynamic=dynamic, cpu=cpu)
    assert (steps[-1].mask, steps[-1].key.shape[1], steps[-1].key.dtype) == (None, 2, dtype)
    assert steps[-1].adjacent_rows and (steps[-1].earliest is None) == (window is None)
    assert kinds(network) == ["pointwise", "pointwise", "attention"]

    alone = built(model, *inputs(5, 9), dynamic=dynamic, cpu=cpu, threads=1) if window is None else None
    for rows, past in [(1, 0), (64, 0), (1, 64), (2, 65), (25, 69), (1, 85), (1, 255), (49, 300), (1, 699), (64, 699)]:
        given = inputs(rows, past)
        actual = network(*given)
        assert_equal(actual, model(*given))
        assert alone is None or np.array_equal(alone(*given), actual)


def test_masks_of_any_band_match_eager():
    def banded(condition, bias=False):
        def attend(query, key, value, extra):
            row, column = torch.arange(query.shape[-2])[:, None], torch.arange(key.shape[-2])
            mask = condition(row, column)
            return scaled_dot_product_attention(
                query, key, value, torch.where(mask, extra, -math.inf) if bias else mask & (extra > -1)
            )

        return attend

    class Banded(nn.Module):
        def forward(self, query, key, value, extra):
            return [
                banded(lambda row, column: column < row - 20)(query, key, value, extra),
                banded(lambda row, column: column >= row + 40, bias=True)(query, key, value, extra),
                banded(lambda row, column: (column <= row + 3) & (row + 30 < column))(query, key, value, extra),
                banded(lambda row, column: (2 * column <= row) & (column <= row + 9), True)(query, key, value, extra),
            ]

    def inputs(rows, keys):
        return randn(2, rows, 8), randn(1, keys, 8), randn(1, keys, 24), randn(rows, keys)

    sizes = dict.fromkeys(["query:1", "key:1", "value:1", "extra:0", "extra:1"], (1, 300))
    network = built(Banded(), *inputs(7, 9), dynamic=sizes)
    for rows, keys in [(1, 1), (1, 30), (1, 300), (70, 50), (30, 290), (100, 17)]:
        given = inputs(rows, keys)
        assert_equal(network(*given), Banded()(*given))


def test_a_single_query_over_many_keys_keeps_nan_and_empty_rows():
    query, key, value = randn(1, 4, 1, 16), randn(1, 4, 400, 16), randn(1, 4, 400, 16)
    key[0, 0, 390, 0] = math.nan
    mask = torch.ones(1, 4, 1, 400, dtype=torch.bool)
    mask[0, 1], mask[0, 2, :, :250] = False, False
    assert_each_matches_eager([(scaled_dot_product_attention, query * 9, key, value, mask)])


@pytest.mark.parametrize(
    "cpu", [runnable_cpus()[-1], *(pytest.param(cpu, marks=pytest.mark.sweep) for cpu in runnable_cpus()[1:-1])]
)
def test_vectors_round_to_float16_as_eager_does(cpu):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).float()
    ties = (halves[:-1] + halves[1:]) / 2
    x = torch.cat([halves, ties, ties.nextafter(halves[1:]), ties.nextafter(halves[:-1]), torch.tensor([65520, 1e30])])
    stored, widened = built(lambda x: (x.half(), x.half().float() * 2), randn(len(x)), cpu=cpu)(x)
    np.testing.assert_array_equal(stored, x.half())
    np.testing.assert_array_equal(widened, x.half().float() * 2)
