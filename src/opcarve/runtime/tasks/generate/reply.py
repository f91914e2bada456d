"""A finished reply, as `reply` and `replies` return it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..engine.jobs import Completion, Ending

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A reply holds the answer to one prompt, and how it came about."""

    text: str
    tokens: list[int]
    """The tokens that were generated, the end token included."""
    finish_reason: FinishReason
    prompt_tokens: int
    """How many tokens the prompt had."""
    cached_tokens: int = field(default=0, compare=False)
    """How many of those were not computed again. This alone depends on what else the network has done."""
    reasoning: str | None = None
    tool_calls: list[Any] = field(default_factory=list)
    logprobs: list[float] | None = None
    """If asked for, the logarithm of the probability that the model gave each token, before any filter."""
    top_logprobs: list[dict[int, float]] | None = None
    """With `logprobs=N`, the N likeliest tokens in the place of each, the likeliest first."""
    score: float | None = None
    """With beams, the score by which the reply was ranked."""

    @property
    def completion_tokens(self) -> int:
        """How many tokens were generated."""
        return len(self.tokens)

    def __str__(self) -> str:
        return self.text


def make_reply(completion: Completion, text: str, prompt_tokens: int) -> Reply:
    """Return the reply that the engine's tokens and their text make."""
    logprobs = top_logprobs = None
    if completion.logprobs is not None:
        logprobs = completion.logprobs["logprob"][:, 0].tolist()
        # A model may rule out so many tokens that fewer are left than were asked for.
        top_logprobs = [dict(row[row["token"] >= 0].tolist()) for row in completion.logprobs[:, 1:]]
    return Reply(
        text=text,
        tokens=completion.tokens,
        finish_reason="stop" if completion.ending in (Ending.END_TOKEN, Ending.STOP_STRING) else "length",
        prompt_tokens=prompt_tokens,
        cached_tokens=completion.cached_tokens,
        logprobs=logprobs,
        top_logprobs=top_logprobs,
        score=completion.score,
    )
