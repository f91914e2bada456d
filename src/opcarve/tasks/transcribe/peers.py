"""The runtimes that `bench` times as speech models.

faster-whisper is set to do the reference's work and no more: one beam, and no second attempts.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from opcarve.tasks.benchmark import Job, Peer, Session, transformers_peer

_WINDOW_SECONDS = 30


def _one_by_one(transcribe: Callable[[Any], str]) -> Session:
    return Session(lambda recordings: [transcribe(samples) for samples in recordings])


def own_session(network: Any) -> Session:
    """Return the session of a loaded build."""
    return _one_by_one(network.transcribe)


def _load_pipeline(job: Job) -> Session:
    from transformers import pipeline

    recognizer = pipeline("automatic-speech-recognition", str(job.model), dtype="float32", device="cpu")

    def transcribe(samples: Any) -> str:
        is_long = len(samples) > _WINDOW_SECONDS * recognizer.feature_extractor.sampling_rate
        options: dict[str, Any] = {}
        if recognizer.model.can_generate():
            options = {"generate_kwargs": {"num_beams": 1}, "return_timestamps": is_long}
        elif is_long:
            options = {"chunk_length_s": _WINDOW_SECONDS}
        return str(recognizer(samples, **options)["text"])

    return _one_by_one(transcribe)


def _compute_type(job: Job) -> str:
    return "int8" if job.is_quantised else "float32"


def _prepare_faster_whisper(job: Job, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter
    from transformers import AutoTokenizer

    TransformersConverter(str(job.model)).convert(str(folder), quantization=_compute_type(job), force=True)
    AutoTokenizer.from_pretrained(job.model).backend_tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(job.model / "preprocessor_config.json", folder)


def _load_faster_whisper(job: Job, folder: Path) -> Session:
    # CTranslate2 imports these for its converters if it can, and they would count towards its start and its memory.
    cast(Any, sys.modules).update(torch=None, transformers=None)
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder), device="cpu", compute_type=_compute_type(job), cpu_threads=job.threads)
    greedy = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
    # Without `multilingual`, it would encode the first window twice: once only to detect the language.
    language = {"multilingual": True, "language": "en"}

    def transcribe(samples: Any) -> str:
        is_short = len(samples) <= model.feature_extractor.n_samples
        segments, _ = model.transcribe(samples, without_timestamps=is_short, **language, **greedy)
        return "".join(segment.text for segment in segments)

    return _one_by_one(transcribe)


PEERS = {
    "transformers": transformers_peer(_load_pipeline),
    "faster-whisper": Peer(
        distribution="faster-whisper",
        prepare=_prepare_faster_whisper,
        load=_load_faster_whisper,
        settings=lambda job: f"{_compute_type(job)}, greedy",
    ),
}
