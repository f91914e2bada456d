"""The runtime of `--task transcribe`: speech to text.

speech_model.py   what the two kinds of model share
ctc.py            CTC models, such as wav2vec 2.0
whisper.py        Whisper, with its spectrogram.py and timestamps.py
"""

from collections.abc import Callable, Mapping
from typing import Any

from ....common import extras
from ....common.task_registry import AUDIO
from ..audio import open_audio
from ..base import Listener, Progress, TaskNetwork
from ..rows import RowMapper
from .ctc import CtcModel
from .speech_model import SpeechModel
from .whisper import Whisper


class Transcriber(TaskNetwork):
    """A loaded build that transcribes speech of any length."""

    task = "transcribe"

    def set_up(self) -> None:
        self.sampling_rate: int = self.settings["sampling_rate"]
        self.speech_model: SpeechModel = CtcModel(self) if "ctc" in self.settings else Whisper(self)

    @classmethod
    def required_packages(cls, settings: Mapping[str, Any]) -> list[str]:
        return ["av"] if "ctc" in settings else ["tokenizers", "av"]

    def transcribe(
        self,
        audio: Any,
        *,
        language: str | None = None,
        sampling_rate: int | None = None,
        progress: Progress | None = None,
        on_text: Callable[[str], None] | None = None,
    ) -> str:
        """Return the text of a path, a file's bytes, an open file, or samples at the model's rate or `sampling_rate`.

        `language` is a code or an English name; without it Whisper detects the language. After each window of audio,
        `progress(done, total)` gets the seconds, and `on_text` the new part of the text.
        """
        text = ""
        model = self.speech_model
        with open_audio(audio, self.sampling_rate, sampling_rate, any_scale=model.normalizes) as recording:
            for transcript in model.transcribe(recording, language):
                if on_text:
                    on_text(transcript.text[len(text) :])
                if progress:
                    progress(transcript.done_seconds, transcript.total_seconds)
                text = transcript.text
        return text

    def run_from_flags(self, listener: Listener, *, audio: list[str], language: str | None = None) -> list[Any]:
        texts = []
        for file in audio:
            texts.append(self.transcribe(file, language=language, progress=listener.progress, on_text=listener.text))
            listener.text("\n")
        return texts

    def row_mapper(self, **flags: Any) -> RowMapper:
        extras.require("speech", "reading audio")
        self.speech_model.check_language(flags.get("language"))
        return RowMapper(
            inputs=(AUDIO,),
            columns={"transcript": str},
            answer=lambda recordings: [[self.transcribe(recording, **flags) for recording in recordings]],
            batch_rows=1,
        )
