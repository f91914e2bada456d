"""A pretrained Whisper against transformers, on other audio than its build was verified on."""

from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import transformers

import opcarve

NAME = "openai/whisper-tiny"
RATE = 16_000


def test_transcripts_equal_the_reference(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples/keywords")
    voice = import_module("voice")  # The example's formant synthesiser says a few words.
    generator = torch.Generator().manual_seed(0)
    words = {word: voice.say(word, generator).numpy() for word in ("yeah", "no", "wow")}
    two_windows = np.concatenate([words["no"], np.zeros(30 * RATE, np.float32), words["yeah"]])

    assert opcarve.build(f"hf:{NAME}", task="auto", out=tmp_path).verification.task.task == "transcribe"
    network = opcarve.load(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(NAME)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(NAME)
    texts = set()
    for samples, language in ((words["wow"], None), (words["no"], "de"), (two_windows, "en")):
        is_long = samples is two_windows
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        (tokens,) = model.generate(features, language=language, return_timestamps=is_long)
        expected = processor.decode(tokens, skip_special_tokens=True)
        assert network.transcribe(samples, language=language) == expected
        texts.add(expected.strip())
    print(texts)
    assert len(texts - {""}) == 3
