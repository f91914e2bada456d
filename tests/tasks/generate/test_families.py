"""Decoders of many kinds, small and with seeded weights, against transformers' tokens and against themselves."""

import numpy as np
import pytest

import opcarve
from native.harness import copies_of_pools, in_sweeps
from opcarve.errors import UnservedError
from opcarve.native import compiler
from opcarve.native.toolchain.cpus import runnable_cpus
from tasks.generate.checkpoints import SIZES, build, call_from_c, reply, seeded_tokens

_BASIC = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_WITHOUT_GROUPED_QUERIES = {name: size for name, size in SIZES.items() if name != "num_key_value_heads"}
_WINDOWED = SIZES | {"head_dim": 8, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_SHARED_KV = _WINDOWED | {
    "num_hidden_layers": 4,
    "layer_types": 2 * _WINDOWED["layer_types"],
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 330,
    "hidden_size_per_layer_input": 8,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
_GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_BART = {"d_model": 16, "init_std": 0.4, "decoder_start_token_id": 2} | {
    f"{side}_{size}": count
    for side in ("encoder", "decoder")
    for size, count in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
FAMILIES = {
    "mistral": SIZES | {"sliding_window": 9},
    "gemma3_text": _WINDOWED,
    "qwen3": SIZES | {"head_dim": 16},
    "phi3": SIZES,
    "gpt_neox": _WITHOUT_GROUPED_QUERIES,
    "bloom": _BASIC | {"n_head": 4},
    "mixtral": SIZES | _EXPERTS,
    "mamba": _BASIC | {"state_size": 4},
    "mamba2": _BASIC | {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "gemma2": _WINDOWED | {"attn_logit_softcapping": 2.0},
    "gpt_oss": _WINDOWED | _EXPERTS,
    "llama4_text": SIZES
    | _EXPERTS
    | {"head_dim": 8, "intermediate_size_mlp": 48, "attention_chunk_size": 11, "no_rope_layers": [1, 0]}
    | {"floor_scale": 50},
    "gemma3n_text": _SHARED_KV | {"laurel_rank": 4, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KV | {"global_head_dim": 16},
    "deepseek_v3": SIZES | _LATENT | {"num_key_value_heads": 4},
    "diffllama": SIZES,
    "llama with YaRN": SIZES
    | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}},
    "llama with dynamic NTK": SIZES | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "falcon with ALiBi": _BASIC | {"num_attention_heads": 4, "alibi": True, "multi_query": False},
    "mpt": {"d_model": 48, "n_layers": 2, "n_heads": 6, "initializer_range": 0.3},
    "gpt_neo": _BASIC | {"num_heads": 4, "attention_types": [[["global", "local"], 1]], "window_size": 9},
    "gpt2": _GPT,
    "gptj": _GPT | {"rotary_dim": 4},
    "opt": _BASIC | {"ffn_dim": 48, "num_attention_heads": 4, "word_embed_proj_dim": 16, "init_std": 0.3},
    "xglm": {"d_model": 32, "ffn_dim": 48, "num_layers": 2, "attention_heads": 4, "init_std": 0.3},
    "marian": _BART,
    "mbart": _BART,
    "pegasus": _BART,
    "m2m_100": _BART,
    "umt5": _T5,
    "mvp": _BART,
    "fsmt": _BART | {"src_vocab_size": 330, "tgt_vocab_size": 330, "langs": ["en", "de"]},
    "roformer": _WITHOUT_GROUPED_QUERIES | {"is_decoder": True},
}
"""The first word of a name is the model's type."""
ALWAYS_TESTED = ("gemma3_text", "bloom", "mixtral", "mamba", "lfm2")
"""These are the least alike: a window beside full attention, ALiBi that is spelled out, experts, a recurrent state, and
a hybrid."""
CALLED_FROM_C = ("gemma3_text", "mamba2", "lfm2", "mpt", "m2m_100", "mvp", "roformer")
"""These have each kind of cache, and each set of inputs that the engine lays out."""
UNBATCHED = {
    "falcon with ALiBi": "its attention has a bias that is not linear in a key's distance",
    "mvp": "MvpLearnedPositionalEmbedding cannot take rows that have different positions",
    "fsmt": "SinusoidalPositionalEmbedding cannot take rows that have different positions",
    "roformer": "RoFormerSinusoidalPositionalEmbedding cannot take rows that have different positions",
}
"""The families whose steps take one sequence, with the cause that their builds give."""
_UNBATCHED_NOTE = "a step takes one sequence, because "


def unbatched_cause(result):
    notes = result.verification.task.notes
    return next((note.removeprefix(_UNBATCHED_NOTE) for note in notes if _UNBATCHED_NOTE in note), None)


def assert_batch_invariant(folder, longest, cpu=None):
    """Assert that replies and logits keep their bits in any batch, in any chunks, on any threads and when cached."""
    long = seeded_tokens(longest, seed=3)
    prompts = [long, long[: longest // 2], [*long[:70], 5, 6], seeded_tokens(17, seed=4), [9]]
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": 1, "logprobs": 3}
    network = opcarve.load(folder, threads=1, cpu=cpu)
    replies, logits = [], []
    for prompt in prompts:
        network.reset()
        replies.append(network.reply(prompt, **options))
        network.reset()
        logits.append(network.next_logits(prompt, long[:30]))
    for threads, rows, sequences in ((1, 1, 1), (2, 2, 2), (3, 7, 5), (2, 61, 3), (3, 256, 16)):
        network = opcarve.load(folder, threads=threads, cpu=cpu)
        network.engine.set_limits({"max_step_rows": rows, "max_sequences": sequences})
        where = f"with {threads} threads and {rows} rows a step"
        assert network.replies(prompts, **options) == replies, where
        for prompt, expected in zip(prompts, logits, strict=True):
            np.testing.assert_array_equal(network.next_logits(prompt, long[:30]), expected, where)


def assert_same_tokens(model, folder):
    network, options = opcarve.load(folder), {"max_new_tokens": 24, "min_new_tokens": 24}
    first = seeded_tokens(30)
    longer = first + reply(model, first, **options) + seeded_tokens(5, seed=1)
    for prompt in (first, longer, [*first[:20], 7], first[:1], seeded_tokens(300, seed=2)):
        assert list(network.generate_tokens(prompt, **options)) == reply(model, prompt, **options)


@pytest.mark.parametrize("family", [family if family in ALWAYS_TESTED else in_sweeps(family) for family in FAMILIES])
def test_a_family_generates_the_tokens_of_transformers_whatever_the_batch(family, tmp_path):
    with copies_of_pools() as copies:
        model, result = build(tmp_path, family.split()[0], FAMILIES[family], max_length=400)
    assert not copies
    assert unbatched_cause(result) == UNBATCHED.get(family)
    assert_same_tokens(model, tmp_path / "build")
    assert_batch_invariant(tmp_path / "build", 330)
    if family in CALLED_FROM_C:
        prompt = seeded_tokens(30)
        from_c = call_from_c(tmp_path / "build", 24, *prompt).stdout
        assert list(map(int, from_c.split())) == reply(model, prompt, max_new_tokens=24)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "precision"),
    [("gemma3_text", "float32"), ("gemma2", "float32"), ("bloom", "int8"), ("deepseek_v3", "bfloat16")],
)
def test_a_batched_form_that_cannot_be_lowered_gives_way_to_an_invariant_one(family, precision, tmp_path, monkeypatch):
    lower = compiler.lower_or_refuse

    def lower_unless_batched(entries, cache):
        if any("cached_attention" in str(call.op) for call in entries["decode"].calls):
            raise UnservedError(())
        return lower(entries, cache)

    monkeypatch.setattr(compiler, "lower_or_refuse", lower_unless_batched)
    sizes = FAMILIES[family] | ({"sliding_window": 300} if "sliding_window" in FAMILIES[family] else {})
    model, result = build(tmp_path, family, sizes, max_length=1400, precision=precision)
    assert unbatched_cause(result) == "its batched form cannot be compiled"
    if precision == "float32":
        assert_same_tokens(model, tmp_path / "build")
    assert_batch_invariant(tmp_path / "build", 1300)


_WIDE = {"hidden_size": 192, "intermediate_size": 1152, "initializer_range": 0.05}
_ODD = {"hidden_size": 148, "intermediate_size": 555, "head_dim": 22, "initializer_range": 0.05}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        *({"precision": precision} for precision in ("float32", "float16", "bfloat16", "int8", "int4")),
        {"max_weights": "1.5MB"},
    ],
    ids=lambda options: next(iter(options.values())),
)
@pytest.mark.parametrize("widths", [_WIDE, _ODD], ids=["wide", "odd"])
def test_every_precision_is_batch_invariant_on_every_cpu(options, widths, tmp_path):
    """The model has a dense layer, and one with routed experts and a shared one."""
    experts = {"num_experts": 5, "num_experts_per_tok": 3, "mlp_only_layers": [0]}
    experts |= {"moe_intermediate_size": widths["hidden_size"] - 64, "shared_expert_intermediate_size": 130}
    cpus = runnable_cpus()[1:] or ("native",)
    build(tmp_path, "qwen2_moe", SIZES | widths | experts, max_length=400, cpu=",".join(cpus), **options)
    for cpu in cpus:
        assert_batch_invariant(tmp_path / "build", 330, cpu)
