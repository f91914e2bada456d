"""Quantised SmolLM2 beside llama.cpp and ik_llama.cpp: bytes, KL divergence from float32, and tokens a second.

The text is the prose of Python's language reference, as `pydoc` holds it. Its first part is measured on, and
calibration sees only its last.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import opcarve
from opcarve.benchmarking.roofline import RooflineProbe

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
WINDOW, WINDOWS = 512, 4
SAMPLES = 32
PROMPT, NEW, CACHED, CONTEXT = 256, 64, 2000, 4096
RIVALS = {"int8": "Q8_0", "int4": "Q4_0", "int4-samples": "Q4_0", "max-weights": "Q4_K_M"}


def paragraphs():
    """Those of running text, each once."""
    blocks = (block for _, topic in sorted(topics.items()) for block in topic.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isupper() and block.endswith("."))
    return list(dict.fromkeys(each for each in prose if len(each) > 300))


def built(size, name, keep):
    """The folder of one of our builds, which an earlier run may have left."""
    options, folder = {"precision": name}, keep / f"{size}-{name}"
    if name == "int4-samples":
        options = {"precision": "int4", "samples": paragraphs()[-SAMPLES:]}
    elif name == "max-weights":
        options = {"max_weights": llama_cpp.converted(MODELS[size], "Q4_K_M").stat().st_size}
    if not folder.exists():
        opcarve.build(f"hf:{MODELS[size]}", task="generate", out=folder, max_length=CONTEXT, **options)
    return folder


def weight_bytes(folder):
    return (folder / "model.weights").stat().st_size


def mean_kl(folder, windows, expected):
    """Over the positions that llama-perplexity takes: the second half of each window, less the last."""
    network, divergences = opcarve.load(folder), []
    for tokens, exact in zip(windows, expected, strict=True):
        for place in range(WINDOW // 2, WINDOW - 1):
            ours = torch.tensor(network.next_logits(tokens[: WINDOW // 2], tokens[WINDOW // 2 : place + 1]))
            divergences.append(float(exact[place].exp() @ (exact[place] - ours.log_softmax(-1))))
    return statistics.mean(divergences)


def accuracy(size, options):
    name, text = MODELS[size], "\n\n".join(paragraphs()[:-SAMPLES][:64])
    windows = torch.tensor(AutoTokenizer.from_pretrained(name)(text).input_ids[: WINDOW * WINDOWS]).view(WINDOWS, -1)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = [model(window[None]).logits[0].log_softmax(-1) for window in windows]
    (text_file := options.keep / f"prose-{size}.txt").write_text(text, encoding="utf-8")
    print("| Model | Build | MB | Mean KL | Beside it | MB | KL in llama.cpp | KL in ik_llama.cpp |")
    print("|---|---|--:|--:|---|--:|--:|--:|")
    for build in options.builds:
        folder, kind = built(size, build, options.keep), RIVALS[build]
        ours = f"{weight_bytes(folder) / 1e6:.1f} | {mean_kl(folder, windows.tolist(), expected):.5f}"
        their_bytes = llama_cpp.converted(name, kind).stat().st_size
        theirs = " | ".join(f"{fork.mean_kl(name, kind, text_file, WINDOW, WINDOWS):.5f}" for fork in llama_cpp.FORKS)
        print(f"| {size} | {build} | {ours} | {kind} | {their_bytes / 1e6:.1f} | {theirs} |", flush=True)


class Timer:
    """Tokens a second through the public calls, with tokenizing and the choice of each token."""

    def __init__(self, folder, threads):
        self.network = opcarve.load(folder, threads=threads)
        self._tokens, self._starts = self.network.tokenize(" ".join(paragraphs())), itertools.count(0, 97)
        self.prefill()

    def _text(self, length):
        """Another one each time, so that the cache does not hold its start."""
        start = next(self._starts)
        return self.network.detokenize(self._tokens[start : start + length])

    def prefill(self):
        text = self._text(PROMPT)
        start = time.perf_counter()
        self.network.generate(text, max_new_tokens=1, do_sample=False)
        return len(self.network.tokenize(text)) / (time.perf_counter() - start)

    def decode(self, cached):
        prompt = self.network.tokenize(self._text(max(cached, 2)))
        reply = self.network.generate_tokens(prompt, min_new_tokens=NEW + 1, max_new_tokens=NEW + 1, do_sample=False)
        next(reply)
        start = time.perf_counter()
        self.network.detokenize(list(reply))
        return NEW / (time.perf_counter() - start)


def _in_turns(ours, peers, rounds):
    """Our median speed, and the cells of a row: each median, and the ratios to each round's faster peer."""
    speeds = [(ours(), *(peer() for peer in peers)) for _ in range(rounds)]
    ratios = [own / max(theirs) for own, *theirs in speeds]
    medians = [statistics.median(column) for column in zip(*speeds, strict=True)]
    cells = " | ".join(f"{median:.0f}" for median in medians)
    return medians[0], f"{cells} | {statistics.median(ratios):.2f}× | {min(ratios):.2f}–{max(ratios):.2f}"


def speed(size, options):
    """The roofline of prefill is the int8 peak over the layers' products. That of decoding is reading the weights."""
    limits, config = RooflineProbe(options.keep / "roofline"), AutoConfig.from_pretrained(MODELS[size])
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(config).model.layers
    operations = 2 * sum(parameter.numel() for parameter in layers.parameters())
    print("| Model | Build | Threads | Work | opcarve | llama.cpp | ik_llama.cpp | Ratio | By round | Roofline |")
    print("|---|---|--:|---|--:|--:|--:|--:|--:|--:|")
    for build, threads in itertools.product(("int8", "int4"), options.threads):
        folder = built(size, build, options.keep)
        timer = Timer(folder, threads)
        most_prefilled = 1e9 * limits.peak_gflops(threads, "int8") / operations
        most_decoded = 1e9 * limits.read_gb_per_s(threads, weight_bytes(folder)) / weight_bytes(folder)
        jobs = {
            f"prefill of {PROMPT}": (timer.prefill, {"prompt": PROMPT}, most_prefilled),
            "decoding": (partial(timer.decode, 0), {"new": NEW}, most_decoded),
            f"decoding after {CACHED:,}": (partial(timer.decode, CACHED), {"new": NEW, "cached": CACHED}, most_decoded),
        }
        for job, (ours, sizes, roofline) in jobs.items():
            peers = [
                partial(fork.tokens_a_second, MODELS[size], RIVALS[build], threads=threads, **sizes)
                for fork in llama_cpp.FORKS
            ]
            median, cells = _in_turns(ours, peers, options.rounds)
            print(f"| {size} | {build} | {threads} | {job} | {cells} | {median / roofline:.0%} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--sizes", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--builds", nargs="+", choices=RIVALS, default=list(RIVALS), help="those of `accuracy`")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep our builds here, and reuse them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.keep = arguments.keep or Path(scratch)
        arguments.keep.mkdir(parents=True, exist_ok=True)
        for part in [parts[arguments.only]] if arguments.only else parts.values():
            for size in arguments.sizes:
                part(size, arguments)
