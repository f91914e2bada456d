"""SmolLM2-135M with narrow weights beside llama.cpp's: bytes, divergence from float32, and tokens a second.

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
from transformers import AutoModelForCausalLM, AutoTokenizer

import opcarve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, WINDOWS = 512, 4
SAMPLES = 32
PROMPT, NEW, CACHED = 256, 64, 2000
RIVALS = {"int8": "Q8_0", "int4": "Q4_0", "int4-samples": "Q4_0", "max-weights": "Q4_K_M"}


def paragraphs():
    """Those of running text, each once."""
    blocks = (block for _, topic in sorted(topics.items()) for block in topic.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isupper() and block.endswith("."))
    return list(dict.fromkeys(each for each in prose if len(each) > 300))


def built(name, keep):
    """The folder of one of our builds, which an earlier run may have left."""
    options = {"precision": name}
    if name == "int4-samples":
        options = {"precision": "int4", "samples": paragraphs()[-SAMPLES:]}
    elif name == "max-weights":
        options = {"max_weights": llama_cpp.converted(MODEL, "Q4_K_M").stat().st_size}
    if not (keep / name).exists():
        opcarve.build(f"hf:{MODEL}", task="generate", out=keep / name, **options)
    return keep / name


def mean_kl(folder, windows, expected):
    """Over the positions that llama-perplexity takes: the second half of each window, less the last."""
    network, divergences = opcarve.load(folder), []
    for tokens, exact in zip(windows, expected, strict=True):
        for place in range(WINDOW // 2, WINDOW - 1):
            ours = torch.tensor(network.next_logits(tokens[: WINDOW // 2], tokens[WINDOW // 2 : place + 1]))
            divergences.append(float(exact[place].exp() @ (exact[place] - ours.log_softmax(-1))))
    return statistics.mean(divergences)


def accuracy(options):
    text = "\n\n".join(paragraphs()[:-SAMPLES][:64])
    windows = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids[: WINDOW * WINDOWS]).view(WINDOWS, -1)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        expected = [model(window[None]).logits[0].log_softmax(-1) for window in windows]
    (text_file := options.keep / "prose.txt").write_text(text, encoding="utf-8")
    kinds = dict.fromkeys(RIVALS.values())
    theirs = {kind: llama_cpp.mean_kl(MODEL, kind, text_file, WINDOW, WINDOWS) for kind in kinds}
    print("| Build | MB | Mean KL | llama.cpp | MB | Mean KL |\n|---|--:|--:|---|--:|--:|")
    for name, kind in RIVALS.items():
        folder = built(name, options.keep)
        ours = mean_kl(folder, windows.tolist(), expected)
        size, their_size = (folder / "model.weights").stat().st_size, llama_cpp.converted(MODEL, kind).stat().st_size
        print(f"| {name} | {size / 1e6:.1f} | {ours:.5f} | {kind} | {their_size / 1e6:.1f} | {theirs[kind]:.5f} |")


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


def _in_turns(ours, theirs, rounds):
    """The cells of a row: the two medians, and the median of the rounds' ratios with their range."""
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    ratios = [a / b for a, b in pairs]
    medians = " | ".join(f"{statistics.median(each):.0f}" for each in zip(*pairs, strict=True))
    return f"{medians} | {statistics.median(ratios):.2f}× | {min(ratios):.2f}–{max(ratios):.2f}"


def speed(options):
    print("| Build | Threads | Tokens a second | opcarve | Beside it | Ratio | By round |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for name, threads in itertools.product(("int8", "int4"), options.threads):
        timer = Timer(built(name, options.keep), threads)
        peer = partial(llama_cpp.tokens_a_second, MODEL, RIVALS[name], threads=threads)
        jobs = {
            f"a prompt of {PROMPT}": (timer.prefill, partial(peer, prompt=PROMPT)),
            "decoding": (partial(timer.decode, 0), partial(peer, new=NEW)),
            f"decoding after {CACHED:,}": (partial(timer.decode, CACHED), partial(peer, new=NEW, cached=CACHED)),
        }
        for job, (ours, theirs) in jobs.items():
            cells = _in_turns(ours, theirs, options.rounds)
            print(f"| {name} beside {RIVALS[name]} | {threads} | {job} | {cells} |", flush=True)
    for threads in options.threads:
        halves, whole = (Timer(built(name, options.keep), threads) for name in ("float16", "float32"))
        cells = _in_turns(partial(halves.decode, 0), partial(whole.decode, 0), options.rounds)
        print(f"| float16 beside float32 | {threads} | decoding | {cells} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep our builds here, and reuse them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.keep = arguments.keep or Path(scratch)
        arguments.keep.mkdir(parents=True, exist_ok=True)
        for part in [parts[arguments.only]] if arguments.only else parts.values():
            part(arguments)
