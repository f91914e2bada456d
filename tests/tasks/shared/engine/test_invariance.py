"""A reply has the same bits whatever else is in the batch, and whatever was cached, on a model with a window."""

import re

import pytest

import opcarve
from tasks.generate.checkpoints import SIZES, build, seeded_tokens
from tasks.shared.engine.edits import assert_edits_start_from_checkpoints
from tasks.shared.engine.invariance import assert_invariant

WIDE = SIZES | {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "initializer_range": 0.1,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 70,
}
"""This is wide enough for the block formats and for threads, and has both kinds of KV cache."""


def in_sweeps(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.fixture(scope="module", params=[in_sweeps("float32"), in_sweeps("int8"), "int4"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("invariance")
    build(folder, "qwen3", WIDE, max_length=720, precision=request.param)
    return folder / "build"


def test_random_arrivals_limits_and_caches_change_no_bit(folder):
    assert_invariant(folder, seeds=(0, 1), rounds=5)


def test_an_edit_behind_the_window_starts_from_a_checkpoint(folder):
    assert_edits_start_from_checkpoints(folder, 700)


def test_a_window_keeps_only_its_window(folder):
    page_bytes = int(re.search(r"page_bytes\[OC_WINDOW_CACHE\] = (\d+)", (folder / "model.c").read_text())[1])
    # Each sequence comes to 7 pages for the full layer, and its window lies in at most 3 of the other 7.
    network, steps = opcarve.load(folder, threads=1, cache_bytes=2 * (7 + 3) * page_bytes), []
    network.observe(lambda step, _buffers: step == 0 and steps.append(step))
    options = {"min_new_tokens": 440, "max_new_tokens": 440, "prompt_lookup_num_tokens": 0}
    network.replies([seeded_tokens(5, seed) for seed in range(2)], **options)
    assert len(steps) == 440


@pytest.mark.sweep
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_kernels_are_clean_under_the_sanitizers_too(folder, sanitizers):
    assert_invariant(folder, sanitizers, with_kernels=True, seeds=(2,), rounds=4)
