"""What a request can demand of tool calls: that one is made, and that their arguments are valid.

Either way the model's call is held to a JSON schema. A forced call is generated under a grammar, and a call that the
model makes of its own accord is validated afterwards.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import regex

from opcarve.errors import InputError, first_line
from opcarve.runtime.tasks.engine.jobs import Job
from opcarve.runtime.tasks.generate.arguments import read_json
from opcarve.runtime.tasks.generate.json_schema import EnforceableSchema
from opcarve.runtime.tasks.generate.reply import ReplyDelta
from opcarve.runtime.tasks.generate.reply_reader import Parser
from opcarve.runtime.tasks.generate.tool_calls import OfferedTools, ToolCall
from opcarve.serving.errors import unsupported

_ID_CHARACTERS = 9
"""Some chat templates insist on a call's id having exactly nine letters and digits."""
_OPEN_TO_MORE_PROPERTIES = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}
_PATTERN_SECONDS = 0.05
_MAX_REFERENCES_FOLLOWED = 10_000


def _moved(schema: Any, pointer: str) -> Any:
    """Return a schema whose references still hold when it stands at `pointer` within another."""
    if isinstance(schema, list):
        return [_moved(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, pointer) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = pointer + reference[1:]
    return moved


def call_schema(tools: OfferedTools) -> dict[str, Any]:
    """Return the schema of a call to any one of the tools, as its name and its arguments."""
    calls = []
    for index, (name, parameters) in enumerate(tools.items()):
        arguments = _moved(parameters, f"#/anyOf/{index}/properties/arguments") | {"type": "object"}
        arguments.pop("$schema", None)
        if _OPEN_TO_MORE_PROPERTIES.isdisjoint(arguments):
            arguments["additionalProperties"] = False
        properties = {"name": {"const": name}, "arguments": arguments}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    return {"anyOf": calls}


class ForcedCall:
    """This reads an answer that matches `call_schema` as a tool call. One that is cut short stays text."""

    def __init__(self, parser: Parser, job: Job) -> None:
        self._parser = parser
        self._job = job
        self._text = ""

    def _hold_answer(self, deltas: list[ReplyDelta]) -> list[ReplyDelta]:
        self._text += "".join(delta.text for delta in deltas)
        return [delta for delta in deltas if not delta.text]

    def feed(self, token: int) -> list[ReplyDelta]:
        return self._hold_answer(self._parser.feed(token))

    def finish(self, is_cut: bool) -> list[ReplyDelta]:
        deltas = self._hold_answer(self._parser.finish(is_cut))
        try:
            call = read_json(self._text)
        except ValueError:
            return [*deltas, ReplyDelta(text=self._text)] if self._text else deltas
        call_id = hashlib.sha256(self._job.tokens.tobytes() + self._text.encode()).hexdigest()[:_ID_CHARACTERS]
        return [*deltas, ReplyDelta(tool_call=ToolCall(call["name"], call["arguments"], call_id))]


class ArgumentCheck:
    """This validates the arguments of one strict tool, in bounded time and without fetching anything."""

    def __init__(self, name: str, parameters: dict[str, Any]) -> None:
        from jsonschema import Draft202012Validator, FormatChecker, SchemaError, validators
        from referencing import Registry

        try:
            EnforceableSchema(parameters)
            Draft202012Validator.check_schema(parameters, format_checker=FormatChecker(()))
        except (InputError, SchemaError, RecursionError) as error:
            raise unsupported("strict", f"in the parameters of {name}, {first_line(error)}") from None
        if '"patternProperties":' in json.dumps(parameters):
            raise unsupported("strict", f"the parameters of {name} have patternProperties; list the properties")
        self._follow = Draft202012Validator.VALIDATORS["$ref"]
        self._followed = 0
        keywords = {"pattern": self._pattern, "$ref": self._reference}
        bounded = validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]
        # A `$schema` would switch to a validator without these bounds.
        self._validator = bounded(_without_dialects(parameters), registry=Registry())

    def _pattern(self, _validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[Exception]:
        from jsonschema import ValidationError

        if isinstance(value, str) and not regex.search(pattern, value, timeout=_PATTERN_SECONDS):
            yield ValidationError("it does not match")

    def _reference(self, *arguments: Any) -> Any:
        self._followed += 1
        if self._followed > _MAX_REFERENCES_FOLLOWED:
            raise TimeoutError
        return self._follow(*arguments)

    def accepts(self, arguments: dict[str, Any]) -> bool:
        self._followed = 0
        try:
            return bool(self._validator.is_valid(arguments))
        except Exception:  # Whatever keeps a client's schema from being applied, the call is not known to be valid.
            return False


def _without_dialects(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_without_dialects, schema))
    if not isinstance(schema, dict):
        return schema
    names_dialect = isinstance(schema.get("$schema"), str)
    return {key: _without_dialects(value) for key, value in schema.items() if key != "$schema" or not names_dialect}


class StrictCalls:
    """This turns a call with arguments that a strict tool does not take into text, as one that does not parse is."""

    def __init__(self, parser: Parser, checks: Mapping[str, ArgumentCheck]) -> None:
        self._parser = parser
        self._checks = checks

    def _checked(self, delta: ReplyDelta) -> ReplyDelta:
        call = delta.tool_call
        if call is None or call.name not in self._checks or self._checks[call.name].accepts(call.arguments):
            return delta
        return ReplyDelta(text=json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False))

    def feed(self, token: int) -> list[ReplyDelta]:
        return list(map(self._checked, self._parser.feed(token)))

    def finish(self, is_cut: bool) -> list[ReplyDelta]:
        return list(map(self._checked, self._parser.finish(is_cut)))
