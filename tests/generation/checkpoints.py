"""Tiny language models with seeded weights, saved as a user's would be, and transformers' replies."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from opcarve.tasks.samples import TEXTS

VOCABULARY = 330
CHAT_TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
    {% if message.role not in ("system", "user", "assistant") %}{{ raise_exception("unknown role") }}{% endif %}
{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools %}{{ tools | tojson }}{% endif %}
{% if add_generation_prompt %}assistant: {% endif %}"""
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
    """Returns the model."""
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
    tokens = torch.tensor([prompt])
    written = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0].tolist()
    return written[1 if model.config.is_encoder_decoder else len(prompt) :]
