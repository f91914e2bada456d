"""Recurrent and hybrid models prefill in chunks, with transformers' tokens and with the same bits as token by token."""

import pytest
import torch

import opcarve
from opcarve.tasks.shared.engine import recurrent_modules
from opcarve.tasks.shared.engine.entries import decoder_entries
from opcarve.tasks.shared.engine.recurrences import NotScannable
from tasks.generate.checkpoints import SIZES, build, reply, save, seeded_tokens
from tasks.shared.engine.edits import assert_edits_start_from_checkpoints

_BASIC = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_n_groups": 2, "mamba_chunk_size": 8}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "mamba": _BASIC | {"state_size": 16},
    "mamba2": _BASIC | {"state_size": 16, "num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 8},
    "falcon_mamba": _BASIC | {"state_size": 4},
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "bamba": SIZES | _MAMBA2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": SIZES | _MAMBA2 | {"layer_types": ["mamba", "attention"], "num_local_experts": 2},
    "falcon_h1": SIZES | _MAMBA2 | {"mamba_d_ssm": 64, "head_dim": 8},
    "jamba": SIZES | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    "nemotron_h": {name: size for name, size in SIZES.items() if name != "num_hidden_layers"}
    | {"layers_block_type": ["mamba", "attention", "mlp"], "head_dim": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 8},
    "qwen3_next": SIZES | _DELTA_NET | _EXPERTS | {"head_dim": 16, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": SIZES | _DELTA_NET | {"head_dim": 16},
    "olmo_hybrid": SIZES | _DELTA_NET,
}
ALWAYS_TESTED = "falcon_h1"
"""Each of its layers has a convolution's window, a state space and attention."""
OPTIONS = {"max_new_tokens": 12, "min_new_tokens": 12}


def assert_invariant(folder):
    """Compare a prefill in chunks with a prompt that grows by a token at a time, on another number of threads."""
    prompt = seeded_tokens(270, seed=3)
    in_chunks = opcarve.load(folder, threads=2).next_logits(prompt)
    growing = opcarve.load(folder, threads=1)
    by_token = [growing.next_logits(prompt[:length]) for length in range(250, len(prompt) + 1)]
    assert growing.reply([*prompt, 5], max_new_tokens=1).cached_tokens == len(prompt)
    assert in_chunks.tobytes() == by_token[-1].tobytes()


@pytest.mark.parametrize(
    "family",
    [family if family == ALWAYS_TESTED else pytest.param(family, marks=pytest.mark.sweep) for family in FAMILIES],
)
def test_a_family_prefills_in_chunks(family, tmp_path):
    model, result = build(tmp_path, family, FAMILIES[family], max_length=320)
    assert not [note for note in result.verification.task.notes if "because" in note]
    prompts = [seeded_tokens(length, seed=length) for length in (290, 1, 37)]
    network = opcarve.load(tmp_path / "build")
    for prompt in prompts:
        assert list(network.generate_tokens(prompt, **OPTIONS)) == reply(model, prompt, **OPTIONS)
    assert_invariant(tmp_path / "build")
    assert_edits_start_from_checkpoints(tmp_path / "build", 290)


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "precision"), [("mamba2", "int8"), ("qwen3_5_text", "int4")])
def test_a_quantised_model_is_calibrated_on_chunks(family, precision, tmp_path):
    sizes = FAMILIES[family] | {"hidden_size": 128, "initializer_range": 0.02}
    sizes |= {"num_heads": 16} if family == "mamba2" else {}
    build(tmp_path, family, sizes, max_length=320, precision=precision)
    assert_invariant(tmp_path / "build")


def _refuse(*_):
    raise NotScannable("it is not wanted")


def test_a_model_that_cannot_take_chunks_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(recurrent_modules, "scan_recurrences", _refuse)
    with torch.no_grad():
        entries = decoder_entries(
            save(tmp_path, "lfm2", FAMILIES["lfm2"]), None, context_length=64, precision="float32"
        )
    assert (entries.is_batched, entries.max_chunk) == (True, 1)
    assert entries.notes == ["prefill goes token by token, because in Lfm2ShortConv, it is not wanted"]


@pytest.mark.sweep
def test_a_model_that_cannot_take_chunks_still_generates(tmp_path, monkeypatch):
    monkeypatch.setattr(recurrent_modules, "scan_recurrences", _refuse)
    model, result = build(tmp_path, "bamba", FAMILIES["bamba"], max_length=64)
    assert any(note.startswith("prefill goes token by token") for note in result.verification.task.notes)
    prompt = seeded_tokens(30)
    assert list(opcarve.load(tmp_path / "build").generate_tokens(prompt, **OPTIONS)) == reply(model, prompt, **OPTIONS)
