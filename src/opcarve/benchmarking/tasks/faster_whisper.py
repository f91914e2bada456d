"""faster-whisper on CTranslate2, set to do the reference's work and no more: one beam, and no second attempts."""

import shutil
import sys
from pathlib import Path
from typing import Any, cast

from opcarve.benchmarking.tasks.peers import Job, Session, TaskPeer


def _precision(job: Job) -> str:
    return "int8" if job.is_narrow else "float32"


def prepare(job: Job, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter
    from transformers import AutoTokenizer

    TransformersConverter(str(job.model)).convert(str(folder), quantization=_precision(job), force=True)
    AutoTokenizer.from_pretrained(job.model).backend_tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(job.model / "preprocessor_config.json", folder)


def load(job: Job, folder: Path) -> Session:
    # CTranslate2 imports these for its converters if it can, and they would count towards its start and its memory.
    cast(Any, sys.modules).update(torch=None, transformers=None)
    from faster_whisper import WhisperModel

    model = WhisperModel(str(folder), device="cpu", compute_type=_precision(job), cpu_threads=job.threads)
    greedy = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}

    def transcribe(samples: Any) -> str:
        is_short = len(samples) <= model.feature_extractor.n_samples
        # Without `multilingual`, it would encode the first window twice: once only to detect the language.
        language = {"multilingual": True, "language": "en"}
        segments, _ = model.transcribe(samples, without_timestamps=is_short, **language, **greedy)
        return "".join(segment.text for segment in segments)

    return Session(lambda sounds: [transcribe(samples) for samples in sounds])


PEER = TaskPeer(
    distribution="faster-whisper", prepare=prepare, load=load, settings=lambda job: f"{_precision(job)}, greedy"
)
