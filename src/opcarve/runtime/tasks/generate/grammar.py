"""Holding a reply to a JSON schema or a regular expression, by masking the logits with llguidance.

What must match is the reply's text, as the tokenizer decodes it. So llguidance does not read the tokenizer itself: it
gets the bytes that each token adds to that text.
"""

import bisect
import functools
import itertools
import json
import random
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ....common import extras
from ....errors import InputError
from ...arrays import Array
from ..text import checked_text
from .json_schema import MAX_PATTERN_CHARACTERS, EnforceableSchema, unenforceable
from .token_texts import token_texts

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from tokenizers import Tokenizer

_LARK_START = '%llguidance {"no_forcing": true}\nstart: '
"""To force tokens, llguidance calls back into Python, where it would turn a KeyboardInterrupt into a panic."""
_JSON_OPTIONS = {
    # A model that may write whitespace without end often does.
    "whitespace_pattern": r" |\n[ \t]{0,24}",
    # With \u, a reply could spell a property's name in a second way, and give that any value.
    "json_allowed_escapes": 'nrbtf\\"',
}
_PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 20_000, "step_max_items": 1_000_000, "step_lexer_fuel": 2_000_000}
"""These are ten times llguidance's own or more, which end a reply within an object of 500 optional properties."""
_MAX_TOKEN_BYTES = 1_000
"""llguidance's trie holds no longer token."""
_MAX_BLANK_TOKENS = 2
"""This many tokens of whitespace may stand between the reasoning and the answer."""
_LIMIT_REACHED = re.compile("too many|fuel|max is", re.IGNORECASE)
_LOCATION_IN_LARK = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| (?s:.*)|\n<(?s:.*)")


@functools.cache
def _python_class(letter: str) -> str:
    r"""Return the characters of Python's \d, \s or \w, or of their opposites. Rust's are not quite the same."""
    characters = "".join(map(chr, itertools.chain(range(0xD800), range(0xE000, sys.maxunicode + 1))))
    runs = re.findall(rf"\{letter}+", characters)
    return "[" + "".join(rf"\x{{{ord(run[0]):x}}}-\x{{{ord(run[-1]):x}}}" for run in runs) + "]"


def _regex_lark(regex: Any) -> str:
    """Return the grammar of a regular expression that the whole reply matches."""
    from llguidance import regex_to_lark

    if isinstance(regex, re.Pattern) and regex.flags == re.UNICODE:
        regex = regex.pattern
    regex = checked_text(regex, "regex")
    if len(regex) > MAX_PATTERN_CHARACTERS:
        raise InputError(f"regex is past the limit of {MAX_PATTERN_CHARACTERS:,} characters; shorten it")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise InputError("regex ends in a lone backslash; double it")
    regex = re.sub(r"\\(.)", lambda escape: _python_class(escape[1]) if escape[1] in "dswDSW" else escape[0], regex)
    return f"{_LARK_START}/{regex_to_lark(regex, '')}/"


def _json_lark(schema: dict[str, Any]) -> str:
    return f"{_LARK_START}%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}"


def _cause(message: str) -> str:
    """Return an error of llguidance on one line, without its quotations of the grammar."""
    message = _LOCATION_IN_LARK.sub("", message)
    cause = message.rpartition("\nerror: ")[2].partition("\n")[0]
    return f"{cause:.200}"


def _schema_refusal(schema: EnforceableSchema, message: str) -> InputError:
    """Return the error for a schema that llguidance refuses, with the keyword at fault."""
    from llguidance import LLMatcher

    if "oneOf" in message or "circular references" in message:
        return InputError(
            "json_schema cannot be enforced: it has a oneOf whose branches may overlap, or a recursive $ref in a "
            "oneOf, in an allOf or beside other keywords; use anyOf, and let such a $ref stand alone"
        )
    cause = _cause(message)
    for (keyword, value), place in schema.assertions.items():
        alone = LLMatcher.validate_grammar(_json_lark({keyword: json.loads(value)}))
        if alone and _cause(alone).split()[:2] == cause.split()[:2]:
            return unenforceable(keyword, place, f"{cause}; change it, or leave it out")
    return InputError(f"json_schema cannot be enforced: {cause}; change that part of it")


