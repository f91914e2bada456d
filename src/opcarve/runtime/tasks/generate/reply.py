"""A finished reply, as `reply` and `replies` return it, and the pieces in which `stream_reply` gives it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..engine.jobs import Completion, Ending
from .tool_calls import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A reply holds the answer to one prompt, and how it came about."""

    text: str
    """The answer, without the reasoning and the tool calls."""
    tokens: list[int]
    """The tokens that were generated, the end token included."""
    finish_reason: FinishReason
    prompt_tokens: int
    """How many tokens the prompt had."""
    cached_tokens: int = field(default=0, compare=False)
    """How many of those were not computed again. This alone depends on what else the network has done."""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[float] | None = None
    """If asked for, the logarithm of the probability that the model gave each token, before any filter."""
    top_logprobs: list[dict[int, float]] | None = None
    """With `logprobs=N`, the N likeliest tokens in the place of each, the likeliest first."""
    score: float | None = None
    """With beams, the score by which the reply was ranked."""
    reasoning_field: str | None = field(default=None, repr=False, compare=False)
    """The field of a message from which the chat template reads reasoning, if it reads any."""

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message that puts this reply in the conversation for the next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning and self.reasoning_field:
            message[self.reasoning_field] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message

    @property
    def completion_tokens(self) -> int:
        """How many tokens were generated."""
        return len(self.tokens)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class ReplyDelta:
    """The next piece of a streamed reply: some of its answer, some of its reasoning, or one whole tool call."""

    text: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None
    reply: Reply | None = None
    """The finished reply. The last delta of a stream has this, and nothing else."""


def make_reply(
    completion: Completion, deltas: Sequence[ReplyDelta], prompt_tokens: int, reasoning_field: str | None
) -> Reply:
    """Return the reply that the engine's tokens make, given the pieces that they were parsed into."""
    logprobs = top_logprobs = None
    if completion.logprobs is not None:
        logprobs = completion.logprobs["logprob"][:, 0].tolist()
        # A model may rule out so many tokens that fewer are left than were asked for.
        top_logprobs = [dict(row[row["token"] >= 0].tolist()) for row in completion.logprobs[:, 1:]]
    tool_calls = [delta.tool_call for delta in deltas if delta.tool_call]
    finish_reason: FinishReason = "length"
    if completion.ending in (Ending.END_TOKEN, Ending.STOP_STRING):
        finish_reason = "tool_calls" if tool_calls else "stop"
    return Reply(
        text="".join(delta.text for delta in deltas),
        tokens=completion.tokens,
        finish_reason=finish_reason,
        prompt_tokens=prompt_tokens,
        cached_tokens=completion.cached_tokens,
        reasoning="".join(delta.reasoning for delta in deltas) or None,
        tool_calls=tool_calls,
        logprobs=logprobs,
        top_logprobs=top_logprobs,
        score=completion.score,
        reasoning_field=reasoning_field,
    )
