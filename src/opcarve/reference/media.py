"""Texts, images and sounds as the inputs of a Hugging Face model, by way of its own tokenizer or processor."""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.model import Captured
from opcarve.capture.sources import hub
from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.common import extras
from opcarve.errors import InputError, cause_of
from opcarve.reference.samples import MAX_SAMPLES, too_many_samples
from opcarve.runtime.tasks.audio import read_audio
from opcarve.runtime.tasks.pictures import read_picture

IMAGES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"),
    *(".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".tga"),
)
SOUNDS = (
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".mp2", ".m4a", ".m4b", ".aac", ".ac3", ".aif", ".aiff"),
    *(".aifc", ".amr", ".au", ".caf", ".mka", ".sph", ".wma", ".wv"),
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".ogv", ".wmv", ".flv", ".3gp"),
)
"""Those of videos are among them, for their sound tracks."""
MAX_TEXT_BYTES = 64 << 20

_Batch = tuple[str, Mapping[str, Any]]
"""A label, and inputs by name."""


def read_lines(path: Path) -> dict[str, str]:
    """The lines of a text file that are not blank, each under its label."""
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_TEXT_BYTES >> 20} MiB; give a part of it")
    not_text = InputError(
        f"{path} is neither an .npz nor Unicode text, and is not named as an image or audio is; give an .npz, save the "
        "text as UTF-8, or give the file its format's usual suffix"
    )
    try:
        text = data.decode(json.detect_encoding(data)).rstrip("\x1a")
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


def _location(captured: Captured) -> str | None:
    """The hub's name or the folder that the model, or the Hugging Face model inside it, was loaded from."""
    if captured.label.startswith("hf:"):
        return captured.label.removeprefix("hf:")
    names = (getattr(getattr(each, "config", None), "name_or_path", None) for each in captured.eager.modules())
    return next(filter(None, names), None)


def _processor(captured: Captured, loader: str, kind: str, label: str, takes: Sequence[str]) -> tuple[Any, str]:
    """What transformers' class `loader` loads for the model, and the input, one of `takes`, that it fills."""
    location, main = _location(captured), next((name for name in takes if name in captured.inputs), None)
    if not location or not main:
        needed = f"a Hugging Face model with the input {' or '.join(takes)}"
        raise InputError(f"{label} is {kind}, which only {needed} can take; give arrays in an .npz")
    import transformers

    with quiet_transformers():
        folder = location if os.path.isdir(location) else hub.download_processors(location)  # noqa: PTH112
        try:
            return getattr(transformers, loader).from_pretrained(folder), main
        except Exception as error:
            remedy = "save it beside the model, or give arrays in an .npz"
            raise InputError(f"cannot load the {loader} of {location}: {cause_of(error)}; {remedy}") from error


def _fitting(captured: Captured, name: str, axis: int, length: int = 0) -> int:
    """The least length from `length` on that an input's axis takes, or else the greatest that it takes."""
    if (lengths := captured.ranges.get((name, axis))) is None:
        return int(captured.inputs[name].shape[axis])
    least, greatest = lengths
    return min(math.ceil(max(length, least) / lengths.step) * lengths.step, greatest)


def _batches(items: Mapping[str, Any], size: int, encode: Callable[[list[Any]], Mapping[str, Any]]) -> list[_Batch]:
    """The items, by label, in batches. The first ones come again to fill the last batch."""
    labels, batches = list(items), []
    for start in range(0, len(labels), size):
        label = labels[start] if size == 1 else f"the batch from {labels[start]}"
        try:
            batches.append((label, encode([items[labels[(start + row) % len(labels)]] for row in range(size)])))
        except InputError:
            raise
        except Exception as error:  # Each processor has errors of its own.
            raise InputError(f"cannot make inputs of {label}: {cause_of(error)}; correct it or leave it out") from error
    return batches


def from_texts(texts: Mapping[str, str], captured: Captured) -> list[_Batch]:
    """Texts by label, each cut to the longest length that the model takes and padded to the next that it takes."""
    tokenizer, main = _processor(captured, "AutoTokenizer", "text", next(iter(texts)), ["input_ids"])
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # Without its files, a tokenizer is made empty.
        raise InputError(f"{_location(captured)} has no tokenizer; save it beside the model, or give an .npz")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    longest = _fitting(captured, main, 1, sys.maxsize)

    def encode(batch: list[str]) -> Mapping[str, Any]:
        length = _fitting(captured, main, 1, max(map(len, tokenizer(batch, truncation=True, max_length=longest)[main])))
        return dict(tokenizer(batch, truncation=True, padding="max_length", max_length=length, return_tensors="pt"))

    return _batches(texts, _fitting(captured, main, 0), encode)


def _from_images(files: Mapping[str, Path], captured: Captured) -> list[_Batch]:
    """If the model does not take the size that its processor gives, that is scaled to the nearest that it takes."""
    processor, main = _processor(captured, "AutoImageProcessor", "an image", next(iter(files)), ["pixel_values"])
    mode = "L" if captured.inputs[main].shape[1] == 1 else "RGB"

    def encode(batch: list[Path]) -> Mapping[str, Any]:
        images = [read_picture(file, mode, str(file)) for file in batch]
        pixels = processor(images=images, return_tensors="pt")[main]
        size = [_fitting(captured, main, axis, pixels.shape[axis]) for axis in (2, 3)]
        return {main: torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)}

    return _batches(files, _fitting(captured, main, 0), encode)


def _from_sounds(files: Mapping[str, Path], captured: Captured) -> list[_Batch]:
    """Each is mixed to one channel and resampled; a waveform is then cut, or padded with silence, to fit the model."""
    takes = ["input_features", "input_values"]
    extractor, main = _processor(captured, "AutoFeatureExtractor", "audio", next(iter(files)), takes)
    rate = extractor.sampling_rate

    def encode(batch: list[Path]) -> Mapping[str, Any]:
        waves = [read_audio(file, rate) for file in batch]
        sizing = {}
        if captured.inputs[main].dim() == 2:  # An extractor of spectrograms pads to its model's length by itself.
            length = _fitting(captured, main, 1, max(map(len, waves)))
            sizing = {"padding": "max_length", "truncation": True, "max_length": length}
        return dict(extractor(waves, sampling_rate=rate, return_tensors="pt", **sizing))

    return _batches(files, _fitting(captured, main, 0), encode)


def from_files(files: Sequence[Path], captured: Captured) -> list[_Batch]:
    """Of a folder with both images and sounds, the kind that the model takes."""
    extras.require("media", "reading images or audio")
    images = {f"the sample {file}": file for file in files if file.suffix.lower() in IMAGES}
    sounds = {f"the sample {file}": file for file in files if file.suffix.lower() in SOUNDS}
    if images and (not sounds or "pixel_values" in captured.inputs):
        return _from_images(images, captured)
    return _from_sounds(sounds, captured)
