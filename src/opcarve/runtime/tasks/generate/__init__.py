"""The runtime of `--task generate`: a prompt or a conversation to its reply.

The engine in the library generates the tokens, so C, Python and JavaScript give the same reply.

    reply.py           `Reply`, the record of a finished reply
    reply_reader.py    tokens to a `Reply`. reply_parser.py splits off the reasoning and the calls (tool_calls.py,
                       arguments.py), by the markers (markers.py) of the model's reply_format.py
    detokenizer.py     tokens to text, and token_texts.py the bytes of each
    constrained.py     a reply under `json_schema` or `regex`, by way of json_schema.py and the masks of grammar.py
    command_line.py    what `opcarve run` does: replies to texts, or a conversation
    conversation.py    messages to tokens, by way of messages.py, chat_template.py and control_tokens.py
"""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ....errors import InputError
from ...arrays import Array
from ..base import Answerer, Listener, TaskNetwork
from ..engine import open_engine
from ..engine.jobs import Completion, Ending, Job, logits_job
from ..engine.options import resolve_options, with_next_seed
from ..engine.structs import TokenTexts
from ..rows import RowMapper
from ..text import checked_text, load_tokenizer
from .command_line import Command
from .constrained import with_grammar, with_true_ending
from .detokenizer import Detokenizer
from .grammar import Constraint, GrammarCompiler
from .reply import Reply, ReplyDelta
from .reply_reader import Parser, ReplyReader
from .token_texts import token_texts
from .tool_calls import OfferedTools

if TYPE_CHECKING:
    from tokenizers import Tokenizer

log = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""A text to continue, the messages of a conversation, or token ids."""

Variables = Mapping[str, Any] | None
"""What a chat template gets beside the messages."""

_PROMPT_OPTIONS = ("template_variables", "continue_final_message", "tools", "json_schema")
"""These are judged with each prompt, unlike the options of the engine."""


def _is_tokens(prompt: Any) -> bool:
    """Return whether a prompt is token ids, and neither a text nor messages."""
    if isinstance(prompt, list | tuple):
        return len(prompt) > 0 and isinstance(prompt[0], int | np.integer)
    return hasattr(prompt, "shape")


def _token_array(tokens: Any) -> Array:
    """Return a caller's token ids as an int64 vector."""
    is_list = isinstance(tokens, list | tuple) and all(isinstance(token, int | np.integer) for token in tokens)
    if is_list or hasattr(tokens, "dtype"):
        array = np.asarray(tokens)
        if array.ndim == 1 and (not array.size or array.dtype.kind in "iu"):
            return array.astype(np.int64)
    raise InputError("the tokens are no flat list of whole numbers; give one, as `tokenize` does")


def _template_variables(prompt: Any, variables: Variables, tools: Any, continue_final_message: Any) -> Variables:
    """Return the chat template's variables, with the options that are among them. Token ids have the tools already."""
    if not isinstance(variables, Mapping | None):
        raise InputError(f"template_variables is of type {type(variables).__name__}; give a dict")
    if continue_final_message:
        variables = {**(variables or {}), "continue_final_message": continue_final_message}
    if not tools or _is_tokens(prompt):
        return variables
    if not isinstance(prompt, list | tuple):
        raise InputError("tools go to the chat template, and a text does not; give messages")
    if variables and variables.get("tools") is not None:
        raise InputError("the tools are given twice; leave them out of template_variables")
    return {**(variables or {}), "tools": tools}


def _wanted_completions(job: Job) -> list[Completion]:
    """Return as many completions as a finished job stands for, so that a caller can tell whose each reply is.

    Rules or a grammar can leave a beam search fewer replies than that. The last is then repeated.
    """
    count = job.options["num_return_sequences"] if job.options["num_beams"] > 1 else 1
    return (job.completions + job.completions[-1:] * count)[:count]


