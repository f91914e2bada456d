"""A CTC model: the best token of each frame, with repeats and blanks dropped."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.audio import Recording
from opcarve.runtime.tasks.base import TaskNetwork
from opcarve.runtime.tasks.transcribe.greedy import likeliest
from opcarve.runtime.tasks.windows import Signal

ENTRY = "logits"
CONTEXT_SHARE = 6
"""Of a window of long audio, a sixth at each end is only context for the rest, as in transformers' pipeline."""


class Ctc:
    def __init__(self, network: TaskNetwork) -> None:
        settings = network.settings["ctc"]
        self.entry, self._rate = network.entries[ENTRY], network.settings["sampling_rate"]
        self._pieces: list[str] = settings["pieces"]
        """The text of each token. The blank's is empty."""
        self._replacements: list[list[str]] = settings["replacements"]
        self.normalizes: bool = settings["normalizes"]
        self._lower_case: bool = settings["lower_case"]
        self._shortest: int = settings["shortest"]
        self._frame: int = settings["samples_per_frame"]
        self._window_frames: int = settings["window_frames"]

    def input_values(self, samples: Array) -> Array:
        return np.asarray((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7) if self.normalizes else samples)

    def text_of(self, frames: Iterable[int]) -> str:
        text = "".join(piece for piece, _ in groupby(self._pieces[token] for token in frames)).strip()
        text = text.lower() if self._lower_case else text
        for old, new in self._replacements:
            text = text.replace(old, new)
        return text

    def _final_part(self, text: str) -> str:
        """The text without an end that more text could turn into something that is replaced."""
        beginnings = [old[:length] for old, _ in self._replacements for length in range(1, len(old))]
        return text.removesuffix(max(filter(text.endswith, beginnings), key=len, default=""))

    def transcripts(self, recording: Recording, language: str | None) -> Iterator[tuple[float, float, str]]:
        if language is not None:
            raise InputError("a CTC model cannot be told the language; leave it out")
        samples = Signal(recording.blocks)
        seconds = recording.seconds
        if samples.length < self._shortest:
            raise InputError(
                f"the audio lasts {1000 * seconds:.3g} ms, and the model needs "
                f"{1000 * self._shortest / self._rate:.3g} ms; give a longer recording"
            )
        window, context = self._window_frames * self._frame, round(self._window_frames / CONTEXT_SHARE)
        tokens: list[int] = []
        for start in range(0, samples.length, window - 2 * context * self._frame):
            is_last = start + window >= samples.length
            best = likeliest(self.entry(self.input_values(samples.take(start, start + window))[None])[0])
            frames = best[context if start else 0 : None if is_last else self._window_frames - context]
            tokens += (token for token, _ in groupby(frames.tolist()))
            if is_last:
                yield seconds, seconds, self.text_of(tokens)
                return
            done = (start + window - context * self._frame) / self._rate
            yield done, seconds, self._final_part(self.text_of(tokens))
