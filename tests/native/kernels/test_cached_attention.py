"""The operators of the paged KV cache, and their kernel, against eager at their edges."""

import functools
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from native.csrc.sanitized import assert_clean, compile_sanitized, run_sanitized
from native.harness import assert_equal, copies_of_pools
from native.kernels.driver_cases import CPUS
from opcarve.errors import InputError
from opcarve.native.lowering.paged_cache import PAGE_SLACK, PAGE_TOKENS, layer_of


class Layer(NamedTuple):
    kv_heads: int
    group: int
    key_size: int
    value_size: int
    is_float16: bool = False
    has_bias: bool = False
    softcap: float = 0.0
    has_sinks: bool = False
    has_slopes: bool = False

    @property
    def elements(self):
        return self.kv_heads * (self.key_size + self.value_size) * PAGE_TOKENS


LAYERS = (
    Layer(2, 1, 192, 128, has_slopes=True),
    Layer(1, 3, 80, 80, is_float16=True, has_bias=True),
    Layer(3, 5, 8, 8, softcap=1.5, has_sinks=True),
    Layer(1, 8, 21, 70, is_float16=True, has_bias=True, softcap=3.0, has_sinks=True, has_slopes=True),
    Layer(1, 71, 8, 8, is_float16=True),
)
OFFSETS = [
    sum(other.elements for other in LAYERS[:number] if other.is_float16 == layer.is_float16)
    for number, layer in enumerate(LAYERS)
]
PAGES = 24
"""The tables share all of these but the last, to which the rows are written unless a test says otherwise."""
CAPACITY = 40 * PAGE_TOKENS
BIAS_KEYS = CAPACITY - 30
ROW_INPUTS = ("rows", "bias", "sequences", "firsts", "lasts", "pages", "slots")
DYNAMIC = {f"{name}:0": (1, 70) for name in ROW_INPUTS}


class Layers(nn.Module):
    """Every layer writes its keys and values, and attends. Each takes what it needs of the same rows of numbers."""

    def forward(self, wide_pool, narrow_pool, tables, rows, bias, sequences, firsts, lasts, pages, slots):
        for tensor in (bias, sequences, firsts, lasts, pages, slots):
            torch._check(tensor.shape[0] == rows.shape[0])

        def heads(start, count, size):
            return rows[:, start : start + count * size].unflatten(1, (count, size))

        pools, results = [wide_pool, narrow_pool], []
        for layer, offset in zip(LAYERS, OFFSETS, strict=True):
            key, value = heads(1, layer.kv_heads, layer.key_size), heads(2, layer.kv_heads, layer.value_size)
            pool = torch.ops.opcarve.write_kv(pools[layer.is_float16], key, value, pages, slots, offset, True)
            pools[layer.is_float16] = pool
            query = heads(0, layer.kv_heads * layer.group, layer.key_size) * layer.key_size**-0.5
            steps = torch.linspace(-1, 4, query.shape[1])
            results.append(
                torch.ops.opcarve.cached_attention(
                    *(query, pool, tables, sequences, firsts, lasts, offset, layer.kv_heads, layer.value_size),
                    steps[:, None, None] * bias if layer.has_bias else None,
                    layer.softcap,
                    steps if layer.has_sinks else None,
                    2 ** -(steps + 4) if layer.has_slopes else None,
                )
            )
        wide_pool.copy_(pools[0])
        narrow_pool.copy_(pools[1])
        return results


