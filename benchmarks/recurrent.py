"""This script times prefill and decoding in a Mamba-2 and a hybrid, and compares their tokens with transformers'.

The weights are seeded. The widths are those of Mamba-2 130M and of Granite 4.0 H 350M, with fewer layers, and with a
small vocabulary: decoding computes logits for every token and prefill does not, so a large one would favour prefill.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

import torch
import transformers
from shared import ratio_text, seconds_of, table_header, table_row
from tokenizers import Tokenizer, models, pre_tokenizers

import opcarve

VOCABULARY = 2048
MODELS = {
    "mamba2": {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_heads": 24,
        "head_dim": 64,
        "state_size": 128,
        "n_groups": 1,
        "initializer_range": 0.02,  # The default makes a seeded model so chaotic that no quantised build is accepted.
    },
    "granitemoehybrid": {
        "hidden_size": 768,
        "num_hidden_layers": 8,
        "layer_types": ["mamba"] * 4 + ["attention"] + ["mamba"] * 3,
        "mamba_n_heads": 48,
        "mamba_d_head": 32,
        "mamba_d_state": 128,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_local_experts": 0,
        "shared_intermediate_size": 2048,
    },
}
CONTEXT_LENGTH = 1024
PREFILL_TOKENS = 512
DECODE_TOKENS = 64
REPLY = {"do_sample": False, "min_new_tokens": DECODE_TOKENS + 1, "max_new_tokens": DECODE_TOKENS + 1}


def save_seeded(model_type, folder):
    """Save a seeded model, with a tokenizer that has a word for each token, and return the model."""
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=VOCABULARY, tie_word_embeddings=False, **special, **MODELS[model_type]
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    backend = Tokenizer(models.WordLevel(dict(zip(words, itertools.count())), unk_token="w3"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(folder)
    return model


def new_prompt():
    """Return a prompt that no cache holds the beginning of."""
    return torch.randint(3, VOCABULARY, (PREFILL_TOKENS,)).tolist()


def speeds(network):
    """Return the tokens a second of one prompt's prefill, and of its reply."""
    prompt = new_prompt()
    options = {"prompt_lookup_num_tokens": 0} | REPLY
    first_only = options | {"min_new_tokens": 1, "max_new_tokens": 1}
    prefill = seconds_of(lambda: list(network.generate_tokens(prompt, **first_only)))
    reply = network.generate_tokens(new_prompt()[:2], **options)
    next(reply)  # The first token takes the prefill.
    return PREFILL_TOKENS / prefill, DECODE_TOKENS / seconds_of(list, reply)


def matching_tokens(network, model):
    """Return how many tokens of a reply are transformers', up to the first that is not."""
    prompt = new_prompt()
    tokens = torch.tensor([prompt])
    expected = model.generate(tokens, attention_mask=torch.ones_like(tokens), **REPLY)[0, len(prompt) :].tolist()
    same = [ours == theirs for ours, theirs in zip(network.generate_tokens(prompt, **REPLY), expected, strict=True)]
    return f"{[*same, False].index(False)} of {len(same)}"


def measure(model_type, scratch, options):
    model = save_seeded(model_type, scratch / model_type)
    for precision in options.precisions:
        folder = scratch / f"{model_type}-{precision}"
        settings = {"task": "generate", "precision": precision, "max_length": CONTEXT_LENGTH}
        build_seconds = seconds_of(opcarve.build, scratch / model_type, out=folder, **settings)
        for threads in options.threads:
            network = opcarve.load(folder, threads=threads)
            matching = matching_tokens(network, model)  # This warms up too.
            rounds = [speeds(network) for _ in range(options.rounds)]
            prefill, decode = map(statistics.median, zip(*rounds, strict=True))
            figures = [
                f"{prefill:.0f}",
                f"{decode:.0f}",
                ratio_text(prefill / decode),
                matching,
                f"{build_seconds:.0f}",
            ]
            print(table_row([model_type, precision, threads, *figures]), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", default=["float32"])
    parser.add_argument("--threads", type=int, nargs="+", default=[2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    headings = ["Model", "Precision", "Threads", "Prefill", "Decode", "Ratio", "Transformers' tokens", "Build, s"]
    print(table_header(headings, left=2))
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in options.models:
            measure(model_type, Path(scratch), options)


if __name__ == "__main__":
    main()
