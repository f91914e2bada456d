"""Decoders of many kinds, small and with seeded weights, against transformers' tokens."""

import pytest

import opcarve
from tasks.generate.checkpoints import SIZES, build, call_from_c, reply, seeded_tokens

_BASIC = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_WITHOUT_GROUPED_QUERIES = {name: size for name, size in SIZES.items() if name != "num_key_value_heads"}
FAMILIES = {
    "mistral": SIZES | {"sliding_window": 9},
    "gemma3_text": SIZES | {"head_dim": 8, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3": SIZES | {"head_dim": 16},
    "phi3": SIZES,
    "gpt_neox": _WITHOUT_GROUPED_QUERIES,
    "bloom": _BASIC | {"n_head": 4},
    "mixtral": SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": _BASIC | {"state_size": 4},
    "mamba2": _BASIC | {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
}
ALWAYS_TESTED = ("gemma3_text", "mixtral", "mamba", "lfm2")
"""These are the least alike: a sliding window beside full attention, experts, a recurrent state, and a hybrid."""


@pytest.mark.parametrize(
    "family",
    [family if family in ALWAYS_TESTED else pytest.param(family, marks=pytest.mark.sweep) for family in FAMILIES],
)
def test_a_family_generates_the_tokens_of_transformers(family, tmp_path):
    model, _ = build(tmp_path, family, FAMILIES[family], max_length=400)
    network, options = opcarve.load(tmp_path / "build"), {"max_new_tokens": 24, "min_new_tokens": 24}
    first = seeded_tokens(30)
    longer = first + reply(model, first, **options) + seeded_tokens(5, seed=1)
    for prompt in (first, longer, [*first[:20], 7], first[:1], seeded_tokens(300, seed=2)):
        assert list(network.generate_tokens(prompt, **options)) == reply(model, prompt, **options)
    from_c = call_from_c(tmp_path / "build", 24, *first).stdout
    assert list(map(int, from_c.split())) == reply(model, first, max_new_tokens=24)
