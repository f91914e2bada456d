"""Speech to text."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from opcarve.runtime.tasks.audio import Recording, open_audio
from opcarve.runtime.tasks.base import Listener, Progress, TaskNetwork
from opcarve.runtime.tasks.transcribe.ctc import Ctc
from opcarve.runtime.tasks.transcribe.whisper import Whisper


class Method(Protocol):
    normalizes: bool
    """Whether the loudness of the audio makes no difference to the model."""

    def transcripts(self, recording: Recording, language: str | None) -> Iterator[tuple[float, float, str]]:
        """After each window: the seconds that are done, their total, and the text so far, which only grows."""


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
        """The text of a path, a file's bytes, an open file, or samples at the model's rate or at `sampling_rate`.

        `language` is a code or an English name; without it Whisper detects the language. Of long audio,
        `progress(done, total)` gets the seconds, and `on_text` each new part of the text.
        """
        text = ""
        with open_audio(audio, self.sampling_rate, sampling_rate, any_scale=self.method.normalizes) as recording:
            for done, total, longer in self.method.transcripts(recording, language):
                if on_text:
                    on_text(longer[len(text) :])
                if progress:
                    progress(done, total)
                text = longer
        return text

    def answer(self, listener: Listener, *, audio: list[str], language: str | None = None) -> list[Any]:
        texts = []
        for file in audio:
            texts.append(self.transcribe(file, language=language, progress=listener.progress, on_text=listener.text))
            listener.text("\n")
        return texts


NETWORK = Transcriber
