"""Reading `--samples`: a path or a list becomes the user's raw inputs, each under the label that messages give it.

Every build and `bench` read their samples here. What comes out is still raw: strings, the Paths of files, or whatever
a list held. A task's recipe preprocesses those, and without a task media.py does. In either case user_samples.py then
fits the tensors to the model.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opcarve.common.media_files import AUDIO_SUFFIXES, IMAGE_SUFFIXES, walk_visible
from opcarve.common.paths import user_path
from opcarve.common.records import manifest
from opcarve.errors import InputError
from opcarve.reference.samples import MAX_SAMPLES, round_robin, too_many_samples
from opcarve.runtime import answers
from opcarve.runtime.tasks.text import checked_text

ARRAY_SUFFIXES = (".npz", ".npy")
_MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES)
MAX_TEXT_BYTES = 64 << 20

RawSamples = Mapping[str, Any]
"""Raw inputs by label."""


def files_by_folder(root: Path) -> Iterator[list[Path]]:
    """Yield the files of arrays, images and audio in `root` and in each folder under it, a folder at a time."""

    def refuse(error: OSError) -> None:
        raise InputError(f"--samples: cannot read {error.filename}: {error.strerror}; check its permissions")

    for folder, subfolders, names in walk_visible(root, refuse):
        # A build that was written among the samples has arrays of its own.
        if folder != root and {manifest.FILE, answers.FILE} <= set(names):
            subfolders.clear()
            continue
        files = [folder / name for name in names]
        yield [file for file in files if file.suffix.lower() in (*ARRAY_SUFFIXES, *_MEDIA_SUFFIXES)]


def files_at(path: Path) -> list[Path]:
    """Return a file itself, or the files that hold samples in a folder and in the folders under it.

    The folders take turns, so that the first samples, on which a build is calibrated, come from every class.
    """
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a long name.
        return [path]
    by_folder = []
    count = 0
    for files in files_by_folder(path):
        by_folder.append(files)
        count += len(files)
        if count > MAX_SAMPLES:
            raise too_many_samples(str(path))
    if not count:
        raise InputError(
            f"{path} holds no samples; put .npz files in it, or images or audio for a Hugging Face model. "
            "Texts go in one file, a sample a line"
        )
    return round_robin(by_folder)


def _read_lines(path: Path) -> dict[str, str]:
    """Return the lines of a text file that are not blank, by label."""
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    if len(content) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_TEXT_BYTES >> 20} MiB; give a part of it")
    not_text = InputError(
        f"{path} is neither an .npz nor Unicode text, and is not named as an image or audio is; give an .npz, save the "
        "text as UTF-8, or give the file its format's usual suffix"
    )
    try:
        text = content.decode(json.detect_encoding(content)).rstrip("\x1a")  # DOS ends a file with that character.
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    numbered = enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1)
    lines = {f"line {number} of {path}": line for number, line in numbered if line}
    if not lines:
        raise InputError(f"{path} is empty; write a sample on each line")
    if len(lines) > MAX_SAMPLES:
        raise too_many_samples(str(path))
    return lines


def _are_files(items: Sequence[Any]) -> bool:
    return all(isinstance(item, os.PathLike) for item in items)


def list_items(source: Any) -> list[Any]:
    """Return what `--samples` names: the files at a path, the files in a list of Paths, or any other list's items."""
    if isinstance(source, str | os.PathLike):
        files = files_at(user_path(source))
    else:
        if not isinstance(source, Iterable) or isinstance(source, torch.Tensor | np.ndarray | Mapping):
            kind = type(source).__name__
            raise InputError(f"samples is a {kind}; give a path, or a list of argument tuples or strings")
        items = list(islice(source, MAX_SAMPLES + 1))
        if not items:
            raise InputError("samples is empty; give at least one, or leave it out")
        if len(items) > MAX_SAMPLES:
            raise too_many_samples("samples")
        if not _are_files(items):
            return items
        files = [user_path(item) for item in items]
    for file in files:
        if not os.path.lexists(file):
            raise InputError(f"--samples: {file} does not exist; check the path")
    return files


def array_files(items: Sequence[Any]) -> list[Path]:
    """Return the .npz and .npy files among the result of `list_items`."""
    return [file for file in items if file.suffix.lower() in ARRAY_SUFFIXES] if _are_files(items) else []


def label_items(items: Sequence[Any]) -> RawSamples:
    """Return the result of `list_items` by label, with each text file replaced by its lines."""
    if not _are_files(items):
        return {f"samples[{index}]": item for index, item in enumerate(items)}
    samples: dict[str, Any] = {}
    for file in items:
        samples |= {f"the sample {file}": file} if file.suffix.lower() in _MEDIA_SUFFIXES else _read_lines(file)
    return samples


def read_raw_samples(source: Any) -> RawSamples:
    """Return the samples of a task, which takes no files of arrays. A `source` of None gives none."""
    if source is None:
        return {}
    items = list_items(source)
    if arrays := array_files(items):
        raise InputError(
            f"--samples: {arrays[0]} holds arrays, and a task takes raw inputs; give text, images or audio"
        )
    return label_items(items)


def as_texts(samples: RawSamples) -> dict[str, str]:
    """Return the samples for a model of text, or refuse one that is something else."""
    for label, sample in samples.items():
        if not isinstance(sample, str):
            raise InputError(f"{label} is not text, which this model takes; give a text file with a sample a line")
    return {label: checked_text(sample, label) for label, sample in samples.items()}


def _as_media(samples: RawSamples, suffixes: tuple[str, ...], kind: str) -> dict[str, Any]:
    """Return the files with one of `suffixes`, and whatever is held in memory.

    Files of the other medium are left out, as an album's cover is. Any other text is refused.
    """

    def wrong_kind(label: str) -> InputError:
        return InputError(f"{label} is not {kind}, which this model takes; give a folder of such files")

    media = {}
    for label, sample in samples.items():
        if not isinstance(sample, str | os.PathLike):
            media[label] = sample
        elif (suffix := Path(sample).suffix.lower()) in suffixes:
            media[label] = user_path(sample)
        elif suffix not in _MEDIA_SUFFIXES:
            raise wrong_kind(label)
    if samples and not media:
        raise wrong_kind(next(iter(samples)))
    return media


def as_pictures(samples: RawSamples) -> dict[str, Any]:
    """Return the samples for a model of pictures, as sources that `read_picture` takes."""
    return _as_media(samples, IMAGE_SUFFIXES, "a picture")


def as_recordings(samples: RawSamples) -> dict[str, Any]:
    """Return the samples for a model of audio, as sources that `read_audio` takes."""
    return _as_media(samples, AUDIO_SUFFIXES, "audio")
