"""Tiny language models with seeded weights, saved as a user's would be, and transformers' replies."""

import subprocess
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import opcarve
from opcarve.tasks.shared.texts import TEXTS

VOCABULARY = 330
CHAT_TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
    {% if message.role not in ("system", "user", "assistant") %}{{ raise_exception("unknown role") }}{% endif %}
{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools %}{{ tools | tojson }}{% endif %}
{% if add_generation_prompt %}assistant: {% endif %}"""
RICH_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}<|turn|>{% endif %}{% for m in messages %}{{ m.role }}:\r\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content.strip('\\n') }}</think>{% endif %}"
    "{% if m.content is not defined %}(silent){% elif m.role != 'assistant' %}{{ m.content | trim }}"
    "{% else %}{{ m.content.split('</think>')[-1].lstrip('\\n') }}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% if brief %}<think></think>{% endif %}{% endif %}"
)
BART = {
    "d_model": 16,
    "init_std": 0.4,
    "max_position_embeddings": 48,
    **{
        f"{side}_{size}": count
        for side in ("encoder", "decoder")
        for size, count in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
    },
}
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,  # Large enough for a reply to depend on all of its prompt.
}


def tokenizer(chat_template=None):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(TEXTS, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def save(folder, model_type, sizes, *, generation=None, chat_template=None):
    """Save a seeded model with its tokenizer, and return the model."""
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(model_type, **tokens | sizes)
    loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = loader.from_config(config).eval()
    vars(model.generation_config).update(generation or {})
    model.save_pretrained(folder)
    tokenizer(chat_template).save_pretrained(folder)
    return model


def reply(model, prompt, **options):
    """Return the tokens that transformers generates."""
    tokens = torch.tensor([prompt])
    sequence = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0].tolist()
    return sequence[1 if model.config.is_encoder_decoder else len(prompt) :]


def build(folder, model_type, sizes, *, generation=None, chat_template=None, **options):
    """Save a model and build it into `folder`/build. Return the model and the build's result."""
    model = save(folder / "model", model_type, sizes, generation=generation, chat_template=chat_template)
    return model, opcarve.build(folder / "model", task="generate", out=folder / "build", **options)


def seeded_tokens(count, seed=0):
    return torch.randint(3, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def call_from_c(folder, *arguments):
    """Run examples/generate/generate.c, with the build's own C under the sanitizers."""
    program = folder.parent / "generate"
    if not program.exists():
        strict = ["-std=c11", "-Wall", "-Wextra", "-Wshadow", "-Wno-unused-parameter", "-Werror"]
        sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        sources = [Path(__file__).parents[3] / "examples/generate/generate.c", "model.c", "libmodel.a"]
        subprocess.run(
            ["cc", *strict, *sanitizers, "-I.", *sources, "-lm", "-pthread", "-o", program], cwd=folder, check=True
        )
    return subprocess.run([program, folder / "model.weights", *map(str, arguments)], capture_output=True, text=True)
