"""The sandbox in which a model's chat template is rendered, since it is a stranger's code."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range

from .text import MAX_CHARACTERS

MAX_STEPS = 2_000_000
"""The most calls and `range` elements that one rendering may take."""
MAX_INTEGER_BITS = 4096
_STEPS = "steps so far"
"""The variable that counts a rendering's steps. No template can spell this name."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so.

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from the system. This one also ends the usual ways of running away."""

    intercepted_binops = frozenset(("*", "**"))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = super().call(context, function, *args, **kwargs)
        context[_STEPS][0] += 1 + (len(result) if function is safe_range else 0)
        if context[_STEPS][0] > MAX_STEPS:
            raise SecurityError(f"it takes more than {MAX_STEPS:,} steps")
        return result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sequence) and isinstance(times, int) and len(repeated) * times > MAX_CHARACTERS:
                raise SecurityError("it repeats a value too often")
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise SecurityError("it computes too large a number")
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Return the value as JSON, without the escapes for HTML that Jinja's own filter adds."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


@cache
def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return sandbox


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    return _sandbox().from_string(source)


def parse_template(source: str) -> nodes.Template:
    """Return a template's syntax tree."""
    return _sandbox().parse(source)


def render_template(source: str, variables: Mapping[str, Any]) -> str:
    """Return a template's text. The variables must be plain data, and the template may raise anything."""
    pieces = []
    length = 0
    for piece in _compiled(source).generate({"tools": None, "documents": None, **variables, _STEPS: [0]}):
        pieces.append(piece)
        length += len(piece)
        if length > MAX_CHARACTERS:
            raise SecurityError(f"its text passes the limit of {MAX_CHARACTERS:,} characters")
    return "".join(pieces)
