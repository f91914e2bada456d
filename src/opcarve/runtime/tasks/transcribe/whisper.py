"""Whisper as a client of the generation engine: each window of 30 s is a request, whose text is decoded greedily."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from ....errors import InputError, listed
from ...arrays import Array
from ..audio import Recording
from ..base import TaskNetwork
from ..engine import open_engine
from ..engine.jobs import GREEDY, Job, logits_job
from ..text import load_tokenizer
from ..windows import Signal
from .spectrogram import Spectrogram, normalise_log_mels
from .speech_model import PartialTranscript
from .timestamps import Timestamps

_TIMESTAMP_TEXT = re.compile(r"<\|\d+\.\d+\|>")
_MAX_LANGUAGE_CODE_LENGTH = 3

_Prompt = list[int | None]
"""The tokens that open a window. None stands for the language, until that has been detected."""


class Whisper:
    """A Whisper model, decoded as by transformers' `generate`."""

    normalizes = False

    def __init__(self, network: TaskNetwork) -> None:
        settings = network.settings["whisper"]
        self._tokenizer = load_tokenizer(network)
        self.engine = open_engine(network, settings["decoder"])
        self.context_length: int = settings["decoder"]["context"]
        self._spectrogram = Spectrogram(**settings["spectrogram"])
        self._timestamps = Timestamps(**settings["timestamps"]) if settings["timestamps"] else None
        self._always_timestamps: bool = settings["always_timestamps"]
        self._languages: dict[str, int] = settings["languages"]
        """Each language's token, by code and by name. A model of English alone has none."""
        self._default_prompt: _Prompt = settings["prompt"]
        self._after_language: list[int] = settings["after_language"]
        """The tokens that follow a language that the caller names."""
        self._end_token: int = settings["end_token"]
        self._suppressed = np.array(settings["suppressed"], np.intp)
        self._suppressed_first = np.array(settings["suppressed_first"], np.intp)
        self._max_new_tokens: int = settings["max_new_tokens"]
        self._max_length: int = settings["max_length"] or self.context_length

    def _prompt_for(self, language: str | None) -> _Prompt:
        if language is None:
            return self._default_prompt
        name = str(language).strip().lower()
        if name in self._languages:
            return [self._default_prompt[0], self._languages[name], *self._after_language]
        if not self._languages and name in ("en", "english"):
            return self._default_prompt
        codes = sorted(code for code in self._languages if len(code) <= _MAX_LANGUAGE_CODE_LENGTH) or ["en"]
        raise InputError(f"the model does not know the language {language!r}; choose from {listed(codes, 120)}")

    def check_language(self, language: str | None) -> None:
        self._prompt_for(language)

    def next_logits(self, features: Array, prompt: list[int], reply: Sequence[int] = ()) -> Array:
        """Return the logits of the token after a prompt and the reply so far, in a window with these features."""
        job, rows = logits_job(np.array(prompt, np.int64), np.array(reply, np.int64), features)
        self.engine.complete([job])
        return rows[0]

    def _with_detected_language(self, features: Array, prompt: _Prompt) -> list[int]:
        """Fill in a missing language with the likeliest one after the first token."""
        tokens = [token for token in prompt if token is not None]
        if len(tokens) < len(prompt):
            languages = sorted(set(self._languages.values()))
            tokens.insert(1, languages[self.next_logits(features, tokens[:1])[languages].argmax()])
        return tokens

    def _decode_window(
        self, features: Array, prompt: list[int], timestamps: Timestamps | None, earlier_windows: int
    ) -> list[int]:
        """Return the tokens that follow the prompt in a window, without the end token."""

        def filter_logits(logits: Array, generated: list[int]) -> None:
            logits[self._suppressed] = -np.inf
            if not generated:
                logits[self._suppressed_first] = -np.inf
            if timestamps:
                timestamps.filter_logits(logits, generated, self._end_token)

        # transformers adds the prompt's length to `max_length` at every window, and never takes it off again.
        max_length = min(self._max_length + (earlier_windows + 1) * len(prompt), self.context_length)
        max_new_tokens = min(self._max_new_tokens, max_length - len(prompt))
        options = GREEDY | {"max_new_tokens": max_new_tokens, "eos_token_id": [self._end_token]}
        job = Job(tokens=np.array(prompt, np.int64), features=features, options=options, hook=filter_logits)
        self.engine.complete([job])
        return [token for token in job.completions[0].tokens if token != self._end_token]

    def transcribe(self, recording: Recording, language: str | None) -> Iterator[PartialTranscript]:
        """Yield the transcript so far after each window."""
        prompt = self._prompt_for(language)
        log_mels = Signal(lambda: self._spectrogram.log_mels(recording.blocks()))
        total_frames, window_frames = log_mels.length, self._spectrogram.window_frames
        timestamps = self._timestamps
        uses_timestamps = total_frames > window_frames or self._always_timestamps
        if uses_timestamps and not timestamps:
            raise InputError(
                f"the audio has {total_frames:,} frames, and a model without no_timestamps_token_id in its "
                f"generation_config.json takes {window_frames:,}; split it"
            )
        if timestamps and not uses_timestamps:
            prompt = [*prompt, timestamps.no_timestamps_token]
        seconds = recording.seconds
        text_tokens: list[int] = []
        start = windows = 0
        while start < total_frames:
            features = normalise_log_mels(log_mels.take(start, start + window_frames), log_mels.peak)
            covered = features.shape[1]
            features = np.ascontiguousarray(np.pad(features, ((0, 0), (0, window_frames - covered)))[None], np.float32)
            full_prompt = self._with_detected_language(features, prompt)
            generated = self._decode_window(features, full_prompt, timestamps if uses_timestamps else None, windows)
            prompt = [*full_prompt]  # Later windows keep the first one's language.
            if timestamps:
                segments, covered = timestamps.complete_segments(generated, covered)
                generated = [token for token in segments if token < timestamps.first]
            text_tokens += generated
            start += covered
            windows += 1
            text = _TIMESTAMP_TEXT.sub("", self._tokenizer.decode(text_tokens, skip_special_tokens=True))
            if start < total_frames:  # A window may end inside a character, whose other bytes the next one brings.
                text = text.rstrip("\ufffd")
            yield PartialTranscript(min(start / total_frames, 1) * seconds, seconds, text)