def _is_text(data: bytes) -> bool:
    """Return whether the bytes are whole characters."""
    return data.decode(errors="ignore").encode() == data


class _TokenTable:
    """A list of tokens' bytes, in the form that `llguidance.TokenizerWrapper` reads. It ends with an end token."""

    bos_token_id = None

    def __init__(self, texts: list[bytes]) -> None:
        # To llguidance, 0xFF marks a special token. No UTF-8 has that byte, and an empty token is never allowed.
        self.tokens = [text if len(text) <= _MAX_TOKEN_BYTES and b"\xff" not in text else b"" for text in texts]
        self.eos_token_id = len(self.tokens)
        self.special_token_ids = [self.eos_token_id]
        self.tokens.append(b"<end>")

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize nothing. llguidance requires this method, and needs its result only to force tokens."""
        return []


class Vocabulary:
    """What each of a model's `size` tokens adds to the text of a reply.

    A token may read differently at the start, where SentencePiece drops a space. llguidance then has it twice.
    """

    def __init__(self, tokenizer: "Tokenizer", size: int) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.spellings = (token_texts(tokenizer) + [b""] * size)[:size]
        """Each token's bytes, those of special tokens included."""
        added = {token: entry for token, entry in tokenizer.get_added_tokens_decoder().items() if token < size}
        self.special_tokens = [token for token, entry in added.items() if entry.special]
        self.skipped = {*self.special_tokens, *(token for token in range(size) if not tokenizer.id_to_token(token))}
        """The tokens that decoding leaves out."""
        texts = [b"" if token in self.skipped else text for token, text in enumerate(self.spellings)]
        whole_tokens = [token for token, text in enumerate(texts) if text and _is_text(text)]
        for token in added.keys() & whole_tokens:  # An added token is decoded in its normalised form.
            texts[token] = tokenizer.decode([token, token]).removeprefix(tokenizer.decode([token])).encode()
        self.first_ids = np.arange(size)
        """llguidance's id for each token when it starts the text."""
        for token in whole_tokens:
            if (first_text := tokenizer.decode([token]).encode()) != texts[token]:
                self.first_ids[token] = len(texts)
                texts.append(first_text)
        self.vanishes_first = [token for token in whole_tokens if not texts[self.first_ids[token]]]
        """The tokens that have no text at the start, such as SentencePiece's lone space."""
        self._require_concatenation(tokenizer, texts, whole_tokens)
        self.llguidance = LLTokenizer(TokenizerWrapper(_TokenTable(texts)))

    def _require_concatenation(self, tokenizer: "Tokenizer", texts: list[bytes], tokens: list[int]) -> None:
        """Refuse a tokenizer whose tokens read differently by their neighbours, as one with word suffixes does."""
        generator = random.Random(0)
        for _ in range(100):
            first, second, third = generator.choices(tokens, k=3)
            joined = texts[self.first_ids[first]] + texts[second] + texts[third] * 2
            if tokenizer.decode([first, second, third, third]).encode() != joined:
                raise InputError(
                    "this model's tokenizer decodes a token by its neighbours, so json_schema and regex cannot be "
                    "enforced; leave them out"
                )


