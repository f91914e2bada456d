"""Build real models with a task, and compare their answers with the reference libraries' own: `make task-models`.

The inputs are not those that the builds were verified on. A quantised build must pass its task's default bound.
"""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import speech
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sklearn.datasets import load_sample_images

import opcarve
from tasks.damage import plant_damage
from tasks.generate.checkpoints import reply

SENTENCES = (Path(__file__).parents[2] / "benchmarks/sentences.txt").read_text(encoding="utf-8").splitlines()
TEXTS = [*SENTENCES[::3], "", "naïve 東京 🙂\u200b", " ".join(SENTENCES)]
TOLERANCE = 2e-4


def _numbers(actual, expected, what):
    error = np.abs(np.asarray(actual) - np.asarray(expected)).max()
    return error <= TOLERANCE, f"{len(expected)} {what}, largest error {error:.1e}"


def _labels(answers, expected):
    def column(lists, key):
        return [[label[key] for label in answer] for answer in lists]

    is_near, summary = _numbers(column(answers, "score"), column(expected, "score"), "lists of labels")
    return is_near and column(answers, "label") == column(expected, "label"), summary


def embed(network, name):
    return _numbers(network.embed(TEXTS), SentenceTransformer(name).encode(TEXTS, batch_size=4), "embeddings")


def rerank(network, name):
    pairs = [(SENTENCES[1], text) for text in TEXTS if text]
    scores = [best["score"] for (best,) in network.classify(pairs)]
    return _numbers(scores, CrossEncoder(name).predict(pairs, batch_size=4), "scores")


def classify_texts(network, name):
    expected = transformers.pipeline("text-classification", name)(TEXTS, top_k=None, truncation=True)
    return _labels(network.classify(TEXTS, truncate=True), expected)


def generate(network, name):
    tokenizer, has_encoder = transformers.AutoTokenizer.from_pretrained(name), "encode" in network.entries
    loader = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model, prompts = loader.from_pretrained(name, dtype="float32"), SENTENCES[:4]
    replies = [reply(model, tokenizer(prompt)["input_ids"], max_new_tokens=24) for prompt in prompts]
    expected = tokenizer.batch_decode(replies, skip_special_tokens=True)
    equal = sum(
        network.generate(prompt, max_new_tokens=24) == text for prompt, text in zip(prompts, expected, strict=True)
    )
    return equal == len(prompts), f"{equal} of {len(prompts)} replies equal"


def classify_pictures(network, name):
    temple, flower = map(Image.fromarray, load_sample_images().images)
    pictures = [temple, flower, temple.convert("L"), flower.rotate(90, expand=True).convert("RGBA")]
    return _labels(network.classify(pictures, top_k=5), transformers.pipeline("image-classification", name)(pictures))


def transcribe(network, name, long_options, **options):
    recognizer = transformers.pipeline("automatic-speech-recognition", name)
    sounds = [*(speech.joined([file]) for file in speech.clips()[4::3]), np.zeros(speech.RATE, np.float32)]
    pairs = [(network.transcribe(sound), recognizer(sound, **options)["text"]) for sound in sounds]
    long = speech.joined(speech.clips())
    pairs.append((network.transcribe(long), recognizer(long, **options, **long_options)["text"]))
    wrong = [pair for pair in pairs if pair[0] != pair[1]]
    summary = f"{len(pairs) - len(wrong)} of {len(pairs)} transcripts equal, one of {len(long) / speech.RATE:.0f} s"
    return not wrong, f"{summary} {wrong or ''}"


whisper = partial(transcribe, long_options={"return_timestamps": True}, generate_kwargs={"num_beams": 1})
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": embed,
    "intfloat/e5-small-v2": embed,
    "cross-encoder/ms-marco-MiniLM-L6-v2": rerank,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classify_texts,
    "HuggingFaceTB/SmolLM2-135M-Instruct": generate,
    "google/flan-t5-small": generate,
    "microsoft/resnet-50": classify_pictures,
    "google/vit-base-patch16-224": classify_pictures,
    "openai/whisper-tiny": whisper,
    "openai/whisper-base": whisper,
    "facebook/wav2vec2-base-960h": partial(transcribe, long_options={"chunk_length_s": 30}),
}


def _trial(name, precision, damage):
    """Return whether the build is as it should be, and what was measured."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if damage:
            plant_damage(patch, damage)
        try:
            result = opcarve.build(f"hf:{name}", task="auto", precision=precision, out=Path(folder, "out"))
        except opcarve.VerificationError as error:
            return bool(damage), str(error)
        except opcarve.OpcarveError as error:
            return False, str(error)
        if quality := result.verification.task.quality:
            return not damage, f"{quality.measure} {quality.figure:.4g}, bound {quality.bound:g}"
        with opcarve.load(Path(folder, "out")) as network:
            return MODELS[name](network, name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="parts of the models' names; by default all")
    parser.add_argument("--precision", default="float32,int8,int4", help="with commas between them")
    parser.add_argument("--damage", type=float, help="add this share of noise to the weights, and expect refusals")
    options = parser.parse_args()
    names = [name for part in options.models or [""] for name in MODELS if part.lower() in name.lower()]
    failed = not names
    for name, precision in itertools.product(names, options.precision.split(",")):
        is_right, summary = _trial(name, precision, options.damage)
        failed |= not is_right
        print(f"{'ok' if is_right else 'FAILED':6} {name} in {precision}: {summary}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
