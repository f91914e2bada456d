"""Drives the library's engine from any number of threads.

No thread is set aside for this. A caller who needs a token takes the network's lock and steps the engine, which takes
every thread's requests forward. Meanwhile the others sleep until their tokens have come, or the lock is free.

An interrupt may land between any two lines. So the truth is kept in C, and each step here can be done again.
"""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from ....errors import InputError
from ...arrays import Array, address
from ...context import Context
from ...locks import LockBusyError
from ..base import DEFAULT_MAX_SEQUENCES
from .jobs import Completion, Ending, Job
from .structs import LOGPROB, Limits, Prompt, ReplyView

_MAX_UNREAD_TOKENS = 32
"""A stream whose reader is this far behind is paused, so one that is left unfinished holds nothing up."""
_JOBS_AHEAD_PER_SEQUENCE = 4
"""Of a long list of jobs, only this many for each sequence are in the engine at a time."""
_WAKE_SECONDS = 0.05
"""A sleeping thread looks again after this long, in case the one that was to wake it was interrupted."""
_MESSAGE_BYTES = 512
_BAD_SIZE = 7
"""The library's status `NAME_BAD_SIZE`."""


class ContextLengthError(InputError):
    """A prompt is longer than the model takes."""


class Request:
    """A job on its way through the engine."""

    def __init__(self, job: Job, *, is_streamed: bool, follows_logprobs: bool = False) -> None:
        self.job = job
        self.options = job.c_options()
        """C reads what this points to for as long as it has the request."""
        self.handle = ctypes.c_void_p()
        self.tokens: list[int] = []
        self.read_tokens = 0 if is_streamed else None
        """How many of the tokens a stream has given out. It is None for a reply that is wanted whole."""
        self.logprobs: list[Array] | None = [] if follows_logprobs and job.options["logprobs"] >= 0 else None
        """For a caller that needs them before the end, a row of `Completion.logprobs` for each token."""
        self.cached_tokens = 0
        self.process = os.getpid()
        self.is_held = False
        """A caller sets this to leave the request out of the next steps."""
        self.is_paused = False
        self.is_abandoned = False
        self.error: Exception | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.job.completions) or self.error is not None

    def has_news(self) -> bool:
        """Return whether its caller has anything to wake up for."""
        return self.has_ended or (self.read_tokens is not None and self.read_tokens < len(self.tokens))


def _serve_or_fail(serve: Callable[[Request], None], request: Request) -> None:
    """Do something for a request. A failure that repeats is its own, and is kept for its own caller.

    One that does not came from a signal handler, as a timeout may, and is meant for the thread that is stepping.
    """
    try:
        serve(request)
    except Exception:
        try:
            serve(request)
        except Exception as error:
            request.error = error
        else:
            raise


def _array_at(start: int, count: int, dtype: Any) -> Array:
    """Return a view of the library's memory."""
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(start), dtype)


def _logprobs_of(job: Job, view: ReplyView) -> Array:
    """Return a view of a row of `LOGPROB` records for each token."""
    width = 1 + job.options["logprobs"]
    return _array_at(view.logprobs, view.length * width, LOGPROB).reshape(-1, width)


