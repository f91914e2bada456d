"""The thread that steps a model's engine, and whose turn it is there.

The engine serves its requests in the order of their arrival, so by itself it would let long replies keep a short one
waiting. Here sequences take turns when there are too many, and a long prompt gives half of the steps to a short one.
"""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field

from opcarve.runtime.tasks.engine.binding import Engine, Request
from opcarve.serving.cores import Cores
from opcarve.serving.metrics import ModelMetrics
from opcarve.serving.worker import Worker

_FLUSH_SECONDS = 0.02
"""Waking the event loop and the clients takes a core from the model, so the tokens of quick steps go out together."""
_MIN_TURN_TOKENS = 64
_CACHED_TOKENS_PER_TURN_TOKEN = 4
"""A sequence that waits may lose its KV cache, so its turn is long enough to outweigh computing that again."""
_LONG_PROMPT_TOKENS = 512
_LONG_PROMPT_RATIO = 4
"""A prompt gives way only to one that is this many times shorter. Among equals, that would delay them all."""


@dataclass(eq=False)
class Sequence:
    """One reply on its way through the scheduler."""

    request: Request
    news: asyncio.Event
    """This is set when there is something to read. The sequences of one HTTP request share it."""
    queued_at: float = field(default_factory=time.monotonic)
    is_submitted: bool = False
    counted_tokens: int = 0
    turn_end: int = 0
    """The length of its reply at which it gives way to a sequence that waits."""

    @property
    def is_over(self) -> bool:
        return self.request.has_ended or self.request.is_abandoned


class Scheduler(Worker[list[Sequence]]):
    """A scheduler steps one engine, with at most `max_sequences` in each step."""

    def __init__(self, model: str, cores: Cores, metrics: ModelMetrics, engine: Engine, max_sequences: int) -> None:
        self._metrics = metrics
        self._engine = engine
        self._max_sequences = max_sequences
        self._running: list[Sequence] = []
        self._waiting: list[Sequence] = []
        self._favours_short_prompts = False
        self._flushed_at = 0.0
        metrics.running_sequences.set_function(lambda: len(self._running))
        metrics.waiting_sequences.set_function(lambda: sum(not sequence.is_over for sequence in self._waiting))
        super().__init__(model, cores)

    def admit(self, work: list[Sequence]) -> None:
        self._waiting += work

    def step(self) -> bool:
        self._choose_running()
        self._share_prefill()
        try:
            self._engine.step()  # Even with nothing to compute, this frees what has been abandoned.
        except Exception as error:
            for sequence in self._running:
                sequence.request.error = error
        self._report()
        self._running = [sequence for sequence in self._running if not sequence.request.has_ended]
        return bool(self._running or self._waiting)

    def _choose_running(self) -> None:
        """Fill the step, first with the requests that have the fewest sequences in it, and then by time waited."""
        running = [sequence for sequence in self._running if not sequence.request.is_abandoned]
        if not self._waiting:
            self._running = running
            return
        turn_is_over = [sequence for sequence in running if len(sequence.request.tokens) >= sequence.turn_end]
        if turn_is_over or len(running) < self._max_sequences:
            for sequence in turn_is_over:
                sequence.request.is_held = True
                running.remove(sequence)
            waiting = [sequence for sequence in (*self._waiting, *turn_is_over) if not sequence.is_over]
            places = Counter(sequence.news for sequence in running)
            while waiting and len(running) < self._max_sequences:
                chosen = min(waiting, key=lambda sequence: places[sequence.news])
                waiting.remove(chosen)
                places[chosen.news] += 1
                running.append(chosen)
                self._begin_turn(chosen)
            self._waiting = waiting
        self._running = running

    def _begin_turn(self, sequence: Sequence) -> None:
        request = sequence.request
        length = len(request.job.tokens) + len(request.tokens)
        sequence.turn_end = len(request.tokens) + max(_MIN_TURN_TOKENS, length // _CACHED_TOKENS_PER_TURN_TOKEN)
        request.is_held = False
        if not sequence.is_submitted:
            sequence.is_submitted = True
            self._engine.submit(request)
            self._metrics.prompt_tokens.inc(len(request.job.tokens))

    def _share_prefill(self) -> None:
        """Hold the long prompts back in every other step, while a much shorter one has yet to get its first token."""
        prefilling = []
        for sequence in self._running:
            sequence.request.is_held = False
            if not sequence.request.tokens:
                prefilling.append(sequence.request)
        self._favours_short_prompts = len(prefilling) > 1 and not self._favours_short_prompts
        if self._favours_short_prompts:
            shortest = min(len(request.job.tokens) for request in prefilling)
            for request in prefilling:
                request.is_held = len(request.job.tokens) > max(_LONG_PROMPT_TOKENS, _LONG_PROMPT_RATIO * shortest)

    def _report(self) -> None:
        """Count the step's tokens, and wake their readers. A first token and a last one never wait for a flush."""
        now = time.monotonic()
        flushes = now - self._flushed_at >= _FLUSH_SECONDS
        if flushes:
            self._flushed_at = now
        news: dict[asyncio.Event, None] = {}
        generated = 0
        for sequence in self._running:
            length = len(sequence.request.tokens)
            is_first = length > 0 and not sequence.counted_tokens
            if is_first:
                self._metrics.first_token_seconds.observe(now - sequence.queued_at)
            generated += length - sequence.counted_tokens
            sequence.counted_tokens = length
            may_wait_next = length >= sequence.turn_end and bool(self._waiting)
            if (flushes and length) or is_first or may_wait_next or sequence.request.has_ended:
                news[sequence.news] = None
        self._metrics.steps.inc()
        self._metrics.generated_tokens.inc(generated)
        self.wake(news)