class Grammar:
    """A compiled schema or regular expression, for all the replies of one call."""

    def __init__(self, option: str, vocabulary: Vocabulary, start: "LLMatcher", end_tokens: Sequence[int]) -> None:
        self.option = option
        """The option that gave it, for messages."""
        self.vocabulary = vocabulary
        self.start = start
        """The matcher before any text. It is only ever copied."""
        self.end_tokens = [token for token in end_tokens if 0 <= token < len(vocabulary.spellings)]
        """The tokens that the engine must end on. One of them has no text, so that it can follow any whole answer."""
        if vocabulary.skipped.isdisjoint(self.end_tokens):
            if not vocabulary.skipped:
                raise InputError(
                    f"{option} needs a special token to end a reply, and this model has none; leave it out"
                )
            self.end_tokens.append(min(vocabulary.special_tokens or vocabulary.skipped))
        if not self._can_begin():
            raise InputError(f"{option} matches no text that this model's tokens can spell; change it")

    def _can_begin(self) -> bool:
        """Return whether some token can give the first of the text, or end an empty one."""
        first = self.allowed_tokens(self.start, is_first=True)
        first[self.vocabulary.vanishes_first] = False
        return bool(first.any() or self.allowed_tokens(self.start, is_first=False).any())

    def advanced(self, matcher: "LLMatcher", tokens: Sequence[int], is_first: bool) -> "LLMatcher":
        """Return a new matcher that has also read the tokens. It is in an error state if they do not match."""
        ids = list(tokens)
        if ids and is_first:
            first = ids.pop(0)
            if first not in self.vocabulary.vanishes_first:
                ids.insert(0, int(self.vocabulary.first_ids[first]))
        matcher = matcher.deep_copy()
        if ids:
            matcher.consume_tokens(ids)
        return matcher

    def allowed_tokens(self, matcher: "LLMatcher", is_first: bool) -> Array:
        """Return for each token whether it may come next. An end token may if the text is whole with it."""
        vocabulary = self.vocabulary
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little").view(bool)
        allowed: Array = bits[vocabulary.first_ids] if is_first else bits[: len(vocabulary.spellings)]
        if is_first:
            allowed[vocabulary.vanishes_first] = True
        for token in self.end_tokens:
            if token in vocabulary.skipped:
                allowed[token] = matcher.is_accepting()
            elif allowed[token]:
                allowed[token] = self.advanced(matcher, [token], is_first).is_accepting()
        return allowed


