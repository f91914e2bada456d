"""This script measures the generation engine on SmolLM2-135M: many sequences beside llama.cpp, and prompt lookup.

Every prompt is new to the KV cache, and prompt lookup is off except where it is what is measured.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import llama_cpp
from language_models import GGUF_TYPES, MODELS, PROMPT_STRIDE, build_folder, paragraphs
from shared import range_text, ratio_text, table_header, table_row

import opcarve

SIZE = "135M"
PROMPT_TOKENS = 64
NEW_TOKENS = 64
SEQUENCES = (1, 2, 4, 8, 16)

COPIED_PARAGRAPHS = 4
QUESTIONS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "What should I see on a weekend in Lisbon?",
)
LOOKUP_TOKENS = 128


def timed_replies(network, prompts, **options):
    started = time.perf_counter()
    replies = network.replies(prompts, do_sample=False, **options)
    return replies, time.perf_counter() - started


class BatchTimer:
    """A timer measures tokens a second as llama-batched-bench does: of prefill, of decoding, and of both together."""

    def __init__(self, folder, threads):
        self._network = opcarve.load(folder, threads=threads)
        self._tokens = self._network.tokenize(" ".join(paragraphs()))
        self._starts = itertools.cycle(range(0, len(self._tokens) - PROMPT_TOKENS, PROMPT_STRIDE))

    def _seconds(self, sequences, new_tokens):
        self._network.reset()
        prompts = [self._tokens[start:][:PROMPT_TOKENS] for start in itertools.islice(self._starts, sequences)]
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        return timed_replies(self._network, prompts, prompt_lookup_num_tokens=0, **lengths)[1]

    def speeds(self, sequences):
        # The first token comes with the prefill, so one more is asked for, which makes as many steps as llama.cpp's.
        prefill_seconds, seconds = self._seconds(sequences, 1), self._seconds(sequences, NEW_TOKENS + 1)
        return llama_cpp.BatchSpeeds(
            prefill=sequences * PROMPT_TOKENS / prefill_seconds,
            decode=sequences * NEW_TOKENS / (seconds - prefill_seconds),
            total=sequences * (PROMPT_TOKENS + NEW_TOKENS) / seconds,
        )


def batches(options):
    """Print the tokens a second of decoding and in all, with our ratio to the peer's total in each round."""
    peer = llama_cpp.LLAMA_CPP
    headings = ["Decoding", f"{peer.name}", "In all", f"{peer.name}", "Ratio", "By round"]
    print(table_header(["Build", "Sequences", *headings], left=2))
    lengths = {"threads": options.threads, "prompt": PROMPT_TOKENS, "new": NEW_TOKENS}
    for build in options.builds:
        timer = BatchTimer(build_folder(SIZE, build, options.keep), options.threads)
        timer.speeds(1)  # This one only warms up.
        for sequences in options.sequences:
            rounds = [
                (timer.speeds(sequences), peer.batch_speeds(MODELS[SIZE], GGUF_TYPES[build], sequences, **lengths))
                for _ in range(options.rounds)
            ]
            cells = [
                f"{statistics.median(getattr(speeds, part) for speeds in side):.0f}"
                for part in ("decode", "total")
                for side in zip(*rounds, strict=True)
            ]
            ratios = [ours.total / theirs.total for ours, theirs in rounds]
            print(table_row([build, sequences, *cells, ratio_text(statistics.median(ratios)), range_text(ratios)]))


def lookup_speedup(network, prompts):
    """Return how many times as fast the replies come with prompt lookup, one prompt at a time, prefill included."""
    seconds = {}
    for prompt in prompts:
        replies = []
        for guesses in (0, None):
            network.reset()
            answer, taken = timed_replies(
                network, [prompt], max_new_tokens=LOOKUP_TOKENS, prompt_lookup_num_tokens=guesses
            )
            seconds[guesses] = seconds.get(guesses, 0) + taken
            replies.append(answer)
        assert replies[0] == replies[1]
    return seconds[0] / seconds[None]


def lookup(options):
    """Print the gain from prompt lookup on a task that copies its input, and on one that does not."""
    copying = [f"Repeat this text exactly, word for word:\n\n{text}" for text in paragraphs()[:COPIED_PARAGRAPHS]]
    print(table_header(["Build", "Task", "With lookup, over without", "By round"], left=2))
    for build in options.builds:
        network = opcarve.load(build_folder(SIZE, build, options.keep), threads=options.threads)
        for task, texts in (("repeating a paragraph", copying), ("answering a question", QUESTIONS)):
            prompts = [[{"role": "user", "content": text}] for text in texts]
            ratios = [lookup_speedup(network, prompts) for _ in range(options.rounds)]
            print(table_row([build, task, ratio_text(statistics.median(ratios)), range_text(ratios)]), flush=True)


def main():
    parts = {"batches": batches, "lookup": lookup}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--builds", nargs="+", choices=["int8", "int4"], default=["int8", "int4"])
    parser.add_argument("--sequences", type=int, nargs="+", default=SEQUENCES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep our builds here, and reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        options.keep.mkdir(parents=True, exist_ok=True)
        for part in [options.only] if options.only else parts:
            parts[part](options)


if __name__ == "__main__":
    main()
