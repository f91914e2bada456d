"""The reference of a CTC model, transformers' pipeline, and an exact comparison of our windows with its chunks."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.audio import open_audio
from opcarve.runtime.tasks.transcribe.ctc import CtcModel
from opcarve.tasks.recipe import Comparison
from opcarve.tasks.transcribe.speech import features_are_close, has_tie, swelling_speech


class Transcript(NamedTuple):
    """The pipeline's answer for one recording."""

    text: str
    has_tie: bool
    """Whether rounding may have chosen one of its tokens."""


@dataclass(frozen=True, kw_only=True)
class Reference:
    """The parts of transformers' pipeline, which cuts long audio into chunks of the build's window."""

    model: Any
    extractor: Any
    tokenizer: Any
    window_frames: int

    @property
    def samples_per_frame(self) -> int:
        return int(self.model.config.inputs_to_logits_ratio)

    @property
    def window(self) -> int:
        """The samples of one window."""
        return self.window_frames * self.samples_per_frame

    @property
    def stride(self) -> int:
        """The pipeline's default stride in samples, made whole frames, since it would round half a frame either way."""
        return round(self.window_frames / 6) * self.samples_per_frame

    def first_window(self, samples: Array) -> Tensor:
        """Return the model's input for the first window of a recording."""
        encoded = self.extractor(
            samples[: self.window], sampling_rate=self.extractor.sampling_rate, return_tensors="pt"
        )
        values: Tensor = encoded.input_values
        return values

    def transcribe(self, samples: Array) -> Transcript:
        """Run the pipeline on a recording."""
        from transformers import pipeline

        rate = self.extractor.sampling_rate
        chunking = {}
        if len(samples) > self.window:
            chunking = {"chunk_length_s": self.window / rate, "stride_length_s": self.stride / rate}
        ties = []
        parts = {"model": self.model, "feature_extractor": self.extractor, "tokenizer": self.tokenizer}
        with (
            quiet_transformers(),
            self.model.register_forward_hook(lambda _module, _inputs, output: ties.append(has_tie(output.logits))),
        ):
            recognizer = pipeline("automatic-speech-recognition", **parts, device="cpu")
            text = recognizer(samples, **chunking)["text"]
        return Transcript(text, any(ties))


class _ScriptedModel:
    """A scripted model takes the real one's place on either side. It gives seeded logits, and records its inputs."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._generator = np.random.default_rng(0)
        self.inputs: list[Array] = []

    def logits(self, input_values: Array) -> Array:
        self.inputs.append(input_values)
        frames = int(self._model._get_feat_extract_output_lengths(input_values.shape[1]))
        logits = self._generator.standard_normal((1, frames, self._model.config.vocab_size), np.float32)
        # Some frames repeat the one before, so that there is something to collapse.
        repeats = np.flatnonzero(self._generator.random(frames - 1) < 0.3)
        logits[0, repeats + 1] = logits[0, repeats]
        return logits

    def forward(self, input_values: Tensor, **_: Any) -> SimpleNamespace:
        return SimpleNamespace(logits=torch.from_numpy(self.logits(input_values.numpy())))


def _difference(ctc: CtcModel, reference: Reference, length: int) -> str | None:
    """Transcribe `length` samples on both sides with scripted models, and describe any difference."""
    rate = reference.extractor.sampling_rate
    ours, theirs = _ScriptedModel(reference.model), _ScriptedModel(reference.model)
    samples = swelling_speech(length, rate)
    model = copy.copy(reference.model)
    model.forward = theirs.forward
    expected = replace(reference, model=model).transcribe(samples)
    scripted: Any = copy.copy(ctc)
    scripted.entry = ours.logits
    with open_audio(samples, rate) as recording:
        *_, actual = scripted.transcribe(recording, None)
    if len(ours.inputs) != len(theirs.inputs) or not all(map(features_are_close, ours.inputs, theirs.inputs)):
        return "the model's input differs"
    return None if actual.text == expected.text else "the transcript differs"


def compare_scripted(ctc: CtcModel, reference: Reference, min_samples: int) -> Iterator[Comparison]:
    """Compare on both sides of each length at which a window is added.

    Seeded logits make that exact at any precision, and spare the seconds that the model takes for a window.
    """
    window = reference.window
    step = window - 2 * reference.stride
    for length in (min_samples, window, window + 1, window + step, window + step + 1, window + 5 * step // 2):
        label = f"audio of {length:,} samples, with seeded logits"
        yield Comparison(label=label, difference=_difference(ctc, reference, length), exact=True)
