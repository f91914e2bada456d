"""A conversation with its tools and its format, as the choices to generate."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field
from pydantic_core import to_json

from opcarve.runtime.tasks.generate.arguments import read_json
from opcarve.runtime.tasks.generate.json_schema import MAX_CHARACTERS as MAX_SCHEMA_CHARACTERS
from opcarve.runtime.tasks.generate.messages import REASONING_FIELDS
from opcarve.runtime.tasks.generate.tool_calls import parameters_by_tool
from opcarve.serving.errors import ApiError, too_large, unsupported
from opcarve.serving.service import Strict, prepared
from opcarve.serving.tasks.generate.choices import Choice
from opcarve.serving.tasks.generate.model import LanguageModel
from opcarve.serving.tasks.generate.options import GenerationRequest
from opcarve.serving.tasks.generate.tools import ArgumentCheck, ForcedCall, StrictCalls, call_schema

ToolMode = Literal["none", "auto", "required"]
_SET_BY_THE_SERVER = ("tools", "sanitize_control_tokens", "continue_final_message")


class Function(Strict):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_tool(self) -> dict[str, Any]:
        """Return the tool as chat templates read it."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


class JsonSchema(Strict):
    json_schema: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = Field(None, description="The schema is always enforced.")


class PlainFormat(Strict):
    type: Literal["text", "json_object"]

    @property
    def json_schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.type == "json_object" else None


class ConversationRequest(GenerationRequest):
    """The parameters that both routes of conversations have."""

    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="Variables such as enable_thinking.")


def tool_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    """Return an earlier call as chat templates read it, with its arguments as an object."""
    try:
        parsed = read_json(arguments or "{}")
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise ApiError(f"the arguments of the call {call_id!r:.100} are no JSON object; send those that it came with")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """What a request asks a model to reply to."""

    request: ConversationRequest
    messages: list[dict[str, Any]]
    functions: list[Function]
    tool_mode: ToolMode
    forced_tool: str | None
    """The name of the one tool that must be called."""
    json_schema: dict[str, Any] | None
    reasoning_effort: str | None
    options: dict[str, Any] = field(default_factory=dict)
    """The options of the runtime that the route has its own parameters for."""
    count: int = 1

    async def choices(self, model: LanguageModel, is_large: bool) -> list[Choice]:
        """Check the conversation, and return its choices, which have not begun."""
        has_grammar = self.json_schema is not None or self.request.regex is not None
        return await prepared(
            lambda: self._choices(model), is_large or has_grammar or bool(self.functions) or self.count > 1
        )

    def _template_messages(self, model: LanguageModel, has_tools: bool) -> list[dict[str, Any]]:
        """Return the messages under the names that the template knows. Clients send back reasoning that it may not."""
        reasoning_field = model.network.reasoning_field(has_tools)
        messages = []
        for given in self.messages:
            message = {key: value for key, value in given.items() if key not in REASONING_FIELDS}
            if reasoning_field and (reasoning := next(filter(None, map(given.get, REASONING_FIELDS)), None)):
                message[reasoning_field] = reasoning
            if message["role"] == "developer":
                message["role"] = "system"
            if message["role"] == "assistant":
                message.setdefault("content", "")
            messages.append(message)
        return messages

    def _template_variables(self) -> dict[str, Any]:
        variables = dict(self.request.chat_template_kwargs or {})
        for name in _SET_BY_THE_SERVER:
            if name in variables:
                raise unsupported("chat_template_kwargs", f"the server sets {name} itself; leave it out")
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        return variables

    def _choices(self, model: LanguageModel) -> list[Choice]:
        request = self.request
        functions = [] if self.tool_mode == "none" else self.functions
        tools = [function.as_tool() for function in functions]
        messages, variables = self._template_messages(model, bool(tools)), self._template_variables()
        model.check_characters(len(to_json([messages, tools, variables]).decode()))
        if self.json_schema and len(json.dumps(self.json_schema)) > MAX_SCHEMA_CHARACTERS:
            raise too_large(f"the schema is past the limit of {MAX_SCHEMA_CHARACTERS:,} characters; give a smaller one")
        parameters = parameters_by_tool(tools)
        is_forced = self.tool_mode == "required"
        if is_forced and (not tools or self.forced_tool not in (None, *parameters)):
            raise ApiError("tool_choice asks for a tool that tools does not have; add it there", param="tool_choice")
        if tools and (self.json_schema is not None or request.regex is not None):
            raise unsupported("tools", "a reply in a fixed format has no way to call one; give one of the two")
        options = model.options_of(request, self.count, is_forced or self.json_schema is not None) | self.options
        if is_forced:
            wanted = {self.forced_tool: parameters[self.forced_tool]} if self.forced_tool else parameters
            options |= {"json_schema": call_schema(wanted), "template_variables": variables | {"tools": tools}}
        else:
            options |= {"json_schema": self.json_schema, "template_variables": variables, "tools": tools or None}
        strict = [function.name for function in functions if function.strict and not is_forced]
        checks = {name: ArgumentCheck(name, parameters[name]) for name in strict}
        has_one_call = bool(tools) and not is_forced and request.parallel_tool_calls is False
        choices = []
        for job, parser in model.network.jobs_with_parsers(messages, self.count, **options):
            if is_forced:
                parser = ForcedCall(parser, job)
            elif checks:
                parser = StrictCalls(parser, checks)
            choices.append(Choice(job, parser, request.stop_strings, has_one_call))
        return choices
