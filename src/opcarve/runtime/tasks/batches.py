"""Texts through an entry that gives one row for each: tokenized, cut, and run in batches of like length."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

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
TOKENS_AT_ONCE = 500_000
"""At most this many texts, and about this many tokens, are sorted into batches together."""
CHARACTERS_AT_ONCE = 250_000
"""The tokenizer takes about 27 bytes for each character that it is given at once."""
_CHARACTERS_A_TOKEN = 8
"""A generous guess, by which a long text is cut before it is tokenized."""
_SPARE_WORDS = 32
"""Cutting a text can change the tokens of its last few words, as when it falls inside a special token."""

Text = str | tuple[str, str]
Item = TypeVar("Item")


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


def _in_groups(items: Iterable[Item], size_of: Callable[[Item], int], most_size: int) -> Iterator[list[Item]]:
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= most_size or len(group) == TEXTS_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _characters(text: Text) -> int:
    return len(text) if isinstance(text, str) else sum(map(len, text))


def _settles(encoding: "Encoding", count: int) -> bool:
    """Whether the first `count` tokens of a text's beginning are those of the whole. Words are tokenized apart."""
    words = [word for word in encoding.word_ids if word is not None]
    return len(words) > count and words[-1] - words[count] >= _SPARE_WORDS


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
        self._drops_empty_second: bool = settings.get("drops_empty_second", False)
        """transformers' pipeline takes a pair whose second text is empty for a single text."""

    def tokenize(self, texts: Iterable[Text], cut: bool | None = True) -> Iterator[Tokens]:
        """The tokens of each text, a few texts at a time. With `cut` None, pairs are cut and single texts are not."""
        groups = _in_groups(texts, _characters, CHARACTERS_AT_ONCE)
        for place, tokens in enumerate(tokens for group in groups for tokens in self._tokenize_group(group, cut)):
            self._check_length(len(tokens.ids), place)
            yield tokens

    def _tokenize_group(self, texts: Sequence[Text], cut: bool | None) -> Iterator[Tokens]:
        limits = [self._cut_at if cut or (cut is None and not isinstance(text, str)) else None for text in texts]
        needed = [self._needed_part(text, limit) for text, limit in zip(texts, limits, strict=True)]
        for encoding, limit in zip(self.tokenizer.encode_batch_fast(needed), limits, strict=True):
            if limit is not None and len(encoding) > limit:
                yield _cut(encoding, limit, self._keep_end)
            else:
                yield Tokens(encoding.ids, encoding.type_ids)

    def _needed_part(self, text: Text, limit: int | None) -> Text:
        """A beginning of a long text that has the same first `limit` tokens. How a pair is cut depends on all of it."""
        if not isinstance(text, str):
            if text[1] or not self._drops_empty_second:
                return text
            text = text[0]
        if limit is None or self._keep_end:
            return text
        characters = (limit + _SPARE_WORDS) * _CHARACTERS_A_TOKEN
        while 3 * characters < len(text):  # A beginning is tokenized twice, so it must be well short of the whole.
            if _settles(self.tokenizer.encode(text[:characters]), limit):
                return text[:characters]
            characters *= 3
        return text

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
        self,
        texts: Iterable[Text],
        shape: tuple[int, int],
        *,
        cut: bool | None,
        unpooled: int = 0,
        progress: Progress | None,
    ) -> Array:
        """A row for each text, `shape` in all. The first `unpooled` tokens are left out of a `pooling_mask`."""
        rows, start, done = np.empty(shape, np.float32), 0, 0
        most_padding = 0 if self._pad_id is None else PADDING_TOKENS
        for group in _in_groups(self.tokenize(texts, cut), lambda tokens: len(tokens.ids), TOKENS_AT_ONCE):
            for batch in plan_batches([len(tokens.ids) for tokens in group], self._most_rows, most_padding):
                (result,) = self._entry.run(self._inputs([group[place] for place in batch], unpooled)).values()
                rows[start:][batch] = result
                done += len(batch)
                if progress:
                    progress(done, len(rows))
            start += len(group)
        return rows
