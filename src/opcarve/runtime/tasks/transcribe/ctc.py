"""A CTC model: the best token of each frame, with repeats and blanks dropped."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.base import TaskNetwork

ENTRY = "logits"
CONTEXT_SHARE = 6
"""Of a window of long audio, a sixth at each end is only context for the rest, as in transformers' pipeline."""


class Ctc:
    def __init__(self, network: TaskNetwork) -> None:
        settings = network.settings["ctc"]
        self._entry, self._rate = network.entries[ENTRY], network.settings["sampling_rate"]
        self._pieces: list[str] = settings["pieces"]
        """The text of each token. The blank's is empty."""
        self._replacements: list[list[str]] = settings["replacements"]
        self._normalizes: bool = settings["normalizes"]
        self._lower_case: bool = settings["lower_case"]
        self._shortest: int = settings["shortest"]
        self._frame: int = settings["samples_per_frame"]
        self._window_frames: int = settings["window_frames"]

    def input_values(self, samples: Array) -> Array:
        return np.asarray((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7) if self._normalizes else samples)

    def text_of(self, frames: Iterable[int]) -> str:
        text = "".join(self._pieces[token] for token, _ in groupby(frames)).strip()
        text = text.lower() if self._lower_case else text
        for old, new in self._replacements:
            text = text.replace(old, new)
        return text

    def transcripts(self, samples: Array, language: str | None) -> Iterator[tuple[float, str]]:
        if language is not None:
            raise InputError("a CTC model cannot be told the language; leave it out")
        if len(samples) < self._shortest:
            raise InputError(
                f"the audio lasts {1000 * len(samples) / self._rate:.3g} ms, and the model needs "
                f"{1000 * self._shortest / self._rate:.3g} ms; give a longer recording"
            )
        window, context = self._window_frames * self._frame, round(self._window_frames / CONTEXT_SHARE)
        frames: list[int] = []
        for start in range(0, len(samples), window - 2 * context * self._frame):
            part, is_last = samples[start : start + window], start + window >= len(samples)
            best = self._entry(self.input_values(part)[None])[0].argmax(axis=-1)
            frames += best[context if start else 0 : None if is_last else self._window_frames - context].tolist()
            yield 1 if is_last else (start + window - context * self._frame) / len(samples), self.text_of(frames)
            if is_last:
                return
