"""Pretrained language models against transformers, on other prompts than their builds were verified on."""

from pathlib import Path

import pytest
import torch
import transformers

import opcarve
from tasks.generate.checkpoints import reply

PENALTIES_BY_PROMPT = {
    "Once upon a time": 1.0,
    "Translate to German: The old bridge was closed all winter, so we took the ferry.": 1.0,
    "Ça coûte 5 € à Zürich. Привет, 世界! 🙂": 1.3,
}
LONG_PROMPT = "The harbour master kept a list of every boat that had ever come in after dark. " * 20 + "Who kept it?"


@pytest.mark.parametrize(
    ("name", "max_length"),
    [
        ("distilbert/distilgpt2", 64),
        pytest.param("distilbert/distilgpt2", None, marks=pytest.mark.sweep),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", None, marks=pytest.mark.sweep),
        pytest.param("google/flan-t5-small", None, marks=pytest.mark.sweep),
    ],
)
def test_greedy_text_equals_the_reference(name, max_length, tmp_path):
    opcarve.build(f"hf:{name}", task="generate", max_length=max_length, out=tmp_path)
    network = opcarve.load(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    has_encoder = "encode" in network.entries
    loader = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(name, dtype=torch.float32)

    def expected(tokens, **options):
        return tokenizer.decode(reply(model, tokens, max_new_tokens=32, **options), skip_special_tokens=True)

    penalties = PENALTIES_BY_PROMPT if max_length else PENALTIES_BY_PROMPT | {LONG_PROMPT: 1.0}
    for prompt, penalty in penalties.items():
        pieces = network.stream(prompt, max_new_tokens=32, repetition_penalty=penalty)
        assert "".join(pieces) == expected(tokenizer(prompt)["input_ids"], repetition_penalty=penalty)
    if not tokenizer.chat_template:
        return
    messages = []
    for question in ("Why is the sky blue?", "And at night?"):
        messages.append({"role": "user", "content": question})
        text = network.generate(messages, max_new_tokens=32)
        assert text == expected(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
        messages.append({"role": "assistant", "content": text})


SENTENCES = (Path(__file__).parents[3] / "benchmarks/sentences.txt").read_text(encoding="utf-8").splitlines()
ARTICLES = [" ".join(SENTENCES[start : start + 8]) for start in range(0, 80, 4)]
TO_TRANSLATE = [f"translate English to German: {sentence}" for sentence in SENTENCES[:10]]
T5_PROMPTS = [*TO_TRANSLATE, *(f"summarize: {article}" for article in ARTICLES[:10])]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "prompts", "options"),
    [
        ("facebook/bart-large-cnn", ARTICLES, {}),
        ("google-t5/t5-small", T5_PROMPTS, {"num_beams": 4, "max_new_tokens": 60, "early_stopping": True}),
        ("google/flan-t5-small", T5_PROMPTS, {"num_beams": 5, "max_new_tokens": 60, "length_penalty": 2.0}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_beams_give_the_references_text(name, prompts, options, tmp_path):
    opcarve.build(f"hf:{name}", task="generate", out=tmp_path)
    replies = opcarve.load(tmp_path).replies(prompts, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(**tokenizer(prompts, return_tensors="pt", padding=True), **options)
    assert [answer.text for answer in replies] == tokenizer.batch_decode(expected, skip_special_tokens=True)
