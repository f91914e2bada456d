"""What `bench` times a classifier on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opcarve.errors import InputError
from opcarve.reference.raw_samples import RawSamples, as_pictures
from opcarve.tasks.benchmark import Workload, needs_samples
from opcarve.tasks.classify.recipe import takes_pictures
from opcarve.tasks.classify.text import texts_and_pairs
from opcarve.tasks.shared.checkpoint import Checkpoint
from opcarve.tasks.shared.texts import BENCHMARK_TEXTS


def _share_of_other_labels(labels: Sequence[str], expected_labels: Sequence[str]) -> float:
    return sum(label != expected for label, expected in zip(labels, expected_labels, strict=True)) / len(labels)


def _picture_files(samples: RawSamples) -> list[Path]:
    """Return the pictures' paths. Reading a file is part of the work, and is done by another process."""
    if not samples:
        raise needs_samples("pictures")
    pictures = as_pictures(samples)
    for label, picture in pictures.items():
        if not isinstance(picture, Path):
            raise InputError(f"{label} is not a file; save it, and give its path")
    return [path.absolute() for path in pictures.values()]


def workload(checkpoint: Checkpoint, samples: RawSamples) -> Workload:
    """Return the user's pictures, texts or pairs. A model of text has the standard texts as its default."""
    inputs: list[Any]
    if takes_pictures(checkpoint):
        inputs, unit = _picture_files(samples), "pictures"
    else:
        inputs, unit = list(texts_and_pairs(samples).values() or BENCHMARK_TEXTS), "texts"
    return Workload(
        inputs=inputs,
        amount=len(inputs),
        unit=unit,
        difference_name="the share of other best labels",
        difference=_share_of_other_labels,
    )
