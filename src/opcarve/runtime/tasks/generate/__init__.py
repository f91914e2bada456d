"""The runtime of `--task generate`: a prompt or a conversation to its reply.

The loop of prefill and decode is here. The library chooses each token, so C and Python give the same reply.

    prefix_cache.py    feeds the tokens that the KV cache lacks
    options.py         the options of a reply
    detokenizer.py     tokens to text
    conversation.py    messages to tokens, by way of messages.py, chat_template.py and control_tokens.py
"""

import ctypes
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ....errors import InputError
from ...arrays import Array, address
from ..base import Listener, TaskNetwork
from ..text import checked_text, load_tokenizer
from .detokenizer import Detokenizer
from .options import Options, resolve_options
from .prefix_cache import MIN_PREFILL_TOKENS, PrefixCachingDecoder

log = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]]
"""A text to continue, or the messages of a conversation."""

# Finish reasons, as in the library's enum `NAME_ending`.
_GOES_ON = 0
_CONTEXT_FULL = 3


def _token_array(tokens: Any) -> Array:
    """Return a caller's token ids as an int64 vector."""
    is_list = isinstance(tokens, list | tuple) and all(isinstance(token, int | np.integer) for token in tokens)
    if is_list or hasattr(tokens, "dtype"):
        array = np.asarray(tokens)
        if array.ndim == 1 and (not array.size or array.dtype.kind in "iu"):
            return array.astype(np.int64)
    raise InputError("the tokens are no flat list of whole numbers; give one, as `tokenize` does")


