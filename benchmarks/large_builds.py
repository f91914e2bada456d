"""This script times the builds of large language models, and measures their memory. Each starts with an empty cache.

`8B` is a seeded Llama with the shapes of Llama 3 8B, which is written once and kept. The other sizes are SmolLM2's.
"""

import argparse
import itertools
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from shared import CACHE, sentences, table_header, table_row
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import opcarve
from opcarve.capture.sources.pretrained import Pretrained

SEEDED = {
    "8B": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
    "tiny": {
        "vocab_size": 2048,
        "hidden_size": 128,
        "intermediate_size": 448,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "max_position_embeddings": 256,
    },
}
"""`tiny` only shows that this script works."""
TRAINED = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
LOGIT_DEVIATION = 2
PROMPT = "Why is the sky blue?"
REPLY_TOKENS = 16
POLL_SECONDS = 0.1
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def make_tokenizer(size):
    """Return a byte-level BPE of English. Numbered words fill the rest of its vocabulary, so that any reply decodes."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*sentences(), *topics.values()], trainer)
    settings = json.loads(backend.to_str())
    settings["model"]["vocab"] |= {f"Ġword{token}": token for token in range(backend.get_vocab_size(), size)}
    backend = Tokenizer.from_str(json.dumps(settings))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def deviation_of(name, shape, layers):
    """Return a matrix's standard deviation.

    Each product keeps its input's size, and all the layers together add about as much to the residual stream as the
    embedding does. So an error neither grows from layer to layer nor vanishes, as in a trained model.
    """
    if "embed_tokens" in name:
        return 1
    gain = 1 / math.sqrt(layers) if "o_proj" in name or "down_proj" in name else 1
    return (LOGIT_DEVIATION if "lm_head" in name else gain) / math.sqrt(shape[1])


def seeded_weight(name, shape, layers, generator):
    """Return a weight in bfloat16. Looking normal numbers up in a table is much quicker than drawing each."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    quantiles = torch.special.ndtri((torch.arange(1 << 16) + 0.5) / (1 << 16))
    table = (quantiles * deviation_of(name, shape, layers)).bfloat16().view(torch.int16).numpy()
    return torch.from_numpy(table[generator.integers(1 << 16, size=shape, dtype=np.uint16)]).view(torch.bfloat16)


def skeleton_of(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def write_seeded_llama(folder, sizes):
    """Save the model with a shard for each layer, so that little of it is ever in memory. The index comes last."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return
    config = transformers.LlamaConfig(
        **sizes, bos_token_id=0, eos_token_id=1, rope_theta=5e5, dtype="bfloat16", architectures=["LlamaForCausalLM"]
    )
    config.save_pretrained(folder)
    make_tokenizer(config.vocab_size).save_pretrained(folder)
    shapes = {name: tuple(weight.shape) for name, weight in skeleton_of(config).state_dict().items()}
    shards = [list(names) for _, names in itertools.groupby(shapes, key=lambda name: name.split(".")[:3])]
    generator, weight_map = np.random.default_rng(0), {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        weights = {name: seeded_weight(name, shapes[name], config.num_hidden_layers, generator) for name in names}
        save_file(weights, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    metadata = {"total_size": 2 * sum(map(math.prod, shapes.values()))}
    index.write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}), encoding="utf-8")


def prepared_model(size, models_folder):
    """Write or download a model, which is not timed. Return it as `build` names it, and its number of parameters."""
    if size in SEEDED:
        write_seeded_llama(folder := models_folder / f"llama-{size}", SEEDED[size])
    pretrained = Pretrained(TRAINED.get(size) or str(folder))
    pretrained.fetch_processors()
    pretrained.base.fetch_weights()
    model = f"hf:{TRAINED[size]}" if size in TRAINED else str(folder)
    return model, skeleton_of(pretrained.load_config()).num_parameters()


@dataclass
class Cost:
    """What a build took. The C compiler's own processes are not in its memory."""

    seconds: float = 0
    resident_bytes: int = 0
    anonymous_bytes: int = 0
    """The part of the resident memory that is no mapped file, and so cannot be reclaimed."""
    disk_bytes: int = 0
    """The most that the free space of the cache's disk fell by."""


def measured_build(model, precision, out, cache):
    """Build in a child process, which is watched through /proc. A child's `ru_maxrss` would include its parent's."""
    command = [sys.executable, "-m", "opcarve", "build", model, "--task", "generate", "--precision", precision]
    cost, free_bytes, start = Cost(), shutil.disk_usage(cache).free, time.perf_counter()
    environment = os.environ | {"OPCARVE_CACHE_DIR": str(cache)}
    with subprocess.Popen([*command, "-o", out], env=environment, stdout=sys.__stderr__) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text(encoding="utf-8")
            figures = {name: int(count) << 10 for name, count in re.findall(r"(\w+):\s*(\d+) kB", status)}
            cost.resident_bytes = max(cost.resident_bytes, figures.get("VmHWM", 0))
            cost.anonymous_bytes = max(cost.anonymous_bytes, figures.get("RssAnon", 0))
            cost.disk_bytes = max(cost.disk_bytes, free_bytes - shutil.disk_usage(cache).free)
            time.sleep(POLL_SECONDS)
    cost.seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"the build of {model} in {precision} ended with the code {process.returncode}: {cost}")
    return cost


def reply_of(folder):
    with opcarve.load(folder) as network:
        return network.generate(PROMPT, min_new_tokens=REPLY_TOKENS, max_new_tokens=REPLY_TOKENS, do_sample=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=[*TRAINED, *SEEDED], default=["8B"])
    parser.add_argument("--precisions", nargs="+", choices=["int4", "int8"], default=["int4"])
    parser.add_argument("--models", type=Path, default=CACHE, metavar="DIR", help="keep the seeded model here (16 GB)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the builds here, for language_models.py")
    options = parser.parse_args()
    options.models.mkdir(parents=True, exist_ok=True)
    headings = ["Seconds", "Seconds a billion", "Peak resident GB", "Not in files", "Peak disk GB", "Weights GB"]
    print(table_header(["Model", "Precision", "Billions", *headings], left=2), flush=True)
    for size, precision in itertools.product(options.sizes, options.precisions):
        model, parameters = prepared_model(size, options.models)
        with tempfile.TemporaryDirectory(dir=options.models) as work:  # /tmp may be in memory.
            out = (options.keep or Path(work)) / f"{size}-{precision}"
            cost = measured_build(model, precision, out, Path(work))
            print(f"{PROMPT} {reply_of(out)!r}", file=sys.stderr)
            sizes = cost.resident_bytes, cost.anonymous_bytes, cost.disk_bytes, (out / "model.weights").stat().st_size
        cells = [size, precision, f"{parameters / 1e9:.3g}", f"{cost.seconds:.0f}"]
        cells += [f"{cost.seconds * 1e9 / parameters:.0f}", *(f"{count / 1e9:.2f}" for count in sizes)]
        print(table_row(cells), flush=True)


if __name__ == "__main__":
    main()
