"""A reply under `json_schema` or `regex`: its options, why it ended, and its text."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ....errors import InputError
from ..engine.jobs import Completion, Ending
from ..engine.options import checked_option
from .detokenizer import Detokenizer, TextStream
from .grammar import Constraint, Grammar, GrammarCompiler
from .reply import ReplyDelta

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from .reply_parser import ReplyParser


def with_grammar(compiler: GrammarCompiler, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's options with its schema or regex compiled, as `json_schema`, and the others made to suit that."""
    options = dict(given)
    schema, regex = options.get("json_schema"), options.pop("regex", None)
    if isinstance(schema, Grammar) or (schema is None and regex is None):
        return options
    name = "regex" if schema is None else "json_schema"
    if "eos_token_id" not in defaults:
        raise InputError(f"the build is of an earlier release, which lacks {name}; build it again")
    options = {option: value for option, value in options.items() if value is not None}
    if options.get("tools"):
        raise InputError(f"{name} leaves a reply no way to call tools; give one of the two")
    if checked_option("stop_strings", options.get("stop_strings", [])):
        raise InputError(f"stop_strings could end a reply before it matches {name}; leave them out")
    end_tokens = checked_option("eos_token_id", options.get("eos_token_id", defaults["eos_token_id"]))
    grammar = compiler.compile(schema, regex, end_tokens)
    end_tokens = list(dict.fromkeys([*end_tokens, *grammar.end_tokens]))
    # A model's own rules are meant for prose, and can forbid the only token that the grammar allows.
    without_rules = {"stop_strings": [], "min_new_tokens": 0, "no_repeat_ngram_size": 0}
    return without_rules | options | {"json_schema": grammar, "eos_token_id": end_tokens}


def with_true_ending(constraint: Constraint, completion: Completion) -> Completion:
    """Return a completion that has ended by its end token only if its answer matches, or raise why it cannot."""
    failure = constraint.failure(completion.tokens) if completion.ending == Ending.END_TOKEN else None
    if failure is None:
        return completion
    if constraint.can_go_on(completion.tokens[:-1]):  # So `forced_eos_token_id` overruled the mask, at the limit.
        return replace(completion, ending=Ending.MAX_TOKENS)
    raise failure


class ConstrainedParser:
    """This stands in for a `ReplyParser`, which reads only the reasoning for it.

    The answer is the very text that the grammar matched: no space is cleaned up or stripped, and no marker is dropped.
    """

    def __init__(self, constraint: Constraint, tokenizer: "Tokenizer", reasoning_parser: "ReplyParser | None") -> None:
        self._constraint = constraint
        self._reasoning_parser = reasoning_parser
        self._reasoning_tokens: list[int] = []
        self._answer = TextStream(Detokenizer(tokenizer, cleans_spaces=False))

    def feed(self, token: int) -> list[ReplyDelta]:
        """Return what the reply's next token adds."""
        if self._reasoning_parser:
            if self._constraint.answer_start([*self._reasoning_tokens, token]) != len(self._reasoning_tokens):
                self._reasoning_tokens.append(token)
                return [delta for delta in self._reasoning_parser.feed(token) if delta.reasoning]
            return self._end_reasoning() + self.feed(token)
        return [ReplyDelta(text=piece)] if (piece := self._answer.feed(token)) else []

    def _end_reasoning(self) -> list[ReplyDelta]:
        parser, self._reasoning_parser = self._reasoning_parser, None
        return [delta for delta in parser.finish(is_cut=True) if delta.reasoning] if parser else []

    def finish(self, is_cut: bool) -> list[ReplyDelta]:
        """Return what was held back."""
        return self._end_reasoning() + ([ReplyDelta(text=rest)] if (rest := self._answer.finish()) else [])