class Generator(TaskNetwork):
    """A loaded build that generates text as transformers' `generate` does."""

    task = "generate"
    optional_packages: ClassVar[Mapping[str, str]] = {"grammar": "llguidance"}

    def set_up(self) -> None:
        self._tokenizer = load_tokenizer(self)
        self.engine = open_engine(self, self.settings["decoder"])
        self._detokenizer = Detokenizer(self._tokenizer, self.settings["cleans_spaces"])
        self._defaults: dict[str, Any] = self.settings["defaults"]
        self._decoder_start: list[int] | None = self.settings["decoder_start"]
        """The tokens that an encoder-decoder's reply starts from. Its prompt goes to the encoder."""
        self._chat = None
        if self.settings["chat"]:
            from .conversation import ChatTokenizer  # Only this needs Jinja.

            self._chat = ChatTokenizer(self.settings["chat"], self._tokenizer)
        self._grammars = GrammarCompiler(self._tokenizer, self.settings["decoder"]["vocabulary"])
        self._reader = ReplyReader(self._detokenizer, self._chat, self.settings["chat"])

    @classmethod
    def required_packages(cls, settings: Mapping[str, Any]) -> list[str]:
        if not settings["chat"]:
            return ["tokenizers"]
        return ["tokenizers", "jinja2", *(["regex"] if settings["chat"]["reply_format"] else [])]

    def tokenize(self, prompt: Prompt, template_variables: Mapping[str, Any] | None = None) -> list[int]:
        """Return a prompt's tokens. Messages go through the chat template, with `template_variables` such as tools."""
        # A copy forgets this. Setting it needs the tokenizer to itself, which other threads may be using.
        if self._tokenizer.encode_special_tokens != self.settings["splits_special_tokens"]:
            self._tokenizer.encode_special_tokens = self.settings["splits_special_tokens"]
        if not isinstance(prompt, list | tuple):
            if template_variables:
                raise InputError("template_variables go to the chat template, and a text does not; give messages")
            return list(self._tokenizer.encode(checked_text(prompt, "the prompt")).ids)
        if self._chat is None:
            raise InputError("the model has no chat template, so it takes no list of messages; give one text")
        return self._chat.tokenize(prompt, template_variables or {})

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Return the text of the tokens, without special tokens."""
        ids = _token_array(tokens)
        fits_uint32 = (ids >= 0) & (ids < 2**32)  # The tokenizer skips an unknown id, but only one of this type.
        return self._detokenizer.text(ids[fits_uint32].tolist())

    def reply(self, prompt: Prompt, **options: Any) -> Any:
        """Return the `Reply` to a text, a list of messages or token ids; with `num_return_sequences`, a list of them.

        Options have transformers' names where it has them, and the model's generation config sets their defaults.
        docs/generate.md lists them. A temperature alone samples, and 0 is greedy. Unless a length is set, the reply
        runs to its end token or to the end of the context window. Calls to the `tools` become its `tool_calls`. Its
        text matches `json_schema` or `regex`, unless its `finish_reason` is "length".
        """
        if options.get("num_return_sequences") is None:
            options["num_return_sequences"] = 1
        tools = self._reader.offered(options.get("tools"))
        replies = self._complete(self._jobs(prompt, **options), tools)
        return replies[0] if options["num_return_sequences"] == 1 else replies

    def replies(self, prompts: Sequence[Prompt], **options: Any) -> list[Reply]:
        """Return a `Reply` for each prompt, or `num_return_sequences` of them in turn. They are computed together.

        Each is what `reply` would give, bit for bit.
        """
        if not isinstance(prompts, list | tuple):
            raise InputError(f"the prompts are of type {type(prompts).__name__}; give a list, or call `reply`")
        tools = self._reader.offered(options.get("tools"))
        options = with_grammar(self._grammars, self._defaults, options)  # One grammar serves all the prompts.
        self._check_options(options)
        jobs = []
        for index, prompt in enumerate(prompts):
            try:
                jobs += self._jobs(prompt, **options)
            except InputError as error:
                raise InputError(f"in prompt {index}, {error}") from None
        return self._complete(jobs, tools)

    def stream_reply(self, prompt: Prompt, **options: Any) -> Iterator[ReplyDelta]:
        """Return an iterator over the pieces of `reply` as they come. The last one holds the whole `Reply`."""
        tools = self._reader.offered(options.get("tools"))
        job = self._stream_job(prompt, options)
        return self._reader.stream(job, self._stream_tokens(job), tools)

    def generate(self, prompt: Prompt, **options: Any) -> Any:
        """Return the whole text of the reply, or with `num_return_sequences` a list. The options are `reply`'s."""
        if options.get("num_return_sequences") is None:
            options["num_return_sequences"] = 1
        completed = self._completions(self._jobs(prompt, **options))
        texts = [self._reader.whole_text(job, completion) for job, completion in completed]
        return texts[0] if options["num_return_sequences"] == 1 else texts

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Return an iterator over the text of `generate`, in pieces as they come."""
        job = self._stream_job(prompt, options)
        return self._reader.stream_text(job, self._stream_tokens(job))

    def generate_tokens(self, prompt: Sequence[int], **options: Any) -> Iterator[int]:
        """Return an iterator over the tokens of the reply to a prompt of token ids, its end token included."""
        return self._stream_tokens(self._stream_job(_token_array(prompt), options))

    def next_logits(self, prompt: Sequence[int], reply: Sequence[int] = ()) -> Array:
        """Return the model's unfiltered logits for the token after `prompt` and the `reply` so far, in float32."""
        job, rows = logits_job(_token_array(prompt), _token_array(reply))
        self.engine.check(job)
        self.engine.complete([job])
        return rows[0]

    def filtered_logits(self, logits: Any, prompt: Sequence[int], reply: Sequence[int] = (), **options: Any) -> Array:
        """Return `next_logits(prompt, reply)` after the penalties, the config's rules and the sampling filters."""
        filtered = np.array(logits, np.float32)
        vocabulary_size = self.settings["decoder"]["vocabulary"]
        if filtered.shape != (vocabulary_size,):
            raise InputError(f"the logits have the shape {list(filtered.shape)}; give [{vocabulary_size}]")
        job, *_ = self._jobs(_token_array(prompt), **options)
        reply_tokens = _token_array(reply)
        if job.hook:
            job.hook(filtered, reply_tokens.tolist())
        tokens = np.concatenate([self._decoder_start or job.tokens, reply_tokens])
        self.engine.filter_logits(job, filtered, tokens, len(reply_tokens))
        return filtered

    def jobs_with_parsers(
        self, prompt: Prompt, count: int, *, parses_markers: bool = True, **options: Any
    ) -> list[tuple[Job, Parser]]:
        """Check a prompt, and return `count` jobs for a caller that steps the engine itself, as a server does.

        They are the samples of `num_return_sequences`. Each parser gives the pieces of `stream_reply`, or without
        `parses_markers` those of `stream`.
        """
        tools = self._reader.offered(options.get("tools"))
        first = self._stream_job(prompt, options)
        jobs = [
            replace(first, options=with_next_seed(first.options, sample), hook=copy.copy(first.hook), completions=[])
            for sample in range(count)
        ]
        return [(job, self._reader.parser(job, tools, parses_markers)) for job in jobs]

    @property
    def tokenizer(self) -> "Tokenizer":
        """The model's tokenizer."""
        return self._tokenizer

    def reasoning_field(self, has_tools: bool) -> str | None:
        """Return the field of a message from which the chat template reads reasoning, or None if it reads none."""
        return self._chat.reasoning_field(has_tools) if self._chat else None

    @cached_property
    def _token_texts(self) -> TokenTexts:
        return TokenTexts.of(token_texts(self._tokenizer))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_token_texts"}

    def _jobs(
        self,
        prompt: Any,
        *,
        template_variables: Variables = None,
        continue_final_message: bool | str | None = None,
        **given: Any,
    ) -> list[Job]:
        """Check a prompt and its options, and return its job. Several samples are a job each."""
        given = with_grammar(self._grammars, self._defaults, given)
        grammar, tools = given.pop("json_schema", None), given.pop("tools", None)
        options = resolve_options(self._defaults, given)
        template_variables = _template_variables(prompt, template_variables, tools, continue_final_message)
        is_tokenized = _is_tokens(prompt) and not template_variables
        job = Job(
            tokens=_token_array(prompt if is_tokenized else self.tokenize(prompt, template_variables)),
            options=options,
            token_texts=self._token_texts if options["stop_strings"] else None,
        )
        self.engine.check(job)
        samples = options["num_return_sequences"] if options["num_beams"] == 1 else 1
        jobs = [replace(job, options=with_next_seed(options, sample)) for sample in range(samples)]
        return [replace(job, hook=self._reader.constraint(grammar, job)) for job in jobs] if grammar else jobs

    def _check_options(self, options: Mapping[str, Any]) -> None:
        """Refuse options that no prompt could have, by checking them with the shortest."""
        engine_options = {name: value for name, value in options.items() if name not in _PROMPT_OPTIONS}
        self._jobs([0], **engine_options)

    def _completions(self, jobs: list[Job]) -> list[tuple[Job, Completion]]:
        """Compute the jobs together, and return each completion that was asked for with its job."""
        self.engine.complete(jobs)
        for job in jobs:
            self._check_ending(job)
        return [(job, completion) for job in jobs for completion in _wanted_completions(job)]

    def _complete(self, jobs: list[Job], tools: OfferedTools) -> list[Reply]:
        return [self._reader.read(job, completion, tools) for job, completion in self._completions(jobs)]

    def _stream_job(self, prompt: Any, options: dict[str, Any]) -> Job:
        """Check a stream's prompt and options before it starts, and return its one job."""
        if options.get("num_return_sequences") not in (None, 1):
            raise InputError("a stream gives one reply; leave out num_return_sequences, or call `replies`")
        options["num_return_sequences"] = 1
        (job,) = self._jobs(prompt, **options)
        return job

    def _stream_tokens(self, job: Job) -> Iterator[int]:
        yield from self.engine.stream(job)
        self._check_ending(job)

    def _check_ending(self, job: Job) -> None:
        """Let no reply pass for whole that its grammar rejects, and warn of one that the context window cuts short."""
        if isinstance(job.hook, Constraint):
            returned = job.completions[: job.options["num_return_sequences"]]
            job.completions = [with_true_ending(job.hook, completion) for completion in returned]
        if job.completions[0].ending == Ending.CONTEXT_FULL:
            length = self.settings["decoder"]["context"]
            log.warning("the reply is cut short: with its prompt it fills the context window of %d tokens", length)

    def run_from_flags(self, listener: Listener, *, text: list[str], **flags: Any) -> list[Any]:
        return Command(self, **flags).reply_to_texts(text, listener)

    def row_mapper(self, **flags: Any) -> RowMapper:
        return Command(self, **flags).row_mapper()

    def conversation_from_flags(self, **flags: Any) -> Answerer:
        command = Command(self, **flags)
        command.check()
        return command.answer
