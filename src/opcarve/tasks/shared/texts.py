"""`--samples` for a task: raw inputs by label."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from opcarve.common.files import user_path
from opcarve.errors import InputError
from opcarve.reference import media
from opcarve.reference import user_samples as given
from opcarve.runtime.tasks.text import checked_text

MEDIA = (*media.IMAGES, *media.SOUNDS)

TEXTS = (
    "The ferry leaves at six.",
    "Yes",
    "  Two  spaces,\ta tab\nand a new line, with CAPITALS and 3.14159. ",
    "Ça coûte 5 € à Zürich. Привет, 世界! 🙂",
    "I did not expect to like the film, and for the first hour I did not; then the story found its feet, the actors "
    "stopped shouting, and by the end I was sorry to leave.",
    "How many people live in the city by the river?",
)
"""What every task on text is verified on, before the user's own samples."""


def _from_files(files: Iterable[Path]) -> dict[str, Any]:
    samples: dict[str, Any] = {}
    for file in files:
        if not os.path.lexists(file):
            raise InputError(f"--samples: {file} does not exist; check the path")
        if file.suffix.lower() in (".npz", ".npy"):
            raise InputError(f"--samples: {file} holds arrays, and a task takes raw inputs; give text, images or audio")
        samples |= {f"the sample {file}": file} if file.suffix.lower() in MEDIA else media.read_lines(file)
    return samples


def read_samples(source: Any) -> dict[str, Any]:
    if source is None:
        return {}
    if isinstance(source, str | os.PathLike):
        return _from_files(given.files_at(user_path(source)))
    items = given.listed_items(source)
    if all(isinstance(item, os.PathLike) for item in items):
        return _from_files(map(user_path, items))
    return {f"samples[{place}]": item for place, item in enumerate(items)}


def only_texts(samples: Mapping[str, Any]) -> dict[str, str]:
    for label, sample in samples.items():
        if not isinstance(sample, str):
            raise InputError(f"{label} is not text, which this model takes; give a text file with a sample a line")
    return {label: checked_text(sample, label) for label, sample in samples.items()}


def texts_among(samples: Mapping[str, Any]) -> dict[str, str]:
    """The standard texts, then the user's samples, which must all be text."""
    return {f"the text {text[:24]!r}": text for text in TEXTS} | only_texts(samples)


def media_among(samples: Mapping[str, Any], suffixes: tuple[str, ...], kind: str) -> dict[str, Any]:
    """The samples for a model of pictures or audio: files with one of `suffixes`, and whatever is held in memory.

    Files of the other medium are left out, as an album's cover is. Any other text is refused.
    """
    found = {}
    for label, sample in samples.items():
        if not isinstance(sample, str | os.PathLike):
            found[label] = sample
        elif (suffix := Path(sample).suffix.lower()) in suffixes:
            found[label] = user_path(sample)
        elif suffix not in MEDIA:
            raise _wrong_kind(label, kind)
    if samples and not found:
        raise _wrong_kind(next(iter(samples)), kind)
    return found


def files_among(samples: Mapping[str, Any], suffixes: tuple[str, ...], kind: str) -> dict[str, Path]:
    """As `media_among`, for work that another process does, which needs files."""
    found = media_among(samples, suffixes, kind)
    if held := [label for label, sample in found.items() if not isinstance(sample, Path)]:
        raise InputError(f"{held[0]} is not a file; save it, and give its path")
    return found


def _wrong_kind(label: str, kind: str) -> InputError:
    return InputError(f"{label} is not {kind}, which this model takes; give a folder of such files")
