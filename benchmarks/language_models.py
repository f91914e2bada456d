"""This script compares quantised SmolLM2 with llama.cpp and ik_llama.cpp: bytes, KL divergence and tokens a second.

The text is the prose of Python's language reference, as `pydoc` holds it. Its first part is measured on, and
calibration sees only its last.
"""

import argparse
import itertools
import statistics
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import torch
from shared import range_text, ratio_text, seconds_of, table_header, table_row
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import opcarve
from opcarve.benchmarking.roofline import RooflineProbe

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0", "int4-samples": "Q4_0", "max-weights": "Q4_K_M"}
"""Each of our builds is compared with this quantisation type of llama.cpp."""
FURTHER_GGUF_TYPES = {"int4": ["Q4_K_M"]}
"""Its divergence is also compared with these."""
WORK = "prefill", "decode", "cached"

MIN_PARAGRAPH_LENGTH = 300
EVALUATION_PARAGRAPHS = 64
CALIBRATION_PARAGRAPHS = 32
WINDOWS = 4
WINDOW_TOKENS = 512

PREFILL_TOKENS = 256
DECODE_TOKENS = 64
CACHED_TOKENS = 2000
PROMPT_STRIDE = 97
"""Each prompt starts this many tokens after the last, so that the KV cache never holds its beginning."""


def paragraphs():
    """Return the distinct paragraphs of running text."""
    blocks = (block for _, topic in sorted(topics.items()) for block in topic.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isupper() and block.endswith("."))
    return list(dict.fromkeys(paragraph for paragraph in prose if len(paragraph) > MIN_PARAGRAPH_LENGTH))


def build_options(size, build):
    if build == "int4-samples":
        return {"precision": "int4", "samples": paragraphs()[-CALIBRATION_PARAGRAPHS:]}
    if build == "max-weights":
        return {"max_weights": llama_cpp.gguf_file(MODELS[size], GGUF_TYPES[build]).stat().st_size}
    return {"precision": build}


def build_folder(size, build, keep):
    """Return the folder of one of our builds, and build it unless an earlier run has."""
    folder = keep / f"{size}-{build}"
    if not folder.exists():
        options = build_options(size, build)
        opcarve.build(f"hf:{MODELS[size]}", task="generate", out=folder, **options)
    return folder


def weight_bytes(folder):
    return (folder / "model.weights").stat().st_size


def mean_kl(folder, windows, expected_log_probabilities):
    """Return the mean KL divergence where llama-perplexity takes it: each window's second half, but its last token."""
    network = opcarve.load(folder)
    middle = WINDOW_TOKENS // 2
    divergences = []
    for tokens, expected in zip(windows, expected_log_probabilities, strict=True):
        for position in range(middle, WINDOW_TOKENS - 1):
            logits = torch.tensor(network.next_logits(tokens[:middle], tokens[middle : position + 1]))
            divergences.append(float(expected[position].exp() @ (expected[position] - logits.log_softmax(-1))))
    return statistics.mean(divergences)


