"""The decoding loop for the builds of earlier releases, whose libraries have no engine. Nothing new uses it.

Such a build keeps one sequence's KV cache as its state, and has these entries:

    decode(tokens, upto[, source]) -> logits   feeds `tokens` from position len(upto) - 1 on
    encode(source) -> hidden                   runs an encoder. `decode` reads only the length of its `source`
    cached() -> tokens, source, lengths        says which tokens the state holds; Whisper lacks it
"""

import ctypes
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from .arrays import Array, address
from .context import Context
from .entry import Entry

if TYPE_CHECKING:
    from .tasks.engine.jobs import Job

_MIN_PREFILL_TOKENS = 8
"""These kernels round differently for fewer rows, and a prompt that is given again should get the same reply."""


def _common_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class OldEngine:
    """This has the methods of `Engine`, and takes one job at a time."""

    def __init__(
        self, context: Context, entries: Mapping[str, Entry], settings: Mapping[str, Any], start: list[int] | None
    ) -> None:
        """`start` has the tokens that the decoder begins with, if the prompt goes to an encoder."""
        self._context = context
        self._entries = entries
        self._settings = settings
        self._start = start
        self._features: Array | None = None
        """What Whisper's encoder was last given."""

    def check(self, job: "Job") -> None:
        with self._context.lock:
            self._context.call("check_prompt", address(job.tokens), len(job.tokens), ctypes.byref(job.c_options()))

    def filter_logits(self, job: "Job", logits: Array, tokens: Array, generated: int) -> tuple[int, int]:
        """Filter the logits in place, and return the chosen token and its finish reason."""
        token, ending = ctypes.c_int64(), ctypes.c_int()
        outputs = map(ctypes.byref, (job.c_options(), token, ending))
        with self._context.lock:
            self._context.call("choose_token", address(logits), address(tokens), len(tokens), generated, *outputs)
        return token.value, ending.value

    def complete(self, jobs: Iterable["Job"]) -> None:
        for job in jobs:
            with self._context.lock:
                list(self.stream(job))

    def stream(self, job: "Job") -> Iterator[int]:
        from .tasks.engine.jobs import Completion, Ending

        prompt = np.concatenate([self._start or job.tokens, job.continuation])
        reply: list[int] = []
        ending = 0
        while not ending:
            tokens = np.concatenate([prompt, np.array(reply, np.int64)])
            with self._context.lock:
                logits = self._logits_after(job, tokens, len(reply))
                if job.hook:
                    job.hook(logits, reply)
                if job.features is None:
                    token, ending = self.filter_logits(job, logits, tokens, len(reply))
                else:
                    token = int(logits.argmax())
                    is_last = len(reply) + 1 == job.options["max_new_tokens"]
                    ending = Ending.END_TOKEN if token in job.options["eos_token_id"] else Ending.MAX_TOKENS * is_last
            reply.append(token)
            yield token
        job.completions = [Completion(tokens=reply, ending=Ending(ending))]

    def _logits_after(self, job: "Job", tokens: Array, generated: int) -> Array:
        if len(tokens) > self._settings["context"]:
            raise InputError(f"{len(tokens)} tokens do not fit a context window of {self._settings['context']}")
        for _attempt in range(2):
            logits = self._feed(job, tokens, self._cached_length(job, tokens, generated))
            if logits.max() < math.inf:
                return logits
            # An overflow spoils its whole chunk of the KV cache, so this one may be left from another prompt.
            self._features = None
            self._context.call("reset")
        raise InputError("the logits are not finite, as when a float16 KV cache overflows; build in float32")

    def _cached_length(self, job: "Job", tokens: Array, generated: int) -> int:
        """Return how many of the tokens need not be computed again, and encode the source if the state has another."""
        if job.features is not None:
            if job.features is self._features:
                return len(tokens) - 1 if generated else 0
            self._features = None
            self._entries["encode"].run({"source": job.features})
            self._features = job.features
            return 0
        cached = self._entries["cached"].run({})
        length, source_length = cached["lengths"].tolist()
        if self._start and not np.array_equal(job.tokens, cached["source"][:source_length]):
            self._entries["encode"].run({"source": job.tokens[None]})
            return 0
        is_trimmable = self._settings["rewinds"]
        recomputed = _MIN_PREFILL_TOKENS if is_trimmable and not generated and not job.hook else 1
        common = _common_length(cached["tokens"][:length], tokens[: max(len(tokens) - recomputed, 0)])
        return common if is_trimmable or common == length else 0

    def _feed(self, job: "Job", tokens: Array, position: int) -> Array:
        """Feed the tokens from `position` on, in chunks of equal size, and return the logits after the last."""
        source = np.zeros(len(job.tokens), bool)
        while remaining := len(tokens) - position:
            count = remaining // math.ceil(remaining / self._settings["chunk"])
            inputs = {"tokens": tokens[position : position + count], "upto": np.zeros(position + 1, bool)}
            logits = self._entries["decode"].run(inputs | {"source": source})["logits"]
            position += count
        return logits
