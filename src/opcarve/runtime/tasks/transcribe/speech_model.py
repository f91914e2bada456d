"""What the kinds of speech model have in common."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ....errors import OpcarveError
from ...arrays import Array
from ..audio import Recording


class PartialTranscript(NamedTuple):
    """The state of a transcription after one window of audio."""

    done_seconds: float
    total_seconds: float
    text: str
    """The text so far. Later windows only add to it."""


class SpeechModel(Protocol):
    """A speech model turns a recording into text, a window at a time."""

    normalizes: bool
    """Whether the loudness of the audio makes no difference to the model."""

    def check_language(self, language: str | None) -> None:
        """Refuse a language that the model cannot be told."""

    def transcribe(self, recording: Recording, language: str | None) -> Iterator[PartialTranscript]:
        """Yield the transcript so far after each window. The last one is complete."""


def greedy_tokens(logits: Array) -> Array:
    """Return the best token of each row. NumPy would take a NaN for the best, and give words that mean nothing."""
    if np.isnan(logits).any():
        raise OpcarveError("the model's logits are NaN for this audio; build it with a wider --precision")
    return np.asarray(logits.argmax(axis=-1))
