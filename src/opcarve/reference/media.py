"""Preprocessing raw samples for a Hugging Face model that is built without a task, with its tokenizer or processor."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from opcarve.capture.model import Captured
from opcarve.capture.sources.huggingface import quiet_transformers
from opcarve.capture.sources.pretrained import Pretrained
from opcarve.common import extras
from opcarve.common.media_files import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from opcarve.errors import InputError, cause_of
from opcarve.reference.raw_samples import RawSamples
from opcarve.runtime.tasks.audio import read_audio
from opcarve.runtime.tasks.pictures import read_picture

_Batch = tuple[str, Mapping[str, Any]]
"""A batch's label, and its inputs by name."""


def _location(captured: Captured) -> str | None:
    """Return the hub's name or the folder that the model, or the Hugging Face model inside it, was loaded from."""
    if captured.label.startswith("hf:"):
        return captured.label.removeprefix("hf:")
    configs = (getattr(module, "config", None) for module in captured.eager.modules())
    names = (getattr(config, "name_or_path", None) for config in configs)
    return next(filter(None, names), None)


def _load_processor(
    captured: Captured, loader: str, kind: str, label: str, input_names: Sequence[str]
) -> tuple[Any, str]:
    """Return what transformers' class `loader` loads for the model, and which of `input_names` it fills."""
    location = _location(captured)
    main = next((name for name in input_names if name in captured.inputs), None)
    if not location or not main:
        needed = f"a Hugging Face model with the input {' or '.join(input_names)}"
        raise InputError(f"{label} is {kind}, which only {needed} can take; give arrays in an .npz")
    import transformers

    pretrained = Pretrained(location)
    pretrained.fetch_processors()
    with quiet_transformers():
        try:
            return getattr(transformers, loader).from_pretrained(pretrained.folder_for(loader)), main
        except Exception as error:
            remedy = "save it beside the model, or give arrays in an .npz"
            raise InputError(f"cannot load the {loader} of {location}: {cause_of(error)}; {remedy}") from error


def _fitted_size(captured: Captured, name: str, axis: int, length: int = 0) -> int:
    """Return the least size from `length` on that an input's axis takes, or else the greatest that it takes."""
    if (lengths := captured.ranges.get((name, axis))) is None:
        return int(captured.inputs[name].shape[axis])
    least, greatest = lengths
    return min(math.ceil(max(length, least) / lengths.step) * lengths.step, greatest)


def _batches(items: Mapping[str, Any], size: int, encode: Callable[[list[Any]], Mapping[str, Any]]) -> list[_Batch]:
    """Encode labelled items in batches of `size`. The first items come again to fill the last batch."""
    labels = list(items)
    batches = []
    for start in range(0, len(labels), size):
        label = labels[start] if size == 1 else f"the batch from {labels[start]}"
        rows = [items[labels[(start + row) % len(labels)]] for row in range(size)]
        try:
            batches.append((label, encode(rows)))
        except InputError:
            raise
        except Exception as error:  # Each processor has errors of its own.
            raise InputError(f"cannot make inputs of {label}: {cause_of(error)}; correct it or leave it out") from error
    return batches


def _from_texts(texts: Mapping[str, str], captured: Captured) -> list[_Batch]:
    """Tokenize texts, truncated to the longest length that the model takes and padded to the next that it takes."""
    tokenizer, main = _load_processor(captured, "AutoTokenizer", "text", next(iter(texts)), ["input_ids"])
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # Without its files, a tokenizer is made empty.
        raise InputError(f"{_location(captured)} has no tokenizer; save it beside the model, or give an .npz")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    longest = _fitted_size(captured, main, 1, sys.maxsize)

    def encode(batch: list[str]) -> Mapping[str, Any]:
        tokens = tokenizer(batch, truncation=True, max_length=longest)[main]
        length = _fitted_size(captured, main, 1, max(map(len, tokens)))
        return dict(tokenizer(batch, truncation=True, padding="max_length", max_length=length, return_tensors="pt"))

    return _batches(texts, _fitted_size(captured, main, 0), encode)


def _from_images(files: Mapping[str, Path], captured: Captured) -> list[_Batch]:
    """Process images. If the model does not take the processor's size, they are scaled to the nearest that it takes."""
    processor, main = _load_processor(captured, "AutoImageProcessor", "an image", next(iter(files)), ["pixel_values"])
    mode = "L" if captured.inputs[main].shape[1] == 1 else "RGB"

    def encode(batch: list[Path]) -> Mapping[str, Any]:
        images = [read_picture(file, mode, str(file)) for file in batch]
        pixels = processor(images=images, return_tensors="pt")[main]
        size = [_fitted_size(captured, main, axis, pixels.shape[axis]) for axis in (2, 3)]
        return {main: torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)}

    return _batches(files, _fitted_size(captured, main, 0), encode)


def _from_recordings(files: Mapping[str, Path], captured: Captured) -> list[_Batch]:
    """Mix each recording to one channel and resample it. A waveform is then cut, or padded with silence, to fit."""
    input_names = ["input_features", "input_values"]
    extractor, main = _load_processor(captured, "AutoFeatureExtractor", "audio", next(iter(files)), input_names)
    rate = extractor.sampling_rate

    def encode(batch: list[Path]) -> Mapping[str, Any]:
        waves = [read_audio(file, rate) for file in batch]
        sizing = {}
        if captured.inputs[main].dim() == 2:  # An extractor of spectrograms pads to its model's length by itself.
            length = _fitted_size(captured, main, 1, max(map(len, waves)))
            sizing = {"padding": "max_length", "truncation": True, "max_length": length}
        return dict(extractor(waves, sampling_rate=rate, return_tensors="pt", **sizing))

    return _batches(files, _fitted_size(captured, main, 0), encode)


def _files_with(suffixes: tuple[str, ...], samples: RawSamples) -> dict[str, Path]:
    files = {label: sample for label, sample in samples.items() if isinstance(sample, Path)}
    return {label: file for label, file in files.items() if file.suffix.lower() in suffixes}


def preprocess(samples: RawSamples, captured: Captured) -> list[_Batch]:
    """Turn texts, or files of images or audio, into batches of the model's inputs.

    Of a folder that has both images and audio, the kind that the model takes is used.
    """
    images = _files_with(IMAGE_SUFFIXES, samples)
    recordings = _files_with(AUDIO_SUFFIXES, samples)
    if not images and not recordings:
        return _from_texts(samples, captured)
    extras.require("media", "reading images or audio")
    if images and (not recordings or "pixel_values" in captured.inputs):
        return _from_images(images, captured)
    return _from_recordings(recordings, captured)