class Engine:
    """The generation engine of one context."""

    after_step: Callable[[], None] | None = None
    """`complete` and `stream` call this after each step that they compute, when the lock is free again."""

    def __init__(self, context: Context, vocabulary_size: int, limits: Mapping[str, int]) -> None:
        self._context = context
        self._vocabulary_size = vocabulary_size
        self._requests: list[Request] = []
        self._sleepers: dict[SimpleQueue[None], Callable[[], bool]] = {}
        """For each sleeping thread, its alarm and what it is waiting for."""
        self._process = os.getpid()
        self.set_limits(limits)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same limits, and none of the requests or of what is cached."""
        return Engine, (self._context, self._vocabulary_size, self._limits)

    def set_limits(self, limits: Mapping[str, int]) -> None:
        """Set the fields of `NAME_limits`. Those that are left out take their defaults."""
        with self._context.lock:
            self._context.call("set_limits", ctypes.byref(Limits(**limits)))
            self._limits = dict(limits)

    def check(self, job: Job) -> None:
        """Refuse a job that the engine would refuse. This takes no lock, so it does not wait for a step."""
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        arguments = Prompt.of(job.tokens, job.continuation, job.features), job.c_options()
        if status := self._context.functions["check_request"](*map(ctypes.byref, arguments), message, len(message)):
            is_too_long = status == _BAD_SIZE and len(job.tokens) > 0
            raise (ContextLengthError if is_too_long else InputError)(message.value.decode(errors="replace"))

    def filter_logits(self, job: Job, logits: Array, tokens: Array, generated: int) -> None:
        """Filter logits in place as the job would after the decoder's `tokens`, of which the last are its reply."""
        outputs = map(ctypes.byref, (job.c_options(), ctypes.c_int64(), ctypes.c_int()))
        with self._context.lock:
            self._context.call("choose_token", address(logits), address(tokens), len(tokens), generated, *outputs)

    def complete(self, jobs: Iterable[Job]) -> None:
        """Compute jobs together, until each has its completions."""
        waiting = deque(jobs)
        ahead = _JOBS_AHEAD_PER_SEQUENCE * (self._limits.get("max_sequences") or DEFAULT_MAX_SEQUENCES)
        running: list[Request] = []
        try:
            while waiting or running:
                while waiting and len(running) < ahead:
                    running.append(Request(waiting.popleft(), is_streamed=False))
                    self._requests.append(running[-1])
                self._wait_until(lambda: any(request.has_ended for request in running))
                for request in [request for request in running if request.has_ended]:
                    if request.error:
                        raise request.error
                    running.remove(request)
        finally:
            for request in running:
                request.is_abandoned = True

    def stream(self, job: Job) -> Iterator[int]:
        """Yield the tokens of a job's reply as they come. Those of the best beam come when the search has ended."""
        request = Request(job, is_streamed=True)
        try:
            self._requests.append(request)
            position = 0
            while not request.has_ended or position < len(request.tokens):
                self._wait_until(request.has_news)
                for token in request.tokens[position:]:
                    request.read_tokens = position = position + 1
                    yield token
            if request.error:
                raise request.error
        finally:
            request.is_abandoned = True

    def submit(self, request: Request) -> None:
        """Add a request to the next steps, for a caller that schedules them itself. Abandoning it cancels it."""
        self._requests.append(request)

    def step(self) -> None:
        """Compute one step, and bring every request up to date."""
        with self._context.lock:
            self._advance()

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Step the engine until something is ready, or sleep for as long as another thread does that."""
        try:
            while not is_ready():
                try:
                    with self._context.lock.if_free():
                        self._advance()
                except LockBusyError:
                    self._sleep(is_ready)
                else:
                    self._wake_those_served()
                    if self.after_step:
                        self.after_step()
        finally:
            self._hand_over()

    def _sleep(self, is_ready: Callable[[], bool]) -> None:
        alarm: SimpleQueue[None] = SimpleQueue()
        try:
            self._sleepers[alarm] = is_ready
            with suppress(Empty):
                if not is_ready() and self._context.lock.is_busy():
                    alarm.get(timeout=_WAKE_SECONDS)
        finally:
            self._sleepers.pop(alarm, None)

    def _wake_those_served(self) -> None:
        for alarm, is_ready in self._sleepers.copy().items():
            if is_ready():
                alarm.put(None)

    def _hand_over(self) -> None:
        """If no thread is stepping, wake one that still needs steps."""
        if self._sleepers and not self._context.lock.is_busy():
            needy = [alarm for alarm, is_ready in self._sleepers.copy().items() if not is_ready()]
            for alarm in needy[:1]:
                alarm.put(None)

    def _advance(self) -> None:
        """Tell the engine what has changed, compute one step, and collect its results. The lock is held."""
        context, process = self._context, os.getpid()
        context.refuse_reentry(process)
        try:
            context.running_in = process
            if self._process != process:
                self._forget_other_threads(process)
            self._serve(self._update)
            context.call("step", None)
            self._serve(self._collect)
        finally:
            context.running_in = None

    def _forget_other_threads(self, process: int) -> None:
        """In the child of a fork, drop the work of the threads that were left behind. A stream can still be read."""
        for request in self._requests.copy():
            if request.process != process and request.read_tokens is None:
                request.error = InputError("the process was forked during this call; make it again")
        self._sleepers.clear()
        self._process = process

    def _serve(self, serve: Callable[[Request], None]) -> None:
        """Do something for every request, and release those that have ended."""
        for request in self._requests.copy():
            if not request.has_ended and not request.is_abandoned:
                _serve_or_fail(serve, request)
            if request.has_ended or request.is_abandoned:
                self._context.call("release", ctypes.byref(request.handle))
                self._requests.remove(request)

    def _update(self, request: Request) -> None:
        """Submit a new request, and keep a stream paused for as long as its reader is behind."""
        job = request.job
        if not request.handle:
            prompt = Prompt.of(job.tokens, job.continuation, job.features)
            self._context.call("submit", *map(ctypes.byref, (prompt, request.options, request.handle)))
        is_behind = request.read_tokens is not None and len(request.tokens) - request.read_tokens >= _MAX_UNREAD_TOKENS
        must_pause = is_behind or request.is_held
        if must_pause or request.is_paused:
            request.is_paused = True  # After an interrupt here, the next step tells the library again.
            self._context.call("pause", request.handle, must_pause)
            request.is_paused = must_pause

    def _view(self, request: Request, beam: int) -> ReplyView:
        view = ReplyView()
        self._context.call("read", request.handle, beam, ctypes.byref(view))
        return view

    def _collect(self, request: Request) -> None:
        """Run a request's hook on any logits that wait for it, and copy out its new tokens and its completions."""
        if not request.handle:  # It came during the step.
            return
        job, view = request.job, self._view(request, 0)
        if view.logits and job.hook:
            for beam in (self._view(request, number) for number in range(view.beams)):
                job.hook(_array_at(beam.logits, self._vocabulary_size, np.float32), beam.tokens[: beam.length])
            self._context.call("resume", request.handle)
            view = self._view(request, 0)
        if view.ending or job.options["num_beams"] == 1:
            if request.logprobs is not None and view.length > len(request.logprobs):
                request.logprobs.extend(_logprobs_of(job, view)[len(request.logprobs) :].copy())
            request.cached_tokens = view.cached_tokens
            request.tokens += view.tokens[len(request.tokens) : view.length]
        if view.ending:
            job.completions = [self._completion(job, self._view(request, beam)) for beam in range(view.beams)]

    @staticmethod
    def _completion(job: Job, view: ReplyView) -> Completion:
        return Completion(
            tokens=view.tokens[: view.length],
            ending=Ending(view.ending),
            cached_tokens=view.cached_tokens,
            logprobs=_logprobs_of(job, view).copy() if view.logprobs else None,
            score=view.score if job.options["num_beams"] > 1 else None,
        )