class Generator(TaskNetwork):
    """A loaded build that generates text as transformers' `generate` does."""

    task = "generate"

    def set_up(self) -> None:
        self._tokenizer = load_tokenizer(self)
        self._decoder = PrefixCachingDecoder(self, self.settings["decoder"])
        self._detokenizer = Detokenizer(self._tokenizer, self.settings["cleans_spaces"])
        self._defaults: dict[str, Any] = self.settings["defaults"]
        self._decoder_start: list[int] | None = self.settings["decoder_start"]
        """The tokens that an encoder-decoder's reply starts from. Its prompt goes to the encoder."""
        self._chat = None
        if self.settings["chat"]:
            from .conversation import ChatTokenizer  # Only this needs Jinja.

            self._chat = ChatTokenizer(self.settings["chat"], self._tokenizer)

    @classmethod
    def required_packages(cls, settings: Mapping[str, Any]) -> list[str]:
        return ["tokenizers", "jinja2"] if settings["chat"] else ["tokenizers"]

    def tokenize(self, prompt: Prompt, template_variables: Mapping[str, Any] | None = None) -> list[int]:
        """Return a prompt's tokens. Messages go through the chat template, with `template_variables` such as tools."""
        self._tokenizer.encode_special_tokens = self.settings["splits_special_tokens"]  # A copy forgets it.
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

    def generate(self, prompt: Prompt, *, template_variables: Mapping[str, Any] | None = None, **options: Any) -> str:
        """Return the reply to a text or to a list of messages.

        Options have transformers' names, and the model's generation config sets their defaults: `max_new_tokens`,
        `min_new_tokens`, `repetition_penalty`, `no_repeat_ngram_size`, and for sampling `do_sample`, `temperature`,
        `top_k`, `top_p`, `min_p` and `seed`. A temperature alone samples, and 0 is greedy. Unless a length is set, the
        reply runs to its end token or to the end of the context window.
        """
        tokens = self.generate_tokens(self.tokenize(prompt, template_variables), **options)
        return self._detokenizer.text(list(tokens))

    def stream(
        self, prompt: Prompt, *, template_variables: Mapping[str, Any] | None = None, **options: Any
    ) -> Iterator[str]:
        """Return an iterator over the text of `generate`, which computes each piece when it is asked for."""
        tokens = self.generate_tokens(self.tokenize(prompt, template_variables), **options)
        return self._detokenizer.stream(tokens)

    def generate_tokens(self, prompt: Sequence[int], **options: Any) -> Iterator[int]:
        """Return an iterator over the tokens of the reply to a prompt of token ids, its end token included."""
        resolved = resolve_options(self._defaults, options)
        tokens, source = self._split_prompt(prompt, resolved)
        return self._decode_loop(tokens, source, resolved)

    def next_logits(self, prompt: Sequence[int], reply: Sequence[int] = ()) -> Array:
        """Return the model's unfiltered logits for the token after `prompt` and the `reply` so far, in float32."""
        tokens, source = self._split_prompt(prompt, resolve_options(self._defaults, {"max_new_tokens": 1}))
        with self.lock:
            return self._decoder.logits_after(np.concatenate([tokens, _token_array(reply)]), source)

    def filtered_logits(self, logits: Any, prompt: Sequence[int], reply: Sequence[int] = (), **options: Any) -> Array:
        """Return `next_logits(prompt, reply)` after the penalties, the config's rules and the sampling filters."""
        resolved = resolve_options(self._defaults, options)
        filtered = np.array(logits, np.float32)
        vocabulary_size = self.settings["decoder"]["vocabulary"]
        if filtered.shape != (vocabulary_size,):
            raise InputError(f"the logits have the shape {list(filtered.shape)}; give [{vocabulary_size}]")
        tokens, _ = self._split_prompt(prompt, resolved)
        self._choose_token(filtered, np.concatenate([tokens, _token_array(reply)]), len(reply), resolved)
        return filtered

    def _split_prompt(self, prompt: Any, options: Options) -> tuple[Array, Array | None]:
        """Check a prompt and its options, and return the decoder's first tokens and the encoder's, if it has one."""
        tokens = _token_array(prompt)
        with self.lock:
            self._context.call("check_prompt", address(tokens), len(tokens), ctypes.byref(options))
        if self._decoder_start is None:
            return tokens, None
        return np.array(self._decoder_start, np.int64), tokens

    def _choose_token(self, logits: Array, tokens: Array, generated: int, options: Options) -> tuple[int, int]:
        """Filter the logits in place, and return the next token and the finish reason.

        The last `generated` of the decoder's `tokens` are the reply so far.
        """
        token, finish_reason = ctypes.c_int64(), ctypes.c_int()
        pointers = map(ctypes.byref, (options, token, finish_reason))
        with self.lock:
            self._context.call("choose_token", address(logits), address(tokens), len(tokens), generated, *pointers)
        return token.value, finish_reason.value

    def _decode_loop(self, start: Array, source: Array | None, options: Options) -> Iterator[int]:
        """Prefill, and then decode a token at a time.

        The lock is held for one token at a time, so a reply that is left unfinished holds nothing up.
        """
        tokens = np.resize(start, self._decoder.context_length)
        length = len(start)
        finish_reason = _GOES_ON
        while finish_reason == _GOES_ON:
            generated = length - len(start)
            with self.lock:
                logits = self._decoder.logits_after(tokens[:length], source, 1 if generated else MIN_PREFILL_TOKENS)
                token, finish_reason = self._choose_token(logits, tokens[:length], generated, options)
            tokens[length] = token
            length += 1
            yield token
        if finish_reason == _CONTEXT_FULL:
            log.warning("the reply is cut short: with its prompt it fills the context window of %d tokens", length)

    def run_from_flags(
        self, listener: Listener, *, text: list[str], no_chat: bool = False, **options: Any
    ) -> list[Any]:
        prompts: Sequence[Prompt] = text
        if self._chat and not no_chat:
            prompts = [[{"role": "user", "content": content}] for content in text]
        streams = [self.stream(prompt, **options) for prompt in prompts]  # A bad prompt is refused before any reply.
        replies = []
        for stream in streams:
            reply = ""
            for piece in stream:
                reply += piece
                listener.text(piece)
            listener.text("\n")
            replies.append(reply)
        return replies
