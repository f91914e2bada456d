"""What each task is timed on, how much work that is, and how far two runtimes' answers are apart."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opcarve.benchmarking.tasks.measured import NEW_TOKENS
from opcarve.errors import InputError
from opcarve.reference.raw_samples import as_pictures, as_texts
from opcarve.tasks.classify import takes_pictures
from opcarve.tasks.classify.text import given_texts
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.texts import TEXTS
from opcarve.tasks.transcribe.speech import given_sounds

DEFAULT_TEXTS = TEXTS * 16
DEFAULT_PROMPT = TEXTS[4]


def _cosine_distance(answers: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest."""
    ours, theirs = np.array(answers, np.float64), np.array(expected, np.float64)
    cosines = (ours * theirs).sum(axis=1) / (np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1))
    return max(float(1 - cosines.min()), 0.0)


def _share_of_others(answers: Sequence[Any], expected: Sequence[Any]) -> float:
    return sum(ours != theirs for ours, theirs in zip(answers, expected, strict=True)) / len(expected)


def word_edits(words: Sequence[str], expected: Sequence[str]) -> int:
    """The fewest insertions, deletions and replacements that make one the other."""
    places, wanted = np.arange(len(expected) + 1), np.array(expected, str)
    row = places
    for word in words:
        best = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (wanted != word))])
        row = np.minimum.accumulate(best - places) + places  # Insertions, each from the cell before it.
    return int(row[-1])


def word_error_rate(answers: Sequence[str], expected: Sequence[str]) -> float:
    """Without regard to case or punctuation."""
    ours, theirs = ([re.findall(r"[\w']+", text.casefold()) for text in texts] for texts in (answers, expected))
    return sum(map(word_edits, ours, theirs)) / max(sum(map(len, theirs)), 1)


DIFFERENCES: dict[str, tuple[str, Callable[[Sequence[Any], Sequence[Any]], float]]] = {
    "embed": ("the largest cosine distance", _cosine_distance),
    "classify": ("the share of other best labels", _share_of_others),
    "generate": ("the word error rate", word_error_rate),
    "transcribe": ("the word error rate", word_error_rate),
}


@dataclass(frozen=True)
class Workload:
    inputs: Sequence[Any]
    amount: float
    unit: str


def workload_of(task: str, checkpoint: Checkpoint, samples: Mapping[str, Any]) -> Workload:
    is_of_pictures = task == "classify" and takes_pictures(checkpoint)
    if not samples and (is_of_pictures or task == "transcribe"):
        kind = "pictures" if is_of_pictures else "recordings"
        raise InputError(f"the time that this model takes depends on its inputs; give --samples, a folder of {kind}")
    if is_of_pictures:
        paths = [path.absolute() for path in as_pictures(samples).values()]
        return Workload(paths, len(paths), "pictures")
    if task == "transcribe":
        rate = checkpoint.load("AutoFeatureExtractor").sampling_rate
        sounds = list(given_sounds(samples, rate).values())
        return Workload(sounds, sum(map(len, sounds)) / rate, "seconds of audio")
    texts: list[Any] = list((given_texts(samples) if task == "classify" else as_texts(samples)).values())
    if task == "generate":
        return Workload(texts or [DEFAULT_PROMPT], max(len(texts), 1) * (NEW_TOKENS - 1), "tokens")
    return Workload(texts or list(DEFAULT_TEXTS), len(texts or DEFAULT_TEXTS), "texts")
