"""Real models against transformers. Each is downloaded, and takes minutes to build."""

import pytest
import torch
import transformers

import opcarve
from tasks.generate.checkpoints import reply

PROMPTS = (
    "Once upon a time",
    "Translate to German: The old bridge was closed all winter, so we took the ferry.",
    "Ça coûte 5 € à Zürich. Привет, 世界! 🙂",
    "The harbour master kept a list of every boat that had ever come in after dark. " * 20 + "Who kept the list?",
)


def require_same_replies(name, folder):
    network, tokenizer = opcarve.load(folder), transformers.AutoTokenizer.from_pretrained(name)
    has_encoder = "encode" in network.entries
    loader = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(name, dtype=torch.float32)

    def expected(tokens, **options):
        return tokenizer.decode(reply(model, tokens, max_new_tokens=32, **options), skip_special_tokens=True)

    for prompt, penalty in zip(PROMPTS, (1.0, 1.0, 1.3, 1.0), strict=True):
        pieces = network.stream(prompt, max_new_tokens=32, repetition_penalty=penalty)
        assert "".join(pieces) == expected(tokenizer(prompt)["input_ids"], repetition_penalty=penalty)
    messages = []
    for question in ("Why is the sky blue?", "And at night?") if tokenizer.chat_template else ():
        messages.append({"role": "user", "content": question})
        text = network.generate(messages, max_new_tokens=32)
        assert text == expected(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
        messages.append({"role": "assistant", "content": text})


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google/flan-t5-small"]
)
def test_greedy_text_equals_the_reference(name, tmp_path):
    opcarve.build(f"hf:{name}", task="generate", out=tmp_path)
    require_same_replies(name, tmp_path)
