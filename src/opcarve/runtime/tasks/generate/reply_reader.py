"""Reading a job's tokens as a `Reply`, whole or as a stream, with a parser only where there are markers to find."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from ....errors import InputError
from ..engine.jobs import Completion, Ending, Job
from .constrained import ConstrainedParser
from .detokenizer import Detokenizer, TextStream
from .grammar import Constraint, Grammar
from .messages import to_plain_data
from .reply import Reply, ReplyDelta, make_reply
from .tool_calls import OfferedTools, parameters_by_tool

if TYPE_CHECKING:
    from .conversation import ChatTokenizer
    from .reply_format import ReplyFormat
    from .reply_parser import ReplyParser


class Parser(Protocol):
    """A parser is fed one reply's tokens, and gives the pieces of the reply."""

    def feed(self, token: int) -> list[ReplyDelta]: ...

    def finish(self, is_cut: bool) -> list[ReplyDelta]: ...


class _PlainParser:
    """The parser of a reply that is all answer."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._stream = TextStream(detokenizer)

    def feed(self, token: int) -> list[ReplyDelta]:
        return [ReplyDelta(text=piece)] if (piece := self._stream.feed(token)) else []

    def finish(self, is_cut: bool) -> list[ReplyDelta]:
        return [ReplyDelta(text=rest)] if (rest := self._stream.finish()) else []


class ReplyReader:
    """A reply reader knows how one model marks its replies, and whether its tool calls can be read."""

    def __init__(
        self, detokenizer: Detokenizer, chat: "ChatTokenizer | None", chat_settings: Mapping[str, Any] | None
    ) -> None:
        self._detokenizer = detokenizer
        self._chat = chat
        self._tools_refusal: str | None = "the model has no chat template, so it takes no tools; leave them out"
        self.format: ReplyFormat | None = None
        if chat_settings:
            self._tools_refusal = chat_settings["tools_refusal"]
        if chat_settings and chat_settings["reply_format"]:
            from . import reply_format  # Only this needs `regex`.

            self.format = reply_format.ReplyFormat(chat_settings["reply_format"], detokenizer.tokenizer)

    def offered(self, tools: Any) -> OfferedTools:
        """Check a caller's `tools`, and return their parameters. Refuse them if no call could be read."""
        try:
            offered = {} if tools is None else parameters_by_tool(to_plain_data(tools))
        except RecursionError:
            raise InputError("the tools hold themselves, or are nested too deeply; give plain data") from None
        if offered and self._tools_refusal:
            raise InputError(self._tools_refusal)
        return offered

    def constraint(self, grammar: Grammar, job: Job) -> Constraint:
        """Return the hook that holds a job's answer to a grammar, after any reasoning that its prompt leaves open."""
        if self.format is None or self.format.open_reasoning(job.tokens.tolist()) is None:
            return Constraint(grammar)
        return Constraint(grammar, self.format.reasoning_close_text)

    def whole_text(self, job: Job, completion: Completion) -> str:
        """Return what `generate` gives: the text unparsed, or under a grammar the answer that it matched."""
        if isinstance(job.hook, Constraint):
            return self.read(job, completion, {}).text
        return self._detokenizer.text(completion.tokens)

    def stream_text(self, job: Job, tokens: Iterable[int]) -> Iterator[str]:
        """Return an iterator over the pieces of `whole_text`, as the job's `tokens` come."""
        if isinstance(job.hook, Constraint):
            return (delta.text for delta in self._deltas(job, tokens, {}) if delta.text)
        return self._detokenizer.stream(tokens)

    def parser(self, job: Job, tools: OfferedTools, parses_markers: bool = True) -> Parser:
        """Return the parser of a job's tokens. Without `parses_markers`, its text is that of `whole_text`."""
        parser = self._parser(job, tools) if parses_markers or isinstance(job.hook, Constraint) else None
        return parser or _PlainParser(self._detokenizer)

    def _parser(self, job: Job, tools: OfferedTools) -> "ReplyParser | ConstrainedParser | None":
        parser = self._marker_parser(job, tools)
        return (
            ConstrainedParser(job.hook, self._detokenizer.tokenizer, parser)
            if isinstance(job.hook, Constraint)
            else parser
        )

    def _marker_parser(self, job: Job, tools: OfferedTools) -> "ReplyParser | None":
        """Return a parser, or None if no marker can occur. Then the answer is just what `generate` gives."""
        if self.format is None or not (tools or self.format.reasoning_open or self.format.answer_open):
            return None
        from .reply_parser import ReplyParser

        return ReplyParser(self.format, job.tokens.tolist(), tools)

    def _reply(self, job: Job, completion: Completion, deltas: list[ReplyDelta], tools: OfferedTools) -> Reply:
        reasoning_field = self._chat.reasoning_field(has_tools=bool(tools)) if self._chat else None
        return make_reply(completion, deltas, len(job.tokens), reasoning_field)

    def read(self, job: Job, completion: Completion, tools: OfferedTools) -> Reply:
        """Return the reply that one of a finished job's completions is."""
        if parser := self._parser(job, tools):
            deltas = [delta for token in completion.tokens for delta in parser.feed(token)]
            deltas += parser.finish(is_cut=completion.ending != Ending.END_TOKEN)
        else:
            deltas = [ReplyDelta(text=self._detokenizer.text(completion.tokens))]
        return self._reply(job, completion, deltas, tools)

    def _deltas(self, job: Job, tokens: Iterable[int], tools: OfferedTools) -> Iterator[ReplyDelta]:
        parser = self.parser(job, tools)
        for token in tokens:
            yield from parser.feed(token)
        yield from parser.finish(is_cut=job.completions[0].ending != Ending.END_TOKEN)

    def stream(self, job: Job, tokens: Iterable[int], tools: OfferedTools) -> Iterator[ReplyDelta]:
        """Yield the pieces of a job's reply as its `tokens` come, and last the whole reply."""
        deltas = []
        for delta in self._deltas(job, tokens, tools):
            deltas.append(delta)
            yield delta
        yield ReplyDelta(reply=self._reply(job, job.completions[0], deltas, tools))
