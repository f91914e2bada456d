"""A prompt or a conversation to its reply. The library chooses each token, so C and Python give the same."""

import ctypes
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opcarve.errors import InputError
from opcarve.runtime.arrays import Array, address
from opcarve.runtime.tasks.base import Listener, TaskNetwork
from opcarve.runtime.tasks.generate.detokenizer import Spelling
from opcarve.runtime.tasks.generate.options import Options, options_of
from opcarve.runtime.tasks.generate.prefix_cache import FEWEST_TOKENS, CachedDecoder
from opcarve.runtime.tasks.text import checked_text, load_tokenizer

log = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]]
"""A text to continue, or the messages of a conversation."""

_CONTEXT_FULL = 3
"""Of the library's `NAME_ending`."""


def _token_array(tokens: Any) -> Array:
    is_listed = isinstance(tokens, list | tuple) and all(isinstance(each, int | np.integer) for each in tokens)
    array = np.asarray(tokens if is_listed or hasattr(tokens, "dtype") else None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError("the tokens are no flat list of whole numbers; give one, as `tokenize` does")
    return array.astype(np.int64)


class Generator(TaskNetwork):
    task = "generate"

    def set_up(self) -> None:
        self._tokenizer = load_tokenizer(self)
        self._decoder = CachedDecoder(self, self.settings["decoder"])
        self._spelling = Spelling(self._tokenizer, self.settings["cleans_spaces"])
        self._defaults: dict[str, Any] = self.settings["defaults"]
        self._start: list[int] | None = self.settings["decoder_start"]
        """An encoder-decoder's first tokens. Its prompt goes to the encoder."""
        self._chat = None
        if self.settings["chat"]:
            from opcarve.runtime.tasks.generate.conversation import Chat  # Only this needs Jinja.

            self._chat = Chat(self.settings["chat"], self._tokenizer)

    def tokenize(self, prompt: Prompt, template_variables: Mapping[str, Any] | None = None) -> list[int]:
        """Messages go through the chat template, which also gets `template_variables`, such as `tools`."""
        self._tokenizer.encode_special_tokens = self.settings["splits_special_tokens"]  # A copy forgets it.
        if not isinstance(prompt, list | tuple):
            if template_variables:
                raise InputError("template_variables go to the chat template, and a text does not; give messages")
            return list(self._tokenizer.encode(checked_text(prompt, "the prompt")).ids)
        if self._chat is None:
            raise InputError("the model has no chat template, so it takes no list of messages; give one text")
        return self._chat.tokenize(prompt, template_variables or {})

    def detokenize(self, tokens: Sequence[int]) -> str:
        """The text, without special tokens."""
        known = _token_array(tokens)
        return self._spelling.text(known[(known >= 0) & (known < 2**32)].tolist())

    def _checked(self, prompt: Any, options: Options) -> tuple[Array, Array | None]:
        """The decoder's tokens, and the encoder's if there is one."""
        tokens = _token_array(prompt)
        with self._context.lock:
            self._context.call("check_prompt", address(tokens), len(tokens), ctypes.byref(options))
        return (tokens, None) if self._start is None else (np.array(self._start, np.int64), tokens)

    def next_logits(self, prompt: Sequence[int], reply: Sequence[int] = ()) -> Array:
        """float32 [vocabulary]: the model's own logits of the token that follows `prompt` and the `reply` so far."""
        tokens, source = self._checked(prompt, options_of(self._defaults, {"max_new_tokens": 1}))
        with self._context.lock:
            return self._decoder.logits_after(np.concatenate([tokens, _token_array(reply)]), source)

    def generate_tokens(self, prompt: Sequence[int], **options: Any) -> Iterator[int]:
        """The reply to a prompt of token ids, each as it is computed. An end token is among them."""
        chosen = options_of(self._defaults, options)
        return self._reply(*self._checked(prompt, chosen), chosen)

    def _choose(self, logits: Array, tokens: Array, written: int, options: Options) -> tuple[int, int]:
        """The next token, and the library's `NAME_ending`. The logits are filtered in place."""
        token, ending = ctypes.c_int64(), ctypes.c_int()
        references = map(ctypes.byref, (options, token, ending))
        with self._context.lock:
            self._context.call("choose_token", address(logits), address(tokens), len(tokens), written, *references)
        return token.value, ending.value

    def filtered_logits(self, logits: Any, prompt: Sequence[int], reply: Sequence[int] = (), **options: Any) -> Array:
        """What the penalties, the config's rules and the sampling filters make of `next_logits(prompt, reply)`."""
        chosen, filtered = options_of(self._defaults, options), np.array(logits, np.float32)
        if filtered.shape != (vocabulary := self.settings["decoder"]["vocabulary"],):
            raise InputError(f"the logits have the shape {list(filtered.shape)}; give [{vocabulary}]")
        tokens = np.concatenate([self._checked(prompt, chosen)[0], _token_array(reply)])
        self._choose(filtered, tokens, len(reply), chosen)
        return filtered

    def _reply(self, start: Array, source: Array | None, options: Options) -> Iterator[int]:
        """The lock is held for one token at a time, so a reply that is left unfinished holds nothing up."""
        tokens, length, ending = np.resize(start, self._decoder.context), len(start), 0
        while not ending:
            written = length - len(start)
            with self._context.lock:
                logits = self._decoder.logits_after(tokens[:length], source, 1 if written else FEWEST_TOKENS)
                token, ending = self._choose(logits, tokens[:length], written, options)
            tokens[length], length = token, length + 1
            yield token
        if ending == _CONTEXT_FULL:
            log.warning("the reply is cut short: with its prompt it fills the context of %d tokens", length)

    def generate(self, prompt: Prompt, *, template_variables: Mapping[str, Any] | None = None, **options: Any) -> str:
        """The new text. Options have transformers' names, and the model's generation config sets their defaults:

        `max_new_tokens`, `min_new_tokens`, `repetition_penalty`, `no_repeat_ngram_size`, and for sampling `do_sample`,
        `temperature`, `top_k`, `top_p`, `min_p` and `seed`. A temperature alone samples, and 0 is greedy. Unless a
        length is set, the reply runs to its end token or to the end of the context.
        """
        return self._spelling.text(list(self.generate_tokens(self.tokenize(prompt, template_variables), **options)))

    def stream(
        self, prompt: Prompt, *, template_variables: Mapping[str, Any] | None = None, **options: Any
    ) -> Iterator[str]:
        """The text of `generate`, piece by piece."""
        return self._spelling.pieces(self.generate_tokens(self.tokenize(prompt, template_variables), **options))

    def answer(
        self,
        listener: Listener,
        *,
        text: list[str],
        no_chat: bool = False,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> list[Any]:
        prompts = [[{"role": "user", "content": each}] if self._chat and not no_chat else each for each in text]
        streams = [
            self.stream(prompt, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed) for prompt in prompts
        ]
        replies = []
        for stream in streams:
            replies.append("")
            for piece in stream:
                replies[-1] += piece
                listener.text(piece)
            listener.text("\n")
        return replies


NETWORK = Generator
