"""Build real models with a task, and compare their answers with the reference libraries' own: `make task-models`.

The inputs are not those that the builds were verified on.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import speech
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sklearn.datasets import load_sample_images

import opcarve

SENTENCES = (Path(__file__).parents[2] / "benchmarks/sentences.txt").read_text(encoding="utf-8").splitlines()
TEXTS = [*SENTENCES[::3], "", "naïve 東京 🙂\u200b", " ".join(SENTENCES)]
TOLERANCE = 2e-4


def _numbers(actual, expected, what):
    error = np.abs(np.asarray(actual) - np.asarray(expected)).max()
    return error <= TOLERANCE, f"{len(expected)} {what}, largest error {error:.1e}"


def _labels(answers, expected):
    def column(lists, key):
        return [[each[key] for each in answer] for answer in lists]

    is_near, words = _numbers(column(answers, "score"), column(expected, "score"), "lists of labels")
    return is_near and column(answers, "label") == column(expected, "label"), words


def embed(network, name):
    return _numbers(network.embed(TEXTS), SentenceTransformer(name).encode(TEXTS, batch_size=4), "embeddings")


def rerank(network, name):
    pairs = [(SENTENCES[1], text) for text in TEXTS if text]
    scores = [best["score"] for (best,) in network.classify(pairs)]
    return _numbers(scores, CrossEncoder(name).predict(pairs, batch_size=4), "scores")


def classify_texts(network, name):
    expected = transformers.pipeline("text-classification", name)(TEXTS, top_k=None, truncation=True)
    return _labels(network.classify(TEXTS, truncate=True), expected)


def classify_pictures(network, name):
    temple, flower = map(Image.fromarray, load_sample_images().images)
    pictures = [temple, flower, temple.convert("L"), flower.rotate(90, expand=True).convert("RGBA")]
    return _labels(network.classify(pictures, top_k=5), transformers.pipeline("image-classification", name)(pictures))


def transcribe(network, name, long_options, **options):
    recognizer = transformers.pipeline("automatic-speech-recognition", name)
    sounds = [*(speech.joined([file]) for file in speech.clips()[4::3]), np.zeros(speech.RATE, np.float32)]
    pairs = [(network.transcribe(each), recognizer(each, **options)["text"]) for each in sounds]
    long = speech.joined(speech.clips())
    pairs.append((network.transcribe(long), recognizer(long, **options, **long_options)["text"]))
    wrong = [pair for pair in pairs if pair[0] != pair[1]]
    words = f"{len(pairs) - len(wrong)} of {len(pairs)} transcripts equal, one of {len(long) / speech.RATE:.0f} s"
    return not wrong, f"{words} {wrong or ''}"


whisper = partial(transcribe, long_options={"return_timestamps": True}, generate_kwargs={"num_beams": 1})
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": embed,
    "intfloat/e5-small-v2": embed,
    "cross-encoder/ms-marco-MiniLM-L6-v2": rerank,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classify_texts,
    "microsoft/resnet-50": classify_pictures,
    "google/vit-base-patch16-224": classify_pictures,
    "openai/whisper-tiny": whisper,
    "openai/whisper-base": whisper,
    "facebook/wav2vec2-base-960h": partial(transcribe, long_options={"chunk_length_s": 30}),
}


def main(wanted):
    """Each argument is a part of a model's name."""
    names = [name for part in wanted or [""] for name in MODELS if part.lower() in name.lower()]
    failed = not names
    for name in names:
        with tempfile.TemporaryDirectory() as place:
            try:
                opcarve.build(f"hf:{name}", task="auto", out=Path(place, "out"))
                with opcarve.load(Path(place, "out")) as network:
                    is_equal, words = MODELS[name](network, name)
            except opcarve.OpcarveError as error:
                is_equal, words = False, str(error)
        failed |= not is_equal
        print(f"{'ok' if is_equal else 'FAILED':6} {name}: {words}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
