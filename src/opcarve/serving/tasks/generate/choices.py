"""Reading the tokens of one choice as its text, its reasoning and its tool calls, up to any stop string."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.engine.binding import Request
from opcarve.runtime.tasks.engine.jobs import Ending, Job
from opcarve.runtime.tasks.generate.constrained import with_true_ending
from opcarve.runtime.tasks.generate.grammar import Constraint
from opcarve.runtime.tasks.generate.reply import FinishReason, ReplyDelta
from opcarve.runtime.tasks.generate.reply_reader import Parser


class StopStrings:
    """This passes a text on until a stop string, and holds back exactly the tail that could begin one.

    The engine's own stop strings are transformers', which stay in the text and may begin in the prompt.
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""
        self.has_stopped = False

    def feed(self, piece: str) -> str:
        """Return the text that is now sure to come before any stop string."""
        text = self._held + piece
        found = [(start + len(string), start) for string in self._strings if (start := text.find(string)) >= 0]
        if found:  # The one that ends first counts, so it makes no difference how the text was cut into pieces.
            self._held, self.has_stopped = "", True
            return text[: min(found)[1]]
        could_begin = (place for place in range(len(text)) if self._begins_one(text[place:]))
        safe = next(could_begin, len(text))
        self._held = text[safe:]
        return text[:safe]

    def _begins_one(self, tail: str) -> bool:
        return any(string.startswith(tail) for string in self._strings)

    def release(self) -> str:
        """Return what was held back, since no text follows it."""
        held, self._held = self._held, ""
        return held


@dataclass(frozen=True)
class Update:
    """What a choice has gained by one token, by its end, or in all."""

    choice: "Choice"
    deltas: list[ReplyDelta]
    logprobs: list[Array]
    """If asked for, a row of `Completion.logprobs` for each new token but an end token."""
    finish_reason: FinishReason | None


class Choice:
    """A choice is one of the replies that a request asks for."""

    def __init__(self, job: Job, parser: Parser, stop_strings: Sequence[str] = (), has_one_call: bool = False) -> None:
        self.index = 0
        self.request = Request(job, is_streamed=False, follows_logprobs=True)
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        """How many of those came up to the end of the reasoning."""
        self.finish_reason: FinishReason | None = None
        self._parser = parser
        self._stop_strings = StopStrings(stop_strings) if stop_strings else None
        self._has_one_call = has_one_call
        self._calls = 0

    def read(self) -> list[Update]:
        """Return an update for each new token that adds anything, so that a stream is the same however it is timed."""
        request = self.request
        has_ended = request.has_ended  # This is read first, since the engine's thread sets it after the last token.
        if request.error:
            raise request.error
        updates = []
        deltas: list[ReplyDelta]
        for token in request.tokens[self.completion_tokens :]:
            deltas, logprobs = [], []
            if request.logprobs and token not in request.job.options["eos_token_id"]:
                logprobs.append(request.logprobs[self.completion_tokens])
            self.completion_tokens += 1
            self._pass_on(self._parser.feed(token), deltas)
            if deltas or logprobs or self.finish_reason:
                updates.append(Update(self, deltas, logprobs, self.finish_reason))
            if self.finish_reason:
                request.is_abandoned = True
                return updates
        if has_ended:
            deltas = []
            self._finish(deltas)
            updates.append(Update(self, deltas, [], self.finish_reason))
        return updates

    def _pass_on(self, parsed: list[ReplyDelta], deltas: list[ReplyDelta]) -> None:
        """Add the parser's pieces to `deltas`, up to where the choice stops. Only the answer has stop strings."""
        stop_strings = self._stop_strings
        for delta in parsed:
            if delta.text and stop_strings:
                if text := stop_strings.feed(delta.text):
                    deltas.append(ReplyDelta(text=text))
            else:
                if delta.tool_call:
                    self._calls += 1
                    self._release_text(deltas)
                elif delta.reasoning:
                    self.reasoning_tokens = self.completion_tokens
                deltas.append(delta)
            if (stop_strings and stop_strings.has_stopped) or (self._has_one_call and self._calls):
                self.finish_reason = "tool_calls" if self._calls else "stop"
                return

    def _release_text(self, deltas: list[ReplyDelta]) -> None:
        if self._stop_strings and (held := self._stop_strings.release()):
            deltas.append(ReplyDelta(text=held))

    def _finish(self, deltas: list[ReplyDelta]) -> None:
        job = self.request.job
        completion = job.completions[0]
        if isinstance(job.hook, Constraint):
            completion = with_true_ending(job.hook, completion)
        self._pass_on(self._parser.finish(is_cut=completion.ending != Ending.END_TOKEN), deltas)
        if not self.finish_reason:
            self._release_text(deltas)
            is_whole = completion.ending in (Ending.END_TOKEN, Ending.STOP_STRING)
            self.finish_reason = ("tool_calls" if self._calls else "stop") if is_whole else "length"


async def whole_choices(batches: AsyncGenerator[list[Update], None], count: int) -> list[Update]:
    """Return all the updates of each of `count` choices as one."""
    by_choice: list[list[Update]] = [[] for _ in range(count)]
    async with aclosing(batches):
        async for updates in batches:
            for update in updates:
                by_choice[update.choice.index].append(update)
    return [
        Update(
            updates[-1].choice,
            [delta for update in updates for delta in update.deltas],
            [row for update in updates for row in update.logprobs],
            updates[-1].finish_reason,
        )
        for updates in by_choice
    ]
