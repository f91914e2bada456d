"""A float16 build in which one token's value overflows the KV cache."""

import pytest
import torch

import opcarve
from opcarve.errors import InputError
from opcarve.render.build import print_build
from tasks.generate import checkpoints
from tasks.generate.checkpoints import SIZES, call_from_c, seeded_tokens

pytestmark = pytest.mark.sweep


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overflow")
    model = checkpoints.save(folder / "model", "llama", SIZES | {"num_hidden_layers": 2, "max_position_embeddings": 48})
    rare, layer = checkpoints.tokenizer()("\x07")["input_ids"][-1], model.model.layers[0]
    with torch.no_grad():
        table = model.model.embed_tokens.weight
        table[:, 0], table[rare], table[rare, 0] = 0, 0, 1
        layer.input_layernorm.weight[0], layer.self_attn.v_proj.weight[0, 0] = 3000, 5
    model.generation_config.suppress_tokens = [rare]
    model.save_pretrained(folder / "model")
    return opcarve.build(folder / "model", task="generate", precision="float16", out=folder / "build"), rare, folder


def test_an_overflow_is_refused_and_spoils_no_later_prompt(built):
    result, rare, folder = built
    network, clean = opcarve.load(result.folder), [token for token in seeded_tokens(30) if token != rare]
    expected, spoilt = list(network.generate_tokens(clean, max_new_tokens=4)), [*clean[:20], rare, 9]
    for attempt in (network.next_logits, lambda prompt: list(network.generate_tokens(prompt))):
        network.reset()
        with pytest.raises(InputError, match="float16 KV cache overflows; build in float32"):
            attempt(spoilt)
        assert list(network.generate_tokens(clean, max_new_tokens=4)) == expected
    assert "float16 KV cache overflows" in call_from_c(folder / "build", 4, *spoilt).stderr


def test_the_summary_gives_the_divergence_and_its_bound(built, capsys):
    quality = built[0].verification.task.quality
    assert quality.ok and 0 < quality.figure < 1e-3
    print_build(built[0])
    summary = " ".join(capsys.readouterr().out.split())
    assert f"mean KL divergence {quality.figure:.4g} against transformers' generate" in summary
    assert f"the bound is {quality.bound:g}" in summary
