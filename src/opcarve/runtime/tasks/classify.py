"""Texts, pairs of texts or pictures to labels with scores."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.base import Listener, Progress, TaskNetwork
from opcarve.runtime.tasks.batches import Text, TextBatches, as_list
from opcarve.runtime.tasks.pictures import Preparation, is_picture, read_picture
from opcarve.runtime.tasks.text import checked_text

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


def _is_one_text(value: Any) -> bool:
    is_pair = isinstance(value, tuple) and len(value) == 2 and all(isinstance(each, str) for each in value)
    return is_pair or isinstance(value, str | Mapping)


def as_text(item: Any, label: str) -> Text:
    """A string, or a pair: two strings in a tuple or a list, or under `text` and `text_pair`."""
    if isinstance(item, Mapping) and item.keys() == {"text", "text_pair"}:
        item = item["text"], item["text_pair"]
    if not isinstance(item, tuple | list):
        return checked_text(item, label)
    if len(item) != 2:
        raise InputError(f"{label} is a sequence of {len(item)}; give a string, or a pair of two")
    return checked_text(item[0], f"the first of {label}"), checked_text(item[1], f"the second of {label}")


class Classifier(TaskNetwork):
    task = "classify"

    def set_up(self) -> None:
        self.labels: list[str] = self.settings["labels"]
        self.takes_pictures = "pictures" in self.settings
        self._activation: str = self.settings["activation"]
        if self._activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {self._activation!r}")
        if self.takes_pictures:
            self.preparation = Preparation(**self.settings["pictures"])
        else:
            self._cuts_single_texts: bool = self.settings["cuts_single_texts"]
            self.batches = TextBatches(self, self.entries[ENTRY], self.settings["text"])

    def _of_pictures(self, sources: list[Any], progress: Progress | None) -> Array:
        logits = np.empty((len(sources), len(self.labels)), np.float32)
        for place, source in enumerate(sources):
            picture = read_picture(source, self.preparation.mode, f"picture {place}")
            logits[place] = self.entries[ENTRY](self.preparation.pixel_values(picture))[0]
            if progress:
                progress(place + 1, len(sources))
        return logits

    def classify(
        self, inputs: Any, *, top_k: int | None = None, truncate: bool | None = None, progress: Progress | None = None
    ) -> list[Any]:
        """For each input of a list, or for a single one, `[{"label": ..., "score": ...}, ...]` with the best first.

        An input is a text or a pair of texts, or for a model of pictures a path, a file or its bytes, a PIL image or a
        uint8 array. A pair that is too long is cut, and a single text is refused, unless `truncate` says otherwise.
        """
        if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
            raise InputError(f"top_k is {top_k!r}; give 1 or more, or leave it out for all labels")
        items, is_single = as_list(inputs, is_picture if self.takes_pictures else _is_one_text, "inputs")
        if self.takes_pictures:
            if truncate:
                raise InputError("truncate cuts texts, and this model takes pictures; leave it out")
            logits = self._of_pictures(items, progress)
        else:
            texts = [as_text(item, f"text {place}") for place, item in enumerate(items)]
            cut = True if truncate is None and self._cuts_single_texts else truncate
            logits = self.batches.run(texts, (len(texts), len(self.labels)), cut=cut, progress=progress)
        answers = []
        for scores in ACTIVATIONS[self._activation](logits):
            best = np.argsort(-scores, kind="stable")[:top_k]
            answers.append([{"label": self.labels[place], "score": float(scores[place])} for place in best])
        return answers[0] if is_single else answers

    def answer(
        self,
        listener: Listener,
        *,
        text: list[str] | None = None,
        pair: list[str] | None = None,
        image: list[str] | None = None,
        top_k: int | None = None,
        truncate: bool | None = None,
    ) -> list[Any]:
        inputs: list[Any] | None = image if self.takes_pictures else text
        if not inputs or (text or pair if self.takes_pictures else image):
            kind, flag = ("pictures", "--image") if self.takes_pictures else ("text", "--text")
            raise InputError(f"the build in {self.folder} classifies {kind}; give {flag}")
        if pair:
            if len(inputs) not in (1, len(pair)):
                raise InputError(f"there are {len(inputs)} of --text and {len(pair)} of --pair; give as many, or one")
            inputs = list(zip(inputs * len(pair) if len(inputs) == 1 else inputs, pair, strict=True))
        return self.classify(inputs, top_k=top_k, truncate=truncate, progress=listener.progress)


NETWORK = Classifier
