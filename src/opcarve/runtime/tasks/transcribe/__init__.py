"""Speech to text."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.audio import read_audio
from opcarve.runtime.tasks.base import Listener, Progress, TaskNetwork
from opcarve.runtime.tasks.transcribe.ctc import Ctc
from opcarve.runtime.tasks.transcribe.whisper import Whisper


class Method(Protocol):
    def transcripts(self, samples: Array, language: str | None) -> Iterator[tuple[float, str]]:
        """After each window of the audio, the share of it that has been heard, and all the text so far."""


class Transcriber(TaskNetwork):
    task = "transcribe"

    def set_up(self) -> None:
        self.sampling_rate: int = self.settings["sampling_rate"]
        self.method: Method = Ctc(self) if "ctc" in self.settings else Whisper(self)

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        sampling_rate: int | None = None,
        progress: Progress | None = None,
        on_text: Callable[[str], None] | None = None,
    ) -> str:
        """The text of a path, a file's bytes, or samples at the model's rate or at `sampling_rate`.

        `language` is a code or an English name; without it Whisper detects the language. Of long audio,
        `progress(done, total)` gets the seconds, and `on_text` each new part of the text.
        """
        samples = read_audio(audio, self.sampling_rate, sampling_rate)
        seconds, text = len(samples) / self.sampling_rate, ""
        for share, longer in self.method.transcripts(samples, language):
            if on_text:
                on_text(longer[len(text) :])
            if progress:
                progress(share * seconds, seconds)
            text = longer
        return text

    def answer(self, listener: Listener, *, audio: list[str], language: str | None = None) -> list[Any]:
        texts = []
        for file in audio:
            texts.append(self.transcribe(file, language=language, progress=listener.progress, on_text=listener.text))
            listener.text("\n")
        return texts


NETWORK = Transcriber