class Constraint:
    """The engine's hook for one prompt, which forbids each token that would take its reply out of a grammar.

    If the prompt has opened a reasoning block, `reasoning_end` is the text that closes it, and the grammar holds for
    what follows.
    """

    def __init__(self, grammar: Grammar, reasoning_end: str | None = None) -> None:
        self._grammar = grammar
        self._reasoning_end = (reasoning_end or "").strip().encode()
        self._matchers: dict[tuple[int, ...], LLMatcher] = {}
        """The matcher after each of the latest answers, one for each beam.

        None is ever advanced in place, so an interrupt cannot leave one out of step. Rolling one back would not do
        either, since llguidance can then return the mask of the text that was taken back.
        """

    def answer_start(self, reply: Sequence[int]) -> int | None:
        """Return the index of the answer's first token, or None while the reply is still reasoning."""
        if not self._reasoning_end:
            return 0
        spellings = [self._grammar.vocabulary.spellings[token] for token in reply]
        reasoning, marker, _ = b"".join(spellings).partition(self._reasoning_end)
        if not marker:
            return None
        start = bisect.bisect_left(list(itertools.accumulate(map(len, spellings))), len(reasoning + marker)) + 1
        blanks = itertools.takewhile(bytes.isspace, spellings[start : start + _MAX_BLANK_TOKENS])
        return start + len(list(blanks))

    def _text_tokens(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """Return the tokens that have text. A rule such as `forced_bos_token_id` can put others into an answer."""
        return tuple(itertools.filterfalse(self._grammar.vocabulary.skipped.__contains__, tokens))

    def _matcher_after(self, answer: tuple[int, ...]) -> "LLMatcher":
        known = max((tokens for tokens in self._matchers if answer[: len(tokens)] == tokens), key=len, default=())
        matcher = self._matchers[known] if known else self._grammar.start
        matcher = self._grammar.advanced(matcher, answer[len(known) :], is_first=not known)
        latest = {tokens: kept for tokens, kept in self._matchers.items() if 0 <= len(answer) - len(tokens) <= 1}
        self._matchers = latest | {answer: matcher}
        return matcher

    def __call__(self, logits: Array, reply: Sequence[int]) -> None:
        """Set the logit of each token that may not follow `reply` to minus infinity."""
        grammar = self._grammar
        start = self.answer_start(reply)
        if start is None:
            logits[grammar.end_tokens] = -np.inf
            return
        answer = self._text_tokens(reply[start:])
        allowed = grammar.allowed_tokens(self._matcher_after(answer), is_first=not answer)
        if self._reasoning_end and start == len(reply):
            self._allow_blanks(allowed, reply)
        if not allowed.any():  # A beam that is lost, or a dead end. `failure` tells the caller if it is chosen.
            allowed[grammar.end_tokens] = True
        np.putmask(logits, ~allowed, -np.inf)

    def _allow_blanks(self, allowed: Array, reply: Sequence[int]) -> None:
        """Allow the tokens of whitespace, if one more would still stand before the answer."""
        blanks = [token for token, text in enumerate(self._grammar.vocabulary.spellings) if text.isspace()]
        if blanks and self.answer_start([*reply, blanks[0]]) == len(reply) + 1:
            allowed[blanks] = True
            allowed[self._grammar.end_tokens] &= ~np.isin(self._grammar.end_tokens, blanks)

    def can_go_on(self, reply: Sequence[int]) -> bool:
        """Return whether any token may follow the reply."""
        start = self.answer_start(reply)
        if start is None:
            return True
        answer = self._text_tokens(reply[start:])
        return bool(self._grammar.allowed_tokens(self._matcher_after(answer), is_first=not answer).any())

    def failure(self, reply: Sequence[int]) -> InputError | None:
        """Return why a reply that has ended is no whole match, or None if it is one."""
        start = self.answer_start(reply)
        cause = "the model's tokens cannot spell the rest, or another option forbids them"
        if start is not None:
            matcher = self._matcher_after(self._text_tokens(reply[start:]))
            if matcher.is_accepting():
                return None
            matcher.compute_bitmask()
            if _LIMIT_REACHED.search(matcher.get_error()):
                cause = _cause(matcher.get_error())
        return InputError(f"the reply cannot go on under {self._grammar.option}: {cause}; give a simpler one")


class GrammarCompiler:
    """A network's compiler of grammars. It reads the tokenizer when it is first used, and so does a copy of it."""

    def __init__(self, tokenizer: "Tokenizer", vocabulary_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary_size
        self._vocabulary: Vocabulary | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_vocabulary": None}

    def compile(self, json_schema: Any, regex: Any, end_tokens: Sequence[int]) -> Grammar:
        """Return the grammar of whichever of `json_schema` and `regex` is not None, or refuse it."""
        if json_schema is not None and regex is not None:
            raise InputError("json_schema and regex each fix the whole reply; give one of them")
        option = "regex" if json_schema is None else "json_schema"
        extras.require("grammar", option)
        from llguidance import LLMatcher, LLParserLimits

        schema = None if json_schema is None else EnforceableSchema(json_schema)
        lark = _regex_lark(regex) if schema is None else _json_lark(schema.data)
        if self._vocabulary is None:
            self._vocabulary = Vocabulary(self._tokenizer, self._vocabulary_size)
        limits = LLParserLimits(**_PARSER_LIMITS, verbose_errors=False)
        start = LLMatcher(self._vocabulary.llguidance, lark, log_level=0, limits=limits)
        if not start.is_error():
            return Grammar(option, self._vocabulary, start, end_tokens)
        if schema is None:
            raise InputError(f"regex cannot be enforced: {_cause(start.get_error())}; write it in another way")
        raise _schema_refusal(schema, start.get_error())