def accuracy(size, options):
    """Print each build's size and its divergence from float32, beside those of its GGUF counterpart."""
    name = MODELS[size]
    text = "\n\n".join(paragraphs()[:-CALIBRATION_PARAGRAPHS][:EVALUATION_PARAGRAPHS])
    text_file = options.keep / f"prose-{size}.txt"
    text_file.write_text(text, encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(name)(text).input_ids
    windows = torch.tensor(tokens[: WINDOWS * WINDOW_TOKENS]).view(WINDOWS, -1)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = [model(window[None]).logits[0].log_softmax(-1) for window in windows]
    del model
    their_headings = [f"KL in {fork.name}" for fork in llama_cpp.FORKS]
    print(table_header(["Model", "Build", "MB", "Mean KL", "GGUF type", "MB", *their_headings], left=2))
    for build in options.builds:
        folder = build_folder(size, build, options.keep)
        ours = [size, build, f"{weight_bytes(folder) / 1e6:.1f}", f"{mean_kl(folder, windows.tolist(), expected):.5f}"]
        for gguf_type in (GGUF_TYPES[build], *FURTHER_GGUF_TYPES.get(build, ())):
            theirs = [gguf_type, f"{llama_cpp.gguf_file(name, gguf_type).stat().st_size / 1e6:.1f}"]
            theirs += [
                f"{fork.mean_kl(name, gguf_type, text_file, WINDOW_TOKENS, WINDOWS):.5f}" for fork in llama_cpp.FORKS
            ]
            print(table_row([*ours, *theirs]), flush=True)


class Timer:
    """A timer measures a build's tokens a second through the public calls, so tokenizing and sampling count too."""

    def __init__(self, folder, threads):
        self.network = opcarve.load(folder, threads=threads)
        self._tokens = self.network.tokenize(" ".join(paragraphs()))
        self._starts = itertools.count(0, PROMPT_STRIDE)
        self.prefill()  # This one only warms up.

    def _new_prompt(self, length):
        start = next(self._starts)
        return self.network.detokenize(self._tokens[start : start + length])

    def prefill(self):
        text = self._new_prompt(PREFILL_TOKENS)
        seconds = seconds_of(self.network.generate, text, max_new_tokens=1, do_sample=False)
        return len(self.network.tokenize(text)) / seconds

    def decode(self, cached_tokens):
        prompt = self.network.tokenize(self._new_prompt(max(cached_tokens, 2)))
        length = DECODE_TOKENS + 1
        options = {"min_new_tokens": length, "max_new_tokens": length, "prompt_lookup_num_tokens": 0}
        reply = self.network.generate_tokens(prompt, do_sample=False, **options)
        next(reply)  # The first token takes the prefill.
        return DECODE_TOKENS / seconds_of(lambda: self.network.detokenize(list(reply)))


def speed_cells(ours, peers, rounds, roofline):
    """Measure in turns. Return each median, our ratio to each round's faster peer, and our share of the roofline."""
    speeds_by_round = [(ours(), *(peer() for peer in peers)) for _ in range(rounds)]
    ratios = [our_speed / max(their_speeds) for our_speed, *their_speeds in speeds_by_round]
    medians = [statistics.median(speeds) for speeds in zip(*speeds_by_round, strict=True)]
    cells = [f"{median:.0f}" for median in medians]
    return [*cells, ratio_text(statistics.median(ratios)), range_text(ratios), f"{medians[0] / roofline:.0%}"]


def flops_per_token(name):
    """Return the FLOPs of the decoder layers' matmuls for one token."""
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).model.layers
    return 2 * sum(parameter.numel() for parameter in layers.parameters())


def speed(size, options):
    """Print the speed of prefill, whose roofline is the int8 peak, and of decode, whose is reading the weights."""
    probe, flops = RooflineProbe(options.keep / "roofline"), flops_per_token(MODELS[size])
    runtimes = ["opcarve", *(fork.name for fork in llama_cpp.FORKS)]
    print(table_header(["Model", "Build", "Threads", "Work", *runtimes, "Ratio", "By round", "Roofline"], left=4))
    for build, threads in itertools.product(
        [build for build in options.builds if build in ("int8", "int4")], options.threads
    ):
        folder = build_folder(size, build, options.keep)
        timer = Timer(folder, threads)
        prefill_roofline = 1e9 * probe.peak_gflops(threads, "int8") / flops
        decode_roofline = 1e9 * probe.read_gb_per_s(threads, weight_bytes(folder)) / weight_bytes(folder)
        jobs = {f"prefill of {PREFILL_TOKENS}": (timer.prefill, {"prompt": PREFILL_TOKENS}, prefill_roofline)}
        for cached, job in ((0, "decode"), (CACHED_TOKENS, f"decode after {CACHED_TOKENS:,}")):
            jobs[job] = partial(timer.decode, cached), {"new": DECODE_TOKENS, "cached": cached}, decode_roofline
        for job, (ours, lengths, roofline) in itertools.compress(jobs.items(), [work in options.work for work in WORK]):
            peers = [
                partial(fork.tokens_a_second, MODELS[size], GGUF_TYPES[build], threads=threads, **lengths)
                for fork in llama_cpp.FORKS
            ]
            cells = speed_cells(ours, peers, options.rounds, roofline)
            print(table_row([size, build, threads, job, *cells]), flush=True)


def main():
    parts = {"accuracy": accuracy, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--sizes", nargs="+", choices=MODELS, default=["135M", "360M"])
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK, help="what `speed` times")
    parser.add_argument("--builds", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep our builds here, and reuse them")
    options = parser.parse_args()
    chosen = [options.only] if options.only else parts
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        options.keep.mkdir(parents=True, exist_ok=True)
        for part, size in itertools.product(chosen, options.sizes):
            parts[part](size, options)


if __name__ == "__main__":
    main()
