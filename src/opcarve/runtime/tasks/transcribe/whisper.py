"""Whisper: each window of 30 s is encoded, and its text written token by token, always the likeliest."""

import re
from collections.abc import Iterator

import numpy as np

from opcarve.errors import InputError, listed
from opcarve.runtime.tasks.audio import Recording
from opcarve.runtime.tasks.base import TaskNetwork
from opcarve.runtime.tasks.decoder import Decoder
from opcarve.runtime.tasks.text import load_tokenizer
from opcarve.runtime.tasks.transcribe.greedy import likeliest
from opcarve.runtime.tasks.transcribe.spectrogram import Spectrogram, scaled
from opcarve.runtime.tasks.transcribe.timestamps import Timestamps
from opcarve.runtime.tasks.windows import Signal

_SPELT_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


class Whisper:
    normalizes = False

    def __init__(self, network: TaskNetwork) -> None:
        settings = network.settings["whisper"]
        self._network, self._tokenizer = network, load_tokenizer(network)
        self.decoder = Decoder(network, settings["decoder"])
        self.spectrogram = Spectrogram(**settings["spectrogram"])
        self._timestamps = settings["timestamps"] and Timestamps(**settings["timestamps"])
        self._always_timestamps: bool = settings["always_timestamps"]
        self._languages: dict[str, int] = settings["languages"]
        """Tokens by code and by name. A model of English alone has none."""
        self._prompt: list[int | None] = settings["prompt"]
        """None stands for the language that is detected."""
        self._after_language: list[int] = settings["after_language"]
        """What follows a language that the caller names."""
        self._end: int = settings["end_token"]
        self._never = np.array(settings["suppressed"], np.intp)
        self._not_first = np.array(settings["suppressed_first"], np.intp)
        self._max_new_tokens: int = settings["max_new_tokens"]
        self._max_length: int = settings.get("max_length") or self.decoder.context

    def _prompt_for(self, language: str | None) -> list[int | None]:
        if language is None:
            return self._prompt
        name = str(language).strip().lower()
        if name in self._languages:
            return [self._prompt[0], self._languages[name], *self._after_language]
        if not self._languages and name in ("en", "english"):
            return self._prompt
        choices = listed(sorted(code for code in self._languages if len(code) <= 3) or ["en"], 120)
        raise InputError(f"the model does not know the language {language!r}; choose from {choices}")

    def _with_language(self, prompt: list[int | None]) -> list[int]:
        """A language that is not known is the likeliest after the first token, in the window that is encoded."""
        known = [token for token in prompt if token is not None]
        if len(known) < len(prompt):
            self.decoder.position = 0
            languages = sorted(set(self._languages.values()))
            known.insert(1, languages[self.decoder.feed(known[:1])[languages].argmax()])
        return known

    def _write(self, prompt: list[int], timestamps: Timestamps | None, windows_before: int) -> list[int]:
        # transformers adds the prompt's length to `max_length` at every window, and never takes it off again.
        max_length = min(self._max_length + (windows_before + 1) * len(prompt), self.decoder.context)
        self.decoder.position = 0
        written: list[int] = []
        while len(written) < min(self._max_new_tokens, max_length - len(prompt)):
            logits = self.decoder.feed(written[-1:] or prompt)
            logits[self._never] = -np.inf
            if not written:
                logits[self._not_first] = -np.inf
            if timestamps:
                timestamps.restrict(logits, written, self._end)
            if (token := int(likeliest(logits))) == self._end:
                break
            written.append(token)
        return written

    def transcripts(self, recording: Recording, language: str | None) -> Iterator[tuple[float, float, str]]:
        asked, size = self._prompt_for(language), self.spectrogram.window_frames
        mels = Signal(lambda: self.spectrogram.log_mels(recording.blocks()))
        total, timestamps, seconds = mels.length, self._timestamps, recording.seconds
        is_timed = total > size or self._always_timestamps
        if is_timed and not timestamps:
            raise InputError(
                f"the audio has {total:,} frames, and a model without no_timestamps_token_id in its "
                f"generation_config.json takes {size:,}; split it"
            )
        if timestamps and not is_timed:
            asked = [*asked, timestamps.first - 1]
        start, windows, tokens = 0, 0, list[int]()
        while start < total:
            window = scaled(mels.take(start, start + size), mels.peak)
            with self._network.turn:
                self.decoder.encode(np.pad(window, ((0, 0), (0, size - window.shape[1])))[None])
                prompt = self._with_language(asked)
                written = self._write(prompt, timestamps if is_timed else None, windows)
            asked, covered = [*prompt], window.shape[1]
            if timestamps:
                settled, covered = timestamps.settled(written, covered)
                written = [token for token in settled if token < timestamps.first]
            start, windows, tokens = start + covered, windows + 1, tokens + written
            text = _SPELT_TIMESTAMP.sub("", self._tokenizer.decode(tokens, skip_special_tokens=True))
            # A window may end inside a character, whose other bytes the next one brings.
            yield min(start / total, 1) * seconds, seconds, text if start >= total else text.rstrip("\ufffd")
