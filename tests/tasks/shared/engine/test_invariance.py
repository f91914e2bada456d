"""A reply has the same bits whatever else is in the batch, and whatever was cached."""

import pytest

from tasks.generate.checkpoints import SIZES, build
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


@pytest.mark.sweep
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_kernels_are_clean_under_the_sanitizers_too(folder, sanitizers):
    assert_invariant(folder, sanitizers, with_kernels=True, seeds=(2,), rounds=4)
