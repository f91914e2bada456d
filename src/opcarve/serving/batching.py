"""Gathering the texts of all waiting requests into batches, by a budget of tokens.

Nothing waits for company: a batch is made of whatever has come while the one before was computed. Requests take turns
to choose it, so a long list does not hold up a single text.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.batches import MAX_BATCH_TOKENS, MAX_PADDING_TOKENS, TextBatcher, Tokens
from opcarve.serving.cores import Cores
from opcarve.serving.metrics import ModelMetrics
from opcarve.serving.worker import Worker

_CALL_TOKENS = MAX_PADDING_TOKENS
"""Every call reads all the weights, which costs about as much as this many tokens."""
_MAX_CANDIDATES = 256


@dataclass(eq=False)
class _Texts:
    """The tokenized texts of one request, and the rows that the model has given them."""

    tokens: list[Tokens]
    unpooled: int
    rows: Array
    pending: list[int]
    """The indices of the texts that have no row yet, with the longest text last."""
    done: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None
    is_abandoned: bool = False
    runs_alone: bool = False
    """Whether a batch that it shared has failed, which may have been another request's fault."""

    def longest(self) -> list[int]:
        """Return the indices of as many of its longest pending texts as could be in one batch."""
        count = max(1, MAX_BATCH_TOKENS // len(self.tokens[self.pending[-1]].ids))
        return self.pending[: -count - 1 : -1]


def choose_batch(lengths: Sequence[int], first: int, max_rows: int, can_pad: bool) -> range:
    """Return the places in `lengths`, which fall, of a batch that holds the text at `first`.

    It grows by a neighbour for as long as that raises the share of its cost that goes to real tokens.
    """
    start, end, useful = first, first + 1, lengths[first]
    while end - start < max_rows:
        rows = end - start + 1
        best, best_share = None, useful / ((rows - 1) * lengths[start] + _CALL_TOKENS)
        for added in (start - 1, end):
            if 0 <= added < len(lengths) and (can_pad or lengths[added] == lengths[first]):
                padded = rows * lengths[min(added, start)]
                share = (useful + lengths[added]) / (padded + _CALL_TOKENS)
                if padded <= MAX_BATCH_TOKENS and share > best_share:
                    best, best_share = added, share
        if best is None:
            break
        start, end, useful = min(start, best), max(end, best + 1), useful + lengths[best]
    return range(start, end)


class TextWorker(Worker[_Texts]):
    """A text worker runs tokenized texts through one model, which gives a row of `width` floats for each."""

    def __init__(self, model: str, cores: Cores, metrics: ModelMetrics, batcher: TextBatcher, width: int) -> None:
        self._metrics = metrics
        self._batcher = batcher
        self._width = width
        self._queue: deque[_Texts] = deque()
        super().__init__(model, cores)

    async def rows_of(self, tokens: list[Tokens], unpooled: int = 0) -> tuple[Array, int]:
        """Return the row of each text, and their count of tokens. `unpooled` is as in `TextBatcher.run`."""
        lengths = [len(text.ids) for text in tokens]
        by_length = sorted(range(len(tokens)), key=lengths.__getitem__)
        texts = _Texts(tokens, unpooled, np.empty((len(tokens), self._width), np.float32), by_length)
        if tokens:
            self.submit(texts)
            try:
                await texts.done.wait()
            finally:
                texts.is_abandoned = True
        if texts.error:
            raise texts.error
        return texts.rows, sum(lengths)

    def admit(self, work: _Texts) -> None:
        self._queue.append(work)

    def step(self) -> bool:
        self._queue = deque(texts for texts in self._queue if not texts.is_abandoned)
        if not self._queue:
            return False
        batch = self._next_batch()
        served = list(dict.fromkeys(texts for texts, _ in batch))
        try:
            self._compute(batch)
        except Exception as error:
            for texts in served:
                texts.runs_alone = True
            if len(served) == 1:
                served[0].error = error
        ended = [texts for texts in served if texts.error or not texts.pending]
        self.wake(texts.done for texts in ended)
        self._queue.rotate(-1)
        for texts in ended:
            self._queue.remove(texts)
        return bool(self._queue)

    def _next_batch(self) -> list[tuple[_Texts, int]]:
        """Return the longest text of the request whose turn it is, among texts of about its length, longest first."""
        leader = self._queue[0]
        candidates: list[tuple[_Texts, int]] = []
        for texts in [leader] if leader.runs_alone else self._queue:
            if texts is leader or (texts.unpooled == leader.unpooled and not texts.runs_alone):
                candidates += [(texts, index) for index in texts.longest()]
            if len(candidates) >= _MAX_CANDIDATES:
                break
        lengths = [len(texts.tokens[index].ids) for texts, index in candidates]
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        falling = [lengths[place] for place in order]
        chosen = choose_batch(falling, order.index(0), self._batcher.max_rows, self._batcher.can_pad)
        return [candidates[order[place]] for place in chosen]

    def _compute(self, batch: list[tuple[_Texts, int]]) -> None:
        tokens = [texts.tokens[index] for texts, index in batch]
        rows = self._batcher.run_batch(tokens, batch[0][0].unpooled)
        for (texts, index), row in zip(batch, rows, strict=True):
            texts.rows[index] = row
            place = len(texts.pending) - 1
            while texts.pending[place] != index:  # It is near the end, where `remove` would look last.
                place -= 1
            del texts.pending[place]
        self._metrics.steps.inc()
        self._metrics.prompt_tokens.inc(sum(len(text.ids) for text in tokens))
