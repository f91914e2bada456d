"""What `opcarve run` does with a language model: replies to `--text` or to a corpus, or a conversation."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ....common.paths import user_path
from ....common.task_registry import TEXT
from ....errors import InputError
from ..base import Listener
from ..rows import RowMapper
from ..text import checked_text
from .json_schema import MAX_CHARACTERS
from .messages import Message
from .reply import Reply, ReplyDelta

if TYPE_CHECKING:
    from . import Generator, Prompt

_CORPUS_BATCH_ROWS = 128
"""The engine's batch runs empty at the end of so many prompts, so they are several times its sequences."""
_REPLY_SHARE_OF_CONTEXT = 0.25
"""A conversation drops old turns to leave this much of the context window for a reply, unless that must be shorter."""


def _read_schema(argument: str) -> str:
    """Return the JSON that `--json-schema` gives, in a file or as the argument itself."""
    if argument.lstrip().startswith("{"):
        return argument
    try:
        with user_path(argument).open(encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS + 1)
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InputError(f"cannot read the schema {argument:.200}: {cause}; give a JSON file, or JSON") from None


class Command:
    """The flags of `opcarve run`, as the prompts and the options of a generator."""

    def __init__(
        self,
        network: "Generator",
        *,
        no_chat: bool = False,
        system: str | None = None,
        stop: list[str] | None = None,
        json_schema: str | None = None,
        **options: Any,
    ) -> None:
        self._network = network
        self._uses_template = bool(network.settings["chat"]) and not no_chat
        if system is not None and not self._uses_template:
            cause = "--no-chat leaves that out" if network.settings["chat"] else "the model has none"
            raise InputError(f"--system goes to the chat template, and {cause}; put it at the start of the text")
        self._system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        schema = None if json_schema is None else _read_schema(json_schema)
        self._options: dict[str, Any] = dict(options, stop_strings=stop, json_schema=schema, num_return_sequences=1)
        self._is_constrained = schema is not None or "regex" in options
        self._history: list[Message] = []
        """The turns of a conversation so far, each a user's message and the assistant's."""

    def _prompt(self, text: str, history: Iterable[Message] = ()) -> "Prompt":
        return [*self._system, *history, {"role": "user", "content": text}] if self._uses_template else text

    def _note_if_cut(self, reply: Reply, listener: Listener) -> None:
        if self._is_constrained and reply.finish_reason == "length":
            listener.note("the reply reached its length limit, so it may not match; raise --max-new-tokens")

    def _answer_pieces(self, deltas: Iterable[ReplyDelta], listener: Listener) -> Iterator[str]:
        for delta in deltas:
            yield delta.text
            if delta.reply:
                self._note_if_cut(delta.reply, listener)

    def _stream(self, prompt: "Prompt", listener: Listener) -> Iterator[str]:
        """Check a prompt at once, and return an iterator over the text of `generate`."""
        if self._is_constrained:
            return self._answer_pieces(self._network.stream_reply(prompt, **self._options), listener)
        return self._network.stream(prompt, **self._options)

    def _whole_text(self, reply: Reply, listener: Listener) -> str:
        self._note_if_cut(reply, listener)
        return reply.text if self._is_constrained else self._network.detokenize(reply.tokens)

    def reply_to_texts(self, texts: list[str], listener: Listener) -> list[str]:
        """Return the reply to each text. They are computed together, unless the listener can show each as it grows."""
        prompts = [self._prompt(text) for text in texts]
        has_beams = self._options.get("num_beams", self._network.settings["defaults"].get("num_beams", 1)) > 1
        streams: list[Iterable[str]]
        if len(prompts) > 1 and (has_beams or not listener.shows_text):
            streams = [[self._whole_text(reply, listener)] for reply in self._network.replies(prompts, **self._options)]
        else:
            streams = [self._stream(prompt, listener) for prompt in prompts]  # A bad one is refused before any reply.
        replies = []
        for stream in streams:
            reply = ""
            for piece in stream:
                reply += piece
                listener.text(piece)
            listener.text("\n")
            replies.append(reply)
        return replies

    def _answer_rows(self, texts: list[str]) -> list[list[str]]:
        prompts = [self._prompt(checked_text(text, "the prompt")) for text in texts]
        replies = self._network.replies(prompts, **self._options)
        return [[self._whole_text(reply, Listener()) for reply in replies], [reply.finish_reason for reply in replies]]

    def row_mapper(self) -> RowMapper:
        """Return how each row of a corpus gets its reply, or refuse flags with which none could."""
        self._network.replies([], **self._options)
        return RowMapper(
            inputs=(TEXT,),
            columns={"reply": str, "finish_reason": str},
            answer=self._answer_rows,
            batch_rows=_CORPUS_BATCH_ROWS,
            resolved_flags={"json_schema": self._options["json_schema"]},
        )

    def check(self) -> None:
        """Refuse flags with which no line of a conversation could be answered. A stream computes nothing unread."""
        self._network.stream(self._prompt("Hello"), **self._options)

    def _history_that_fits(self, line: str) -> list[Message]:
        """Return the latest turns that leave room for this line and a reply."""
        context = self._network.settings["decoder"]["context"]
        room = max(1, min(int(context * _REPLY_SHARE_OF_CONTEXT), self._options.get("max_new_tokens", context)))
        history = self._history
        while history and len(self._network.tokenize(self._prompt(line, history))) + room > context:
            history = history[2:]
        return history

    def answer(self, line: str, listener: Listener) -> None:
        """Answer the next line of a conversation. Without a chat template, each line is continued on its own."""
        if not self._uses_template:
            for piece in self._stream(line, listener):
                listener.text(piece)
            return
        history = self._history_that_fits(line)
        deltas = self._network.stream_reply(self._prompt(line, history), **self._options)  # A refusal drops no turn.
        if dropped := (len(self._history) - len(history)) // 2:
            turns = "its oldest turn is" if dropped == 1 else f"its {dropped} oldest turns are"
            listener.note(f"the conversation has outgrown the context window, so {turns} dropped")
        message = {"role": "assistant", "content": ""}
        self._history = [*history, {"role": "user", "content": line}, message]  # An interrupt leaves what has come.
        after_reasoning = ""
        for delta in deltas:
            if delta.reasoning:
                listener.text(delta.reasoning)
                after_reasoning = "\n\n"
            if delta.text:
                message["content"] += delta.text
                listener.text(after_reasoning + delta.text)
                after_reasoning = ""
            if delta.reply:
                self._note_if_cut(delta.reply, listener)
