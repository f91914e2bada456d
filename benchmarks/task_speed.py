"""This script compares embedding and transcribing with the fastest libraries for them: `make bench-tasks`.

The peers' environments, their converted models and opcarve's builds are kept in the cache. A build is made anew when
opcarve's code has changed. The sentences of sentences.txt are model-written. It exits with 1 if a target is missed.
"""

import argparse
import random
import sys

import shared
import speech
from environments import python_of

import opcarve
from opcarve.cli.common import working
from opcarve.common.cache import source_digest
from opcarve.render.bench import print_task_bench

MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "hf:openai/whisper-base"
TEXTS = 1000
EMBEDDING_PEERS = "sentence-transformers-onnx", "sentence-transformers-openvino"
ENVIRONMENTS = {
    "opcarve": "without-torch",
    "sentence-transformers-onnx": "onnx",
    "sentence-transformers-openvino": "openvino",
    "faster-whisper": "onnx",
}


def build_folder(model, precision):
    """Return the folder of an up-to-date build. It gets no samples, so it is not calibrated on what it is timed on."""
    folder = shared.CACHE / "builds" / f"{model.rpartition('/')[2]}-{precision}"
    stamp = folder.with_suffix(".code")
    if not stamp.exists() or stamp.read_text() != source_digest():
        opcarve.build(model, task="auto", precision=precision, out=folder)
        stamp.write_text(source_digest())
    return folder


def measure(model, precision, samples, peers, options):
    """Print the benchmark's table, and return opcarve's result, its reference's, and the peers' in order."""
    python = {name: python_of(ENVIRONMENTS[name]) for name in ("opcarve", *peers)}
    with working():
        result = opcarve.bench_task(
            build_folder(model, precision),
            samples=samples,
            against=peers,
            python=python,
            keep=shared.CACHE / "peers",
            threads=options.threads,
            rounds=options.rounds,
        )
    print_task_bench(result)
    if failed := [name for name, runtime in result.runtimes.items() if runtime.reason]:
        sys.exit(f"{', '.join(failed)} did not run")
    return [result.runtimes[name] for name in ("opcarve", result.reference, *peers)]


def meets_target(subject, speedup, target):
    print(f"=> {subject}: {speedup:.2f}×, and the aim is {target}×\n", flush=True)
    return speedup >= target


def compare_embedding(texts, options):
    """Yield, for each target, whether it is met."""
    for precision in options.precisions:
        ours, reference, *peers = measure(MINILM, precision, texts, EMBEDDING_PEERS, options)
        fastest = max(runtime.per_second for runtime in (reference, *peers))
        yield meets_target("beside the fastest back end", ours.per_second / fastest, 1.5)
        yield meets_target("the first embedding, without torch", reference.cold_start_ms / ours.cold_start_ms, 10)


def compare_transcribing(recordings, options):
    """Yield, for each target, whether it is met."""
    ours, _, theirs = measure(WHISPER, "int8", recordings, ["faster-whisper"], options)
    print(f"=> word errors against float32: {ours.difference:.1%}, and faster-whisper's are {theirs.difference:.1%}")
    yield ours.difference <= theirs.difference
    yield meets_target("beside faster-whisper", ours.per_second / theirs.per_second, 1.25)


def sentences(options):
    """Embed 1,000 sentences of 1 to 36 words."""
    return compare_embedding(random.Random(0).choices(shared.sentences(), k=TEXTS), options)


def passages(options):
    """Embed 1,000 texts of 1 to 8 such sentences."""
    generator, pool = random.Random(0), shared.sentences()
    texts = [" ".join(generator.sample(pool, generator.randint(1, 8))) for _ in range(TEXTS)]
    return compare_embedding(texts, options)


def reading(options):
    """Transcribe 25 s of a novel, as one recording."""
    return compare_transcribing([speech.joined(speech.clips("librivox"))], options)


def clips(options):
    """Transcribe ten recordings of 1 to 7 s."""
    return compare_transcribing(speech.clips(), options)


def main():
    parts = {"sentences": sentences, "passages": passages, "reading": reading, "clips": clips}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--precisions", nargs="+", default=["float32", "int8"], help="of the embeddings")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    targets_met = []
    for name in options.parts or parts:
        print(f"# {parts[name].__doc__}", flush=True)
        targets_met += parts[name](options)
    return not all(targets_met)


if __name__ == "__main__":
    sys.exit(main())
