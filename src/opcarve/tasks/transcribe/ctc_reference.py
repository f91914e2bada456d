"""A CTC model as its user would have run it, through transformers' pipeline, and our windows held against that."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.audio import open_audio
from opcarve.runtime.tasks.transcribe.ctc import CtcModel
from opcarve.tasks.recipe import Comparison
from opcarve.tasks.transcribe.speech import are_close, has_tie, swelling_babble


@dataclass(frozen=True, kw_only=True)
class Reference:
    model: Any
    extractor: Any
    tokenizer: Any
    window_frames: int

    @property
    def frame(self) -> int:
        return int(self.model.config.inputs_to_logits_ratio)

    @property
    def window(self) -> int:
        return self.window_frames * self.frame

    @property
    def stride(self) -> int:
        """The pipeline's default, in whole frames. Given in seconds, it would round a tie either way."""
        return round(self.window_frames / 6) * self.frame

    def first_window(self, samples: Array) -> Tensor:
        encoded = self.extractor(
            samples[: self.window], sampling_rate=self.extractor.sampling_rate, return_tensors="pt"
        )
        values: Tensor = encoded.input_values
        return values

    def transcribe(self, samples: Array) -> tuple[str, bool]:
        """The text, and whether rounding may have chosen one of its tokens."""
        from transformers import pipeline

        rate, ties = self.extractor.sampling_rate, []
        chunks = {"chunk_length_s": self.window / rate, "stride_length_s": self.stride / rate}
        parts = {"model": self.model, "feature_extractor": self.extractor, "tokenizer": self.tokenizer}
        with (
            quiet_transformers(),
            self.model.register_forward_hook(lambda _module, _inputs, output: ties.append(has_tie(output.logits))),
        ):
            recognizer = pipeline("automatic-speech-recognition", **parts, device="cpu")
            return recognizer(samples, **(chunks if len(samples) > self.window else {}))["text"], any(ties)


class _Script:
    """Takes the model's place on either side: it gives seeded logits, and records the inputs."""

    def __init__(self, model: Any) -> None:
        self._model, self._generator = model, np.random.default_rng(0)
        self.inputs: list[Array] = []

    def logits(self, input_values: Array) -> Array:
        self.inputs.append(input_values)
        frames = int(self._model._get_feat_extract_output_lengths(input_values.shape[1]))
        logits = self._generator.standard_normal((1, frames, self._model.config.vocab_size), np.float32)
        repeats = np.flatnonzero(self._generator.random(frames - 1) < 0.3)
        logits[0, repeats + 1] = logits[0, repeats]
        return logits

    def forward(self, input_values: Tensor, **_: Any) -> SimpleNamespace:
        return SimpleNamespace(logits=torch.from_numpy(self.logits(input_values.numpy())))


def _difference(ctc: CtcModel, reference: Reference, length: int) -> str | None:
    rate, ours, theirs = reference.extractor.sampling_rate, _Script(reference.model), _Script(reference.model)
    samples = swelling_babble(length, rate)
    model = copy.copy(reference.model)
    model.forward = theirs.forward
    expected, _ = replace(reference, model=model).transcribe(samples)
    scripted: Any = copy.copy(ctc)
    scripted.entry = ours.logits
    with open_audio(samples, rate) as recording:
        *_, (_, _, text) = scripted.transcribe(recording, None)
    if len(ours.inputs) != len(theirs.inputs) or not all(map(are_close, ours.inputs, theirs.inputs)):
        return "the model's input differs"
    return None if text == expected else "the transcript differs"


def compare_scripted(ctc: CtcModel, reference: Reference, shortest: int) -> Iterator[Comparison]:
    """Both sides of each length at which a window is added, exactly, and without the seconds that a window takes."""
    window, step = reference.window, reference.window - 2 * reference.stride
    for length in (shortest, window, window + 1, window + step, window + step + 1, window + 5 * step // 2):
        label = f"audio of {length:,} samples, with seeded logits"
        yield Comparison(label=label, difference=_difference(ctc, reference, length), exact=True)