@functools.cache
def _seeded_cache():
    generator = torch.Generator().manual_seed(0)
    inputs = {}
    for name, dtype in (("wide_pool", torch.float32), ("narrow_pool", torch.float16)):
        elements = sum(layer.elements for layer in LAYERS if layer.is_float16 == (dtype == torch.float16))
        inputs[name] = torch.randn(PAGES, elements + PAGE_SLACK, generator=generator).to(dtype)
    inputs["tables"] = torch.randint(PAGES - 1, (3, CAPACITY // PAGE_TOKENS), generator=generator, dtype=torch.int32)
    return inputs


def inputs_of(spans):
    """Return seeded inputs for rows that each have a sequence, a first key and a last one."""
    inputs, count, generator = cloned(_seeded_cache()), len(spans), torch.Generator().manual_seed(1)
    inputs["rows"] = torch.randn(count, 600, generator=generator)
    inputs["bias"] = torch.randn(count, BIAS_KEYS, generator=generator)
    inputs |= zip(("sequences", "firsts", "lasts"), map(torch.tensor, zip(*spans, strict=True)), strict=True)
    return inputs | {"pages": torch.full((count,), PAGES - 1), "slots": torch.arange(count) * 5 % PAGE_TOKENS}


def chunk(start, count, window=CAPACITY, sequence=0):
    return [(sequence, last + 1 - window, last) for last in range(start, start + count)]


SPANS = {
    **{f"a chunk of {count}": chunk(60, count) for count in (*range(1, 10), 23, 25, 50)},
    "a prefill from the start": chunk(0, 70),
    "a chunk across a segment's end": chunk(250, 13),
    "a window of one key": chunk(254, 5, window=1),
    "a window that is narrower than a tile": chunk(245, 30, window=3),
    "a window that leaves a page": chunk(120, 20, window=64),
    "a window that leaves a segment": chunk(545, 20, window=300),
    "chunked attention": [(1, last // 37 * 37, last) for last in range(250, 270)],
    "rows of one sequence that are far apart": [(0, 0, 3), (0, 600, 700), (0, 255, 256), (0, 1000, 1000)],
    "sequences that take turns": [(row % 3, 0, 97 * row) for row in range(11)],
    "a first key past the last": [(2, 90, 70), (2, -5, 0)],
    "one row in waves": chunk(2000, 1),
    "three rows in several waves": chunk(2302, 3),
    "a window in waves": chunk(2047, 2, window=700),
    "keys past the bias, to the table's end": chunk(CAPACITY - 2, 2),
}
MIXED = chunk(505, 27) + chunk(2300, 3, sequence=1) + chunk(760, 14, window=270, sequence=2) + chunk(0, 1)


def cloned(inputs):
    return {name: tensor.clone() for name, tensor in inputs.items()}


@pytest.fixture(scope="module")
def build_and_copies(tmp_path_factory):
    out = tmp_path_factory.mktemp("cached_attention")
    with copies_of_pools() as copies:
        return opcarve.build(Layers(), kwargs=inputs_of(MIXED), dynamic=DYNAMIC, out=out, cpu=",".join(CPUS)), copies


@pytest.fixture(scope="module")
def build(build_and_copies):
    return build_and_copies[0]


@pytest.fixture(scope="module")
def networks(build):
    return [opcarve.load(build.folder, threads=threads, cpu=cpu) for cpu in CPUS for threads in (1, 3)]


def assert_all_match_eager(networks, inputs):
    written = cloned(inputs)
    expected = Layers()(**written)
    for network in networks:
        given = cloned(inputs)
        assert_equal(network(**given), expected, atol=2e-5)
        for pool in ("wide_pool", "narrow_pool"):
            np.testing.assert_array_equal(given[pool], written[pool])


def test_the_operators_compute_attention_to_what_was_written():
    keys, values, query = torch.randn(3, 150, 2, 8, generator=torch.Generator().manual_seed(0))
    table, positions, zeros = torch.tensor([[2, 0, 1]]), torch.arange(150), torch.zeros(150, dtype=torch.int64)
    places = table[0, positions // PAGE_TOKENS], positions % PAGE_TOKENS
    pool = torch.ops.opcarve.write_kv(torch.zeros(3, 3000), keys, values, *places, 16, True)
    actual = torch.ops.opcarve.cached_attention(
        query, pool, table, zeros, zeros, positions, 16, 2, 8, None, 0.0, None, None
    )
    heads = (tensor.transpose(0, 1) for tensor in (query, keys, values))
    expected = nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=1.0)
    torch.testing.assert_close(actual, expected.transpose(0, 1))


@pytest.mark.parametrize("case", SPANS)
def test_the_kernel_matches_eager(networks, case):
    assert_all_match_eager(networks, inputs_of(SPANS[case]))


@pytest.mark.parametrize("cpu", CPUS)
def test_a_row_has_the_same_bits_in_any_company(build, cpu):
    inputs = inputs_of(MIXED)
    whole = opcarve.load(build.folder, threads=1, cpu=cpu)(**inputs)
    for threads, size in ((1, 1), (2, 1), (3, 2), (2, 3), (3, 5), (2, 7), (3, len(MIXED))):
        network = opcarve.load(build.folder, threads=threads, cpu=cpu)
        for start in range(0, len(MIXED), size):
            part = inputs | {name: inputs[name][start : start + size] for name in ROW_INPUTS}
            for actual, expected in zip(network(**part), whole, strict=True):
                np.testing.assert_array_equal(actual, expected[start : start + size])


def test_rows_see_what_their_own_step_writes_and_a_later_write_prevails(networks):
    inputs = inputs_of(chunk(55, 20) + chunk(74, 1))
    inputs["tables"][0, :2] = torch.tensor([4, 1])
    inputs["pages"] = inputs["tables"][0, inputs["lasts"] // PAGE_TOKENS].long()
    inputs["slots"] = inputs["lasts"] % PAGE_TOKENS
    assert_all_match_eager(networks, inputs)


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_keys_and_values_that_a_row_does_not_see_cannot_spoil_it(networks, poison):
    inputs = inputs_of(chunk(20, 12, window=10))
    poisoned = cloned(inputs)
    page = inputs["tables"][0, 0]
    for layer, offset in zip(LAYERS, OFFSETS, strict=True):
        pool = poisoned["narrow_pool" if layer.is_float16 else "wide_pool"]
        for part in layer_of(pool, offset, layer.kv_heads, layer.key_size, layer.value_size, transposed=True):
            part[page, :13] = part[page, 29:] = poison
    for network in networks:
        for actual, clean in zip(network(**poisoned), network(**inputs), strict=True):
            np.testing.assert_array_equal(actual[2:9], clean[2:9])
            assert not np.isfinite(actual[[0, 1, 9, 10, 11]]).any()


def test_a_bias_of_minus_infinity_hides_a_whole_segment(networks):
    inputs = inputs_of(chunk(600, 2))
    inputs["bias"][:, :520] = -math.inf
    for network in networks:
        hidden, skipped = network(**inputs), network(**inputs | {"firsts": torch.tensor([520, 520])})
        # Only the first head's factor is negative.
        np.testing.assert_allclose(hidden[1][:, 1:], skipped[1][:, 1:], atol=1e-5)


BAD_INDICES = [
    *(("tables", page) for page in (PAGES, -1)),
    *(("pages", page) for page in (PAGES, -1)),
    *(("slots", slot) for slot in (PAGE_TOKENS, -1)),
    *(("sequences", sequence) for sequence in (3, -1)),
    *(("lasts", last) for last in (CAPACITY, -1)),
]


def with_bad_index(name, index):
    inputs = inputs_of(chunk(300, 2))
    inputs[name][(0, 1) if name == "tables" else 1] = index
    return inputs


@pytest.mark.parametrize(("name", "index"), BAD_INDICES)
def test_an_index_that_is_out_of_range_is_refused_as_in_eager(networks, name, index):
    with pytest.raises(IndexError):
        Layers()(**with_bad_index(name, index))
    with pytest.raises(InputError, match="out of range"):
        networks[-1](**with_bad_index(name, index))


def test_pools_are_never_copied(build_and_copies):
    _, copies = build_and_copies
    assert not copies


@pytest.mark.sweep
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_kernel_is_clean_under_the_sanitizers(sanitizers, tmp_path):
    opcarve.build(Layers(), kwargs=inputs_of(MIXED), dynamic=DYNAMIC, out=tmp_path)
    compile_sanitized(tmp_path, sanitizers)
    for spans in (MIXED, *SPANS.values()):
        inputs = inputs_of(spans)
        inputs["tables"][:, ::3] = PAGES - 1  # A read past the last layer would leave the pool.
        assert_clean(tmp_path, list(inputs.values()), Layers()(**cloned(inputs)))
    for name, index in BAD_INDICES:
        done, _ = run_sanitized(tmp_path, list(with_bad_index(name, index).values()), len(LAYERS))
        assert "out of range" in done.stderr
        assert "Sanitizer" not in done.stderr
