"""Texts through an entry that gives one row for each: tokenized, cut, and run in batches of like length."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array
from opcarve.runtime.entry import Entry
from opcarve.runtime.tasks.base import Progress, TaskNetwork
from opcarve.runtime.tasks.text import load_tokenizer

if TYPE_CHECKING:
    from tokenizers import Encoding

BATCH_TOKENS = 384
"""More rows than this no longer speed a matmul up, and their activations leave the cache."""
PADDING_TOKENS = 12
"""Every call reads all the weights, which costs about what this many tokens do. A batch has no more padding."""
TEXTS_AT_ONCE = 8192
"""How many are tokenized and sorted together, which bounds the memory that a long list takes."""

Text = str | tuple[str, str]


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]


def as_list(inputs: Any, is_one: Callable[[Any], bool], name: str) -> tuple[list[Any], bool]:
    """The inputs as a list, and whether they were a single one."""
    if is_one(inputs):
        return [inputs], True
    if not isinstance(inputs, Iterable) or isinstance(inputs, bytes | Mapping | set | frozenset):
        raise InputError(f"{name} is of type {type(inputs).__name__}; give one input, or a list of them")
    return list(inputs), False


def plan_batches(lengths: Sequence[int], most_rows: int, most_padding: int) -> Iterator[list[int]]:
    """The places of the texts in batches, from the longest text to the shortest."""
    batch: list[int] = []
    width = padding = 0
    for place in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += width - lengths[place]
        if not batch or padding > most_padding or len(batch) == most_rows or (len(batch) + 1) * width > BATCH_TOKENS:
            if batch:
                yield batch
            batch, width, padding = [], lengths[place], 0
        batch.append(place)
    if batch:
        yield batch


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps: the longer gives way until they are equal, and keeps an odd one."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _cut(encoding: "Encoding", limit: int, keep_end: bool) -> Tokens:
    """The tokenizer's own cutting keeps what it cuts off, and for a pair every combination of those pieces."""
    owners = encoding.sequence_ids
    first, second = ([place for place, owner in enumerate(owners) if owner == each] for each in (0, 1))
    kept = [place for place, owner in enumerate(owners) if owner is None]
    for places, share in zip((first, second), _shares(len(first), len(second), limit - len(kept)), strict=True):
        kept += places[max(len(places) - share, 0) :] if keep_end else places[:share]
    ids, types = encoding.ids, encoding.type_ids
    return Tokens([ids[place] for place in sorted(kept)], [types[place] for place in sorted(kept)])


class TextBatches:
    def __init__(self, network: TaskNetwork, entry: Entry, settings: Mapping[str, Any]) -> None:
        self.tokenizer = load_tokenizer(network)
        self._entry = entry
        self._input_names = {port.name for port in entry.inputs}
        self._cut_at: int | None = settings["cut_at"]
        self._longest: int = settings["longest"]
        self._keep_end: bool = settings["keep_end"]
        self._most_rows: int = settings["most_rows"]
        self._pad_id: int | None = settings["pad_id"]
        """None if padding would change the model's answers."""

    def tokenize(self, texts: Sequence[Text], cut: bool | None = True, first_place: int = 0) -> list[Tokens]:
        """With `cut` None, pairs are cut and single texts are not."""
        found = []
        for place, encoding in enumerate(self.tokenizer.encode_batch_fast(texts), first_place):
            may_cut = encoding.n_sequences > 1 if cut is None else cut
            if may_cut and self._cut_at is not None and len(encoding) > self._cut_at:
                found.append(_cut(encoding, self._cut_at, self._keep_end))
            else:
                found.append(Tokens(encoding.ids, encoding.type_ids))
            self._check_length(len(found[-1].ids), place)
        return found

    def _check_length(self, length: int, place: int) -> None:
        if length == 0:
            raise InputError(f"text {place} is empty, and this model's tokenizer adds no token to it; leave it out")
        if length > self._longest:
            remedy = "pass truncate=True (--truncate)" if self._cut_at == self._longest else "build with --max-length"
            raise InputError(
                f"text {place} has {length:,} tokens, and the build takes {self._longest:,}; shorten it, or {remedy}"
            )

    def _inputs(self, batch: Sequence[Tokens], unpooled: int) -> dict[str, Array]:
        lengths = np.array([len(tokens.ids) for tokens in batch])
        places = np.arange(lengths[0])
        mask = places < lengths[:, None]
        inputs = {"input_ids": np.full(mask.shape, self._pad_id or 0), "attention_mask": mask.astype(np.int64)}
        inputs["input_ids"][mask] = [each for tokens in batch for each in tokens.ids]
        if "token_type_ids" in self._input_names:
            inputs["token_type_ids"] = np.zeros(mask.shape, np.int64)
            inputs["token_type_ids"][mask] = [each for tokens in batch for each in tokens.types]
        if "pooling_mask" in self._input_names:
            inputs["pooling_mask"] = (mask & (places >= unpooled)).astype(np.int64)
        return inputs

    def run(
        self, texts: Sequence[Text], width: int, *, cut: bool | None, unpooled: int = 0, progress: Progress | None
    ) -> Array:
        """A row of `width` for each text. The first `unpooled` tokens are left out of a `pooling_mask`."""
        rows, done = np.empty((len(texts), width), np.float32), 0
        most_padding = 0 if self._pad_id is None else PADDING_TOKENS
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            tokens = self.tokenize(texts[start : start + TEXTS_AT_ONCE], cut, start)
            for batch in plan_batches([len(each.ids) for each in tokens], self._most_rows, most_padding):
                (result,) = self._entry.run(self._inputs([tokens[place] for place in batch], unpooled)).values()
                rows[start:][batch] = result
                done += len(batch)
                if progress:
                    progress(done, len(texts))
        return rows
