"""A pretrained Whisper against transformers, on other audio than its build was verified on."""

import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import transformers

import opcarve
from opcarve.capture.sources import hub
from opcarve.runtime.tasks.audio import read_audio
from opcarve.tasks.shared.checkpoint import Checkpoint
from tasks.recipes import edit_json

NAME = "openai/whisper-tiny"
RATE = 16_000


def with_short_transcripts(folder):
    """Copy the model, with a limit on its transcripts.

    On the synthetic speech of a build it would repeat a syllable for 448 tokens, which is half of the build's time.
    """
    Checkpoint(f"hf:{NAME}")  # This fetches the tokenizer and the feature extractor.
    shutil.copytree(hub.download(NAME), folder)
    edit_json(folder / "generation_config.json", max_new_tokens=16)
    return folder


def test_transcripts_equal_the_reference(tmp_path, monkeypatch):
    saved = with_short_transcripts(tmp_path / "saved")
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples/keywords")
    voice = import_module("voice")  # The example's formant synthesiser says a few words.
    generator = torch.Generator().manual_seed(0)
    words = {word: read_audio(voice.say(word, generator), RATE, voice.RATE) for word in ("yeah", "no", "wow")}
    two_windows = np.concatenate([words["no"], np.zeros(30 * RATE, np.float32), words["yeah"]])

    assert opcarve.build(saved, task="auto", out=tmp_path / "out").verification.task.task == "transcribe"
    network = opcarve.load(tmp_path / "out")
    processor = transformers.AutoProcessor.from_pretrained(saved)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(saved)
    texts = set()
    for samples, language in ((words["wow"], "de"), (two_windows, None)):
        is_long = samples is two_windows
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
        (tokens,) = model.generate(features, language=language, return_timestamps=is_long)
        expected = processor.decode(tokens, skip_special_tokens=True)
        assert network.transcribe(samples, language=language) == expected
        texts.add(expected.strip())
    assert len(texts - {""}) == 2
