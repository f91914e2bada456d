"""Tokenizing, truncating and batching texts for an entry that gives one row for each text."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ...errors import InputError
from ..arrays import Array
from ..entry import Entry
from .base import Progress, TaskNetwork
from .text import load_tokenizer

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

MAX_BATCH_TOKENS = 384
"""More rows than this no longer speed a matmul up, and their activations leave the CPU's cache."""
MAX_PADDING_TOKENS = 12
"""Every call reads all the weights, which costs about as much as this many tokens, so more padding does not pay."""
MAX_GROUP_TEXTS = 8192
MAX_GROUP_TOKENS = 500_000
"""A long list is sorted into batches a group at a time. A group ends at either of these limits."""
MAX_GROUP_CHARACTERS = 250_000
"""The tokenizer takes about 27 bytes for each character that it is given at once."""
_CHARACTERS_PER_TOKEN = 8
"""A generous guess, by which a long text is shortened before it is tokenized."""
_SPARE_WORDS = 32
"""Shortening a text can change the tokens of its last few words, as when the cut falls inside a special token."""

Text = str | tuple[str, str]
"""One text, or a pair of them."""
Item = TypeVar("Item")


class Tokens(NamedTuple):
    """A text's token ids and token type ids."""

    ids: list[int]
    types: list[int]


def as_list(inputs: Any, is_single: Callable[[Any], bool], name: str) -> tuple[list[Any], bool]:
    """Return a caller's inputs as a list, and whether they were a single input."""
    if is_single(inputs):
        return [inputs], True
    if not isinstance(inputs, Iterable) or isinstance(inputs, bytes | Mapping | set | frozenset):
        raise InputError(f"{name} is of type {type(inputs).__name__}; give one input, or a list of them")
    return list(inputs), False


