"""Greedy CTC decoding: the best token of each frame, with repeats and blanks dropped."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from ....errors import InputError
from ...arrays import Array
from ..audio import Recording
from ..base import TaskNetwork
from ..windows import Signal
from .speech_model import PartialTranscript, greedy_tokens

ENTRY = "logits"
STRIDE_DIVISOR = 6
"""Long audio is cut into overlapping windows, and a sixth at each end of one is dropped, as in transformers."""


class CtcModel:
    """A CTC model that takes the waveform, decoded as by transformers' pipeline."""

    def __init__(self, network: TaskNetwork) -> None:
        settings = network.settings["ctc"]
        self.entry = network.entries[ENTRY]
        self.normalizes: bool = settings["normalizes"]
        self._rate: int = network.settings["sampling_rate"]
        self._token_texts: list[str] = settings["pieces"]
        """The text of each token. The blank's is empty."""
        self._replacements: list[list[str]] = settings["replacements"]
        """Pairs of an old and a new text, which clean up the spaces before punctuation."""
        self._lower_case: bool = settings["lower_case"]
        self._min_samples: int = settings["shortest"]
        self._samples_per_frame: int = settings["samples_per_frame"]
        self._window_frames: int = settings["window_frames"]

    def _frame_tokens(self, samples: Array) -> Array:
        """Return the best token of each frame of one window."""
        if self.normalizes:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        return greedy_tokens(self.entry(samples[None])[0])

    def _detokenize(self, tokens: Iterable[int]) -> str:
        text = "".join(piece for piece, _ in groupby(self._token_texts[token] for token in tokens)).strip()
        if self._lower_case:
            text = text.lower()
        for old, new in self._replacements:
            text = text.replace(old, new)
        return text

    def _settled_part(self, text: str) -> str:
        """Return the text without any ending that more text could turn into something that is replaced."""
        prefixes = [old[:length] for old, _ in self._replacements for length in range(1, len(old))]
        return text.removesuffix(max(filter(text.endswith, prefixes), key=len, default=""))

    def check_language(self, language: str | None) -> None:
        if language is not None:
            raise InputError("a CTC model cannot be told the language; leave it out")

    def transcribe(self, recording: Recording, language: str | None) -> Iterator[PartialTranscript]:
        """Yield the transcript so far after each window."""
        self.check_language(language)
        samples = Signal(recording.blocks)
        seconds = recording.seconds
        if samples.length < self._min_samples:
            raise InputError(
                f"the audio lasts {1000 * seconds:.3g} ms, and the model needs "
                f"{1000 * self._min_samples / self._rate:.3g} ms; give a longer recording"
            )
        stride_frames = round(self._window_frames / STRIDE_DIVISOR)
        stride = stride_frames * self._samples_per_frame
        window = self._window_frames * self._samples_per_frame
        tokens: list[int] = []
        for start in range(0, samples.length, window - 2 * stride):
            is_last = start + window >= samples.length
            first_kept = stride_frames if start else 0
            end_of_kept = None if is_last else self._window_frames - stride_frames
            frames = self._frame_tokens(samples.take(start, start + window))[first_kept:end_of_kept]
            tokens += (token for token, _ in groupby(frames.tolist()))
            if is_last:
                yield PartialTranscript(seconds, seconds, self._detokenize(tokens))
                return
            done_seconds = (start + window - stride) / self._rate
            yield PartialTranscript(done_seconds, seconds, self._settled_part(self._detokenize(tokens)))
