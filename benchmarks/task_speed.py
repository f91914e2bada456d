"""Embedding and transcribing beside the fastest libraries for them: `make bench-tasks`.

The peers' environments, their converted models and opcarve's builds are kept in the cache. A build is made anew when
opcarve's code has changed. The sentences of sentences.txt are model-written.
"""

import argparse
import random
import sys
from pathlib import Path

import speech
from environments import HOME, python_of

import opcarve
from opcarve.cli.common import working
from opcarve.common.cache import source_digest
from opcarve.render.bench import print_task_bench

MINILM, WHISPER = "hf:sentence-transformers/all-MiniLM-L6-v2", "hf:openai/whisper-base"
SENTENCES = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
ENVIRONMENTS = {
    "opcarve": "without-torch",
    "sentence-transformers-onnx": "onnx",
    "sentence-transformers-openvino": "openvino",
    "faster-whisper": "onnx",
}


def built(model, precision):
    """Without samples, so that it is not calibrated on what it is timed on."""
    folder = HOME / "builds" / f"{model.rpartition('/')[2]}-{precision}"
    if not (stamp := folder.with_suffix(".code")).exists() or stamp.read_text() != source_digest():
        opcarve.build(model, task="auto", precision=precision, out=folder)
        stamp.write_text(source_digest())
    return folder


def measure(model, precision, samples, peers, options):
    python = {name: python_of(ENVIRONMENTS[name]) for name in ("opcarve", *peers)}
    counts = {"threads": options.threads, "rounds": options.rounds}
    with working():
        folder = built(model, precision)
        result = opcarve.bench_task(
            folder, samples=samples, against=peers, python=python, keep=HOME / "peers", **counts
        )
    print_task_bench(result)
    if failed := [name for name, each in result.runtimes.items() if each.reason]:
        sys.exit(f"{', '.join(failed)} did not run")
    ours, *theirs = result.runtimes.values()
    return ours, theirs


def verdict(what, figure, least):
    print(f"=> {what}: {figure:.2f}×, and the aim is {least}×\n", flush=True)
    return figure >= least


def _embed(texts, options):
    for precision in options.precisions:
        peers = ["sentence-transformers-onnx", "sentence-transformers-openvino"]
        ours, theirs = measure(MINILM, precision, texts, peers, options)
        yield verdict("beside the fastest back end", ours.per_second / max(each.per_second for each in theirs), 1.5)
        yield verdict("the first embedding, without torch", theirs[0].cold_start_ms / ours.cold_start_ms, 10)


def sentences(options):
    """1,000 sentences of 1 to 36 words."""
    return _embed(random.Random(0).choices(SENTENCES, k=1000), options)


def passages(options):
    """1,000 texts of 1 to 8 such sentences."""
    seeded = random.Random(0)
    return _embed([" ".join(seeded.sample(SENTENCES, seeded.randint(1, 8))) for _ in range(1000)], options)


def _transcribe(sounds, options):
    ours, (_, theirs) = measure(WHISPER, "int8", sounds, ["faster-whisper"], options)
    print(f"=> word errors against float32: {ours.difference:.1%}, and faster-whisper's are {theirs.difference:.1%}")
    yield ours.difference <= theirs.difference
    yield verdict("beside faster-whisper", ours.per_second / theirs.per_second, 1.25)


def reading(options):
    """25 s of a novel, as one recording."""
    return _transcribe([speech.joined(speech.clips("librivox"))], options)


def clips(options):
    """Ten recordings of 1 to 7 s."""
    return _transcribe(speech.clips(), options)


def main():
    parts = {part.__name__: part for part in (sentences, passages, reading, clips)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--precisions", nargs="+", default=["float32", "int8"], help="of the embeddings")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=4)
    options, met = parser.parse_args(), []
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    for name in options.parts or parts:
        print(f"# {parts[name].__doc__}", flush=True)
        met += parts[name](options)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