def plan_batches(lengths: Sequence[int], max_rows: int, max_padding: int) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths`, from the longest text to the shortest."""
    batch: list[int] = []
    width = padding = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        padding += width - lengths[index]
        is_full = padding > max_padding or len(batch) == max_rows or (len(batch) + 1) * width > MAX_BATCH_TOKENS
        if batch and is_full:
            yield batch
            batch = []
        if not batch:
            width, padding = lengths[index], 0
        batch.append(index)
    if batch:
        yield batch


def _in_groups(items: Iterable[Item], size_of: Callable[[Item], int], max_size: int) -> Iterator[list[Item]]:
    """Yield consecutive items in groups, each of which ends once its size has reached `max_size`."""
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= max_size or len(group) == MAX_GROUP_TEXTS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _character_count(text: Text) -> int:
    return len(text) if isinstance(text, str) else sum(map(len, text))


def _has_final_tokens(prefix: "Encoding", count: int) -> bool:
    """Return whether the first `count` tokens of a text's prefix are sure to be those of the whole text.

    Words are tokenized one by one, so they are if enough words follow them.
    """
    words = [word for word in prefix.word_ids if word is not None]
    return len(words) > count and words[-1] - words[count] >= _SPARE_WORDS


def _truncated_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """Return how many tokens the two texts of a pair keep, by the tokenizer's `longest_first` strategy.

    The longer text gives way until both are equal, and it keeps the odd token.
    """
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _truncate(encoding: "Encoding", limit: int, keep_end: bool) -> Tokens:
    """Truncate a text or a pair to `limit` tokens, its special tokens included.

    The tokenizer's own truncation keeps what it cuts off, and for a pair every combination of those pieces.
    """
    indices: dict[int | None, list[int]] = {None: [], 0: [], 1: []}
    for index, sequence in enumerate(encoding.sequence_ids):
        indices[sequence].append(index)
    special, first, second = indices.values()
    kept = list(special)
    lengths = _truncated_lengths(len(first), len(second), limit - len(special))
    for text, length in zip((first, second), lengths, strict=True):
        kept += text[max(len(text) - length, 0) :] if keep_end else text[:length]
    kept.sort()
    ids, types = encoding.ids, encoding.type_ids  # Reading either attribute copies its list.
    return Tokens([ids[index] for index in kept], [types[index] for index in kept])


class TextBatcher:
    """A batcher runs texts through one entry, in batches of texts that are nearly equal in length.

    Where a method takes `truncate`, None truncates pairs and refuses a single text that is too long.
    """

    def __init__(
        self, network: TaskNetwork, entry: Entry, settings: Mapping[str, Any], tokenizer: "Tokenizer | None" = None
    ) -> None:
        self.tokenizer = tokenizer or load_tokenizer(network)
        self._entry = entry
        self._input_names = {spec.name for spec in entry.inputs}
        self._truncation_length: int | None = settings["cut_at"]
        """The length at which the reference truncates, which may be more than the build takes."""
        self._max_length: int = settings["longest"]
        self._keep_end: bool = settings["keep_end"]
        self._max_rows: int = settings["most_rows"]
        self._pad_id: int | None = settings["pad_id"]
        """This is None if padding would change the model's answers."""
        self._drops_empty_second: bool = settings.get("drops_empty_second", False)
        """transformers' pipeline treats a pair whose second text is empty as a single text."""

    @property
    def max_rows(self) -> int:
        """The most texts that a batch may have."""
        return self._max_rows

    @property
    def can_pad(self) -> bool:
        """Whether the texts of a batch may differ in length."""
        return self._pad_id is not None

    def tokenize(self, texts: Iterable[Text], truncate: bool | None = True) -> Iterator[Tokens]:
        """Yield the tokens of each text. Only a few texts are tokenized at a time, which bounds the memory."""
        groups = _in_groups(texts, _character_count, MAX_GROUP_CHARACTERS)
        tokenized = (tokens for group in groups for tokens in self._tokenize_group(group, truncate))
        for index, tokens in enumerate(tokenized):
            self._check_length(len(tokens.ids), index)
            yield tokens

    def _limit_for(self, text: Text, truncate: bool | None) -> int | None:
        if truncate is None:
            truncate = not isinstance(text, str)
        return self._truncation_length if truncate else None

    def _tokenize_group(self, texts: Sequence[Text], truncate: bool | None) -> Iterator[Tokens]:
        limits = [self._limit_for(text, truncate) for text in texts]
        shortened = [self._needed_part(text, limit) for text, limit in zip(texts, limits, strict=True)]
        for encoding, limit in zip(self.tokenizer.encode_batch_fast(shortened), limits, strict=True):
            if limit is not None and len(encoding) > limit:
                yield _truncate(encoding, limit, self._keep_end)
            else:
                yield Tokens(encoding.ids, encoding.type_ids)

    def _needed_part(self, text: Text, limit: int | None) -> Text:
        """Return a prefix of a long text that has the same first `limit` tokens.

        A pair stays whole, because its truncation depends on the full length of both texts.
        """
        if not isinstance(text, str):
            if text[1] or not self._drops_empty_second:
                return text
            text = text[0]
        if limit is None or self._keep_end:
            return text
        characters = (limit + _SPARE_WORDS) * _CHARACTERS_PER_TOKEN
        while 3 * characters < len(text):  # A prefix is tokenized twice, so it must be well short of the whole.
            if _has_final_tokens(self.tokenizer.encode(text[:characters]), limit):
                return text[:characters]
            characters *= 3
        return text

    def _check_length(self, length: int, index: int) -> None:
        if length == 0:
            raise InputError(f"text {index} is empty, and this model's tokenizer adds no token to it; leave it out")
        if length > self._max_length:
            can_truncate = self._truncation_length == self._max_length
            remedy = "pass truncate=True (--truncate)" if can_truncate else "build with --max-length"
            raise InputError(
                f"text {index} has {length:,} tokens, and the build takes {self._max_length:,}; shorten it, or {remedy}"
            )

    def _padded_inputs(self, batch: Sequence[Tokens], unpooled: int) -> dict[str, Array]:
        """Return the entry's inputs for a batch whose first text is its longest."""
        lengths = np.array([len(tokens.ids) for tokens in batch])
        positions = np.arange(lengths[0])
        mask = positions < lengths[:, None]
        inputs = {"input_ids": np.full(mask.shape, self._pad_id or 0), "attention_mask": mask.astype(np.int64)}
        inputs["input_ids"][mask] = [token for tokens in batch for token in tokens.ids]
        if "token_type_ids" in self._input_names:
            inputs["token_type_ids"] = np.zeros(mask.shape, np.int64)
            inputs["token_type_ids"][mask] = [token_type for tokens in batch for token_type in tokens.types]
        if "pooling_mask" in self._input_names:
            inputs["pooling_mask"] = (mask & (positions >= unpooled)).astype(np.int64)
        return inputs

    def run_batch(self, batch: Sequence[Tokens], unpooled: int = 0) -> Array:
        """Return the entry's row for each text of one batch, whose first text is its longest."""
        (rows,) = self._entry.run(self._padded_inputs(batch, unpooled)).values()
        return rows

    def run(
        self,
        texts: Iterable[Text],
        shape: tuple[int, int],
        *,
        truncate: bool | None,
        unpooled: int = 0,
        progress: Progress | None,
    ) -> Array:
        """Return an array of `shape` with the entry's row for each text, in the order of the texts.

        The first `unpooled` tokens of each text are left out of the entry's `pooling_mask`, if it has one.
        """
        rows = np.empty(shape, np.float32)
        max_padding = MAX_PADDING_TOKENS if self.can_pad else 0
        done = 0
        for group in _in_groups(self.tokenize(texts, truncate), lambda tokens: len(tokens.ids), MAX_GROUP_TOKENS):
            group_rows = rows[done : done + len(group)]
            for batch in plan_batches([len(tokens.ids) for tokens in group], self._max_rows, max_padding):
                group_rows[batch] = self.run_batch([group[index] for index in batch], unpooled)
                done += len(batch)
                if progress:
                    progress(done, len(rows))
        return rows
