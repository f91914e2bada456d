"""examples/translate on a small model of T5's architecture. `make translate` does the same with t5-small."""

from pathlib import Path

import torch
from transformers import T5Config, T5ForConditionalGeneration

import opcarve
from native.harness import assert_equal


def test_two_entries_generate_as_transformers_does_from_one_embedding(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/translate")
    from t5 import entries_of
    from translate import greedy

    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 2, "num_layers": 1}
    config = T5Config(vocab_size=8000, initializer_factor=3.0, decoder_start_token_id=0, **sizes)
    model = T5ForConditionalGeneration(config).eval()
    result = opcarve.build(entries_of(model), out=tmp_path, dynamic="encode.tokens:0=1..128")
    assert result.weight_bytes < 1.25 * model.shared.weight.nbytes

    network = opcarve.load(tmp_path)
    for length in (128, 9):  # The second text must not see what the first left behind.
        source = torch.randint(2, 8000, (1, length))
        expected = model.generate(source, max_new_tokens=16, do_sample=False)[0, 1:].tolist()
        assert greedy(network, source[0], 16) == expected and len(expected) == 16
        # A model this small repeats itself, so its logits say more of the cache than its tokens do.
        logits = model(source, decoder_input_ids=torch.tensor([[0, *expected]])).logits[0, -1]
        assert_equal(network.decode(expected[-1:], [16]), logits)
