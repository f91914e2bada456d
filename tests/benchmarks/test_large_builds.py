"""The seeded Llama of benchmarks/large_builds.py must behave as a trained one does, as far as verification cares."""

from pathlib import Path

import torch
import transformers


def test_a_deep_seeded_llama_has_moderate_logits_that_rounding_moves_little(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from large_builds import SEEDED, skeleton_of, write_seeded_llama

    assert round(skeleton_of(transformers.LlamaConfig(**SEEDED["8B"])).num_parameters() / 1e7) == 803
    write_seeded_llama(tmp_path, SEEDED["tiny"] | {"num_hidden_layers": 32, "vocab_size": 20_000})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer) == 20_000 and tokenizer.decode([19_999]) == " word19999"
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    tokens = tokenizer("The old bridge was closed all winter, so we took the ferry.", return_tensors="pt").input_ids
    logits = model(tokens).logits
    torch.manual_seed(0)
    for weight in model.model.layers.parameters():
        weight.mul_(1 + 0.01 * torch.randn_like(weight))
    assert 1.5 < logits.std() < 2.5
    assert 0.005 < (model(tokens).logits - logits).norm() / logits.norm() < 0.05
