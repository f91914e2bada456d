"""What an engine is asked to do, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from ...arrays import Array
from .options import DEFAULTS
from .structs import Options, TokenTexts

LogitsHook = Callable[[Array, list[int]], None]
"""Changes one row of logits in place, given the reply's tokens so far. It is the first link in the chain of filters.

It is called for each beam, on whichever thread is stepping the engine. After an interrupt it may get a row again.
"""


class Ending(IntEnum):
    """Why a token is the last of its reply, as in the library's enum `NAME_ending`."""

    GOES_ON = 0
    END_TOKEN = 1
    MAX_TOKENS = 2
    CONTEXT_FULL = 3
    STOP_STRING = 4


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The tokens of one finished reply."""

    tokens: list[int]
    ending: Ending
    cached_tokens: int = 0
    logprobs: Array | None = None
    """If asked for, a row for each token: its `LOGPROB` record, and then those of the likeliest tokens."""
    score: float | None = None
    """With beams, the sum of the log-probabilities over the length penalty."""


@dataclass(eq=False, kw_only=True)
class Job:
    """A job is one prompt with its resolved options. The arrays are contiguous, and tokens are int64."""

    tokens: Array
    options: Mapping[str, Any]
    continuation: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    features: Array | None = None
    hook: LogitsHook | None = None
    token_texts: TokenTexts | None = None
    completions: list[Completion] = field(default_factory=list)
    """The engine sets this when the job has ended: one completion, or with beams all of them, the best first."""

    def c_options(self) -> Options:
        return Options.of(self.options, self.token_texts, has_hook=self.hook is not None)


GREEDY = DEFAULTS | {"seed": 0, "temperature": 0.0}
"""The resolved options of a reply that takes the likeliest token, and has no end token."""


def logits_job(tokens: Array, continuation: Array, features: Array | None = None) -> tuple[Job, list[Array]]:
    """Return a job that only computes the logits after its prompt, and the list to which it adds them."""
    rows: list[Array] = []

    def keep(logits: Array, _reply: list[int]) -> None:
        rows.append(logits.copy())

    options = GREEDY | {"max_new_tokens": 1}
    return Job(tokens=tokens, continuation=continuation, features=features, options=options, hook=keep), rows
