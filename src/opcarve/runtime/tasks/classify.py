"""The runtime of `--task classify`: texts, pairs of texts or pictures to labels with scores, and reranking."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...common import extras
from ...common.task_registry import IMAGE, PAIR, TEXT
from ...errors import InputError
from ..arrays import Array
from .base import Listener, Progress, TaskNetwork
from .batches import Text, TextBatcher, as_list
from .pictures import Preprocessor, is_picture, read_picture
from .rows import RowMapper
from .text import checked_text

if TYPE_CHECKING:
    from tokenizers import Tokenizer

ENTRY = "logits"
MAX_CORPUS_LABELS = 100
"""A row of a corpus lists the scores of so many of the best labels, since a model of pictures may have thousands."""
_CORPUS_BATCH_TEXTS = 2048
_CORPUS_BATCH_PICTURES = 32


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


def has_template(settings: Mapping[str, Any]) -> bool:
    """Return whether a classifier of texts puts pairs through a chat template, to classify them or to rank them."""
    return "template" in settings["text"] or "template" in settings["ranking"].get("text", ())


def _check_top_k(top_k: Any, things: str) -> None:
    if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
        raise InputError(f"top_k is {top_k!r}; give 1 or more, or leave it out for all {things}")


class Classifier(TaskNetwork):
    """A loaded build that classifies either texts or pictures."""

    task = "classify"

    def set_up(self) -> None:
        self.labels: list[str] = self.settings["labels"]
        self.takes_pictures = "pictures" in self.settings
        self._activation: str = self.settings["activation"]
        ranking = self.settings["ranking"]
        self.rank_refusal: str | None = ranking.get("refusal")
        """Why the build cannot rank, or None if it can."""
        self._rank_activation: str = "none" if self.rank_refusal else ranking["activation"]
        for activation in (self._activation, self._rank_activation):
            if activation not in ACTIVATIONS:
                raise ValueError(f"unknown activation {activation!r}")
        if self.takes_pictures:
            self.preprocessor = Preprocessor(**self.settings["pictures"])
            return
        self._truncates_single_texts: bool = self.settings["cuts_single_texts"]
        self.batcher = self._new_batcher(self.settings["text"])
        if not self.rank_refusal:
            self.rank_batcher = self._new_batcher(ranking["text"], self.batcher.tokenizer)
            """This tokenizes pairs as a CrossEncoder does, even where `batcher` follows transformers' pipeline."""

    def _new_batcher(self, settings: Mapping[str, Any], tokenizer: "Tokenizer | None" = None) -> TextBatcher:
        if "template" not in settings:
            return TextBatcher(self, self.entries[ENTRY], settings, tokenizer)
        from .pair_template import TemplateBatcher  # Only this needs Jinja.

        return TemplateBatcher(self, self.entries[ENTRY], settings, tokenizer)

    @classmethod
    def required_packages(cls, settings: Mapping[str, Any]) -> list[str]:
        if "pictures" in settings:
            return ["pillow"]
        return ["tokenizers", "jinja2"] if has_template(settings) else ["tokenizers"]

    def _picture_logits(self, sources: list[Any], progress: Progress | None) -> Array:
        logits = np.empty((len(sources), len(self.labels)), np.float32)
        for index, source in enumerate(sources):
            picture = read_picture(source, self.preprocessor.mode, f"picture {index}")
            logits[index] = self.entries[ENTRY](self.preprocessor.pixel_values(picture))[0]
            if progress:
                progress(index + 1, len(sources))
        return logits

    def truncation(self, truncate: bool | None) -> bool | None:
        """Return the `truncate` of `batcher` for that of `classify`."""
        return True if truncate is None and self._truncates_single_texts else truncate

    def _text_logits(self, items: list[Any], truncate: bool | None, progress: Progress | None) -> Array:
        texts = [as_text(item, f"text {index}") for index, item in enumerate(items)]
        truncate = self.truncation(truncate)
        return self.batcher.run(texts, (len(texts), len(self.labels)), truncate=truncate, progress=progress)

    def ranked_labels(self, logits: Array, top_k: int | None) -> list[list[dict[str, Any]]]:
        """Return the answer of `classify` for each row of logits."""
        answers = []
        for scores in ACTIVATIONS[self._activation](logits):
            ranking = np.argsort(-scores, kind="stable")[:top_k]
            answers.append([{"label": self.labels[index], "score": float(scores[index])} for index in ranking])
        return answers

    def rank_scores(self, logits: Array, raw_scores: bool) -> Array:
        """Return the score of `rank` for each row of logits."""
        return ACTIVATIONS["none" if raw_scores else self._rank_activation](logits)[:, 0]

    def classify(
        self, inputs: Any, *, top_k: int | None = None, truncate: bool | None = None, progress: Progress | None = None
    ) -> list[Any]:
        """Return `[{"label": ..., "score": ...}, ...]`, best first, for a single input or for each one of a list.

        An input is a text or a pair of texts, or for a model of pictures a path, a file or its bytes, a PIL image or a
        uint8 array. A pair that is too long is truncated and a single text refused, unless `truncate` says otherwise.
        """
        _check_top_k(top_k, "labels")
        items, is_single = as_list(inputs, is_picture if self.takes_pictures else _is_single_text, "inputs")
        if self.takes_pictures:
            if truncate:
                raise InputError("truncate cuts texts, and this model takes pictures; leave it out")
            logits = self._picture_logits(items, progress)
        else:
            logits = self._text_logits(items, truncate, progress)
        answers = self.ranked_labels(logits, top_k)
        return answers[0] if is_single else answers

    def score_pairs(
        self,
        pairs: Iterable[tuple[str, str]],
        *,
        raw_scores: bool = False,
        truncate: bool = True,
        progress: Progress | None = None,
    ) -> Array:
        """Return the float32 score of each pair of a query and a document, in order, as `CrossEncoder.predict` does.

        With `raw_scores` they are the logits. A pair that is too long is refused if `truncate` is false.
        """
        if self.rank_refusal:
            raise InputError(f"this build cannot rank: {self.rank_refusal}")
        items, _ = as_list(pairs, _is_single_text, "pairs")
        texts = [as_text(item, f"pair {index}") for index, item in enumerate(items)]
        if any(isinstance(text, str) for text in texts):
            raise InputError("one of the pairs is a single text; give each as a query and a document")
        logits = self.rank_batcher.run(texts, (len(texts), 1), truncate=truncate, progress=progress)
        return self.rank_scores(logits, raw_scores)

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        *,
        raw_scores: bool = False,
        truncate: bool = True,
        progress: Progress | None = None,
    ) -> list[dict[str, Any]]:
        """Return `[{"index": ..., "score": ...}, ...]` for the documents, best first, as a `CrossEncoder` scores them.

        Documents with equal scores keep their order. The options are those of `score_pairs`.
        """
        _check_top_k(top_k, "documents")
        query = checked_text(query, "the query")
        items, _ = as_list(documents, lambda value: isinstance(value, str), "documents")
        pairs = [(query, checked_text(item, f"document {index}")) for index, item in enumerate(items)]
        scores = self.score_pairs(pairs, raw_scores=raw_scores, truncate=truncate, progress=progress)
        ranking = np.argsort(-scores, kind="stable")[:top_k]
        return [{"index": int(index), "score": float(scores[index])} for index in ranking]

    def run_from_flags(
        self,
        listener: Listener,
        *,
        text: list[str] | None = None,
        pair: list[str] | None = None,
        image: list[str] | None = None,
        query: str | None = None,
        truncate: bool | None = None,
    ) -> list[Any]:
        if query is not None:
            if not text or pair or image:
                raise InputError("--query scores documents; give each as --text, and no --pair or --image")
            scores = self.score_pairs([(query, document) for document in text], progress=listener.progress)
            return [{"score": score} for score in scores.tolist()]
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

    def row_mapper(self, **flags: Any) -> RowMapper:
        query, truncate = flags.get("query"), flags.get("truncate")

        def scores(documents: list[str]) -> list[Array]:
            return [self.score_pairs([(flags["query"], document) for document in documents]).astype(np.float64)]

        def labels(inputs: list[Any], second_texts: list[str] | None = None) -> list[list[Any]]:
            items = inputs if second_texts is None else list(zip(inputs, second_texts, strict=True))
            rankings = self.classify(items, top_k=MAX_CORPUS_LABELS, truncate=truncate)
            return [[best["label"] for best, *_ in rankings], [best["score"] for best, *_ in rankings], rankings]

        if query is not None:
            self.rank(query, [])  # This refuses a bad query, and a build that cannot rank.
            return RowMapper(
                inputs=(TEXT,), columns={"relevance": float}, answer=scores, batch_rows=_CORPUS_BATCH_TEXTS
            )
        labels([])  # This refuses to truncate pictures.
        columns = {"predicted_label": str, "predicted_score": float, "scores": [{"label": str, "score": float}]}
        if self.takes_pictures:
            extras.require("pictures", "reading a picture")
            return RowMapper(inputs=(IMAGE,), columns=columns, answer=labels, batch_rows=_CORPUS_BATCH_PICTURES)
        return RowMapper(inputs=(TEXT, PAIR), columns=columns, answer=labels, batch_rows=_CORPUS_BATCH_TEXTS)
