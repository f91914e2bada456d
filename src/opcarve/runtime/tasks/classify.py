"""The runtime of `--task classify`: texts, pairs of texts or pictures to labels with scores."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...errors import InputError
from ..arrays import Array
from .base import Listener, Progress, TaskNetwork
from .batches import Text, TextBatcher, as_list
from .pictures import Preprocessor, is_picture, read_picture
from .text import checked_text

ENTRY = "logits"


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": _softmax,
    "tanh": np.tanh,
}
"""The functions that turn logits into scores, by their names in task.json."""


def _is_single_text(value: Any) -> bool:
    """Return whether the value is one text or one pair. A list of two strings is two texts."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)
    return is_pair or isinstance(value, str | Mapping)


def as_text(item: Any, label: str) -> Text:
    """Return a checked string or pair. A pair is two strings in a tuple or a list, or under `text` and `text_pair`."""
    if isinstance(item, Mapping) and item.keys() == {"text", "text_pair"}:
        item = item["text"], item["text_pair"]
    if not isinstance(item, tuple | list):
        return checked_text(item, label)
    if len(item) != 2:
        raise InputError(f"{label} is a sequence of {len(item)}; give a string, or a pair of two")
    return checked_text(item[0], f"the first of {label}"), checked_text(item[1], f"the second of {label}")


def _paired(texts: list[str], second_texts: list[str]) -> list[tuple[str, str]]:
    """Pair each `--pair` with its `--text`, or with the only one."""
    if len(texts) == 1:
        return [(texts[0], second) for second in second_texts]
    if len(texts) != len(second_texts):
        raise InputError(f"there are {len(texts)} of --text and {len(second_texts)} of --pair; give as many, or one")
    return list(zip(texts, second_texts, strict=True))


class Classifier(TaskNetwork):
    """A loaded build that classifies either texts or pictures."""

    task = "classify"

    def set_up(self) -> None:
        self.labels: list[str] = self.settings["labels"]
        self.takes_pictures = "pictures" in self.settings
        self._activation: str = self.settings["activation"]
        if self._activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {self._activation!r}")
        if self.takes_pictures:
            self.preprocessor = Preprocessor(**self.settings["pictures"])
        else:
            self._truncates_single_texts: bool = self.settings["cuts_single_texts"]
            self.batcher = TextBatcher(self, self.entries[ENTRY], self.settings["text"])

    @classmethod
    def required_packages(cls, settings: Mapping[str, Any]) -> list[str]:
        return ["pillow" if "pictures" in settings else "tokenizers"]

    def _picture_logits(self, sources: list[Any], progress: Progress | None) -> Array:
        logits = np.empty((len(sources), len(self.labels)), np.float32)
        for index, source in enumerate(sources):
            picture = read_picture(source, self.preprocessor.mode, f"picture {index}")
            logits[index] = self.entries[ENTRY](self.preprocessor.pixel_values(picture))[0]
            if progress:
                progress(index + 1, len(sources))
        return logits

    def _text_logits(self, items: list[Any], truncate: bool | None, progress: Progress | None) -> Array:
        texts = [as_text(item, f"text {index}") for index, item in enumerate(items)]
        if truncate is None and self._truncates_single_texts:
            truncate = True
        return self.batcher.run(texts, (len(texts), len(self.labels)), truncate=truncate, progress=progress)

    def _ranked_labels(self, scores: Array, top_k: int | None) -> list[dict[str, Any]]:
        ranking = np.argsort(-scores, kind="stable")[:top_k]
        return [{"label": self.labels[index], "score": float(scores[index])} for index in ranking]

    def classify(
        self, inputs: Any, *, top_k: int | None = None, truncate: bool | None = None, progress: Progress | None = None
    ) -> list[Any]:
        """Return `[{"label": ..., "score": ...}, ...]`, best first, for a single input or for each one of a list.

        An input is a text or a pair of texts, or for a model of pictures a path, a file or its bytes, a PIL image or a
        uint8 array. A pair that is too long is truncated and a single text refused, unless `truncate` says otherwise.
        """
        if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
            raise InputError(f"top_k is {top_k!r}; give 1 or more, or leave it out for all labels")
        items, is_single = as_list(inputs, is_picture if self.takes_pictures else _is_single_text, "inputs")
        if self.takes_pictures:
            if truncate:
                raise InputError("truncate cuts texts, and this model takes pictures; leave it out")
            logits = self._picture_logits(items, progress)
        else:
            logits = self._text_logits(items, truncate, progress)
        answers = [self._ranked_labels(scores, top_k) for scores in ACTIVATIONS[self._activation](logits)]
        return answers[0] if is_single else answers

    def run_from_flags(
        self,
        listener: Listener,
        *,
        text: list[str] | None = None,
        pair: list[str] | None = None,
        image: list[str] | None = None,
        truncate: bool | None = None,
    ) -> list[Any]:
        inputs: list[Any]
        if self.takes_pictures:
            if not image or text or pair:
                raise InputError(f"the build in {self.folder} classifies pictures; give --image")
            inputs = image
        else:
            if not text or image:
                raise InputError(f"the build in {self.folder} classifies text; give --text")
            inputs = _paired(text, pair) if pair else text
        return self.classify(inputs, truncate=truncate, progress=listener.progress)
