"""OpenAI's `/v1/chat/completions`."""

import json
import secrets
import time
from contextlib import aclosing
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.generate.tool_calls import ToolCall
from opcarve.serving import limits
from opcarve.serving.errors import ApiError
from opcarve.serving.service import Answer, Events, Strict, event
from opcarve.serving.tasks.generate.choices import Choice, Update
from opcarve.serving.tasks.generate.conversation import (
    Conversation,
    ConversationRequest,
    Function,
    JsonSchema,
    PlainFormat,
    ToolMode,
    tool_call,
)
from opcarve.serving.tasks.generate.model import LanguageModel, finite, usage_of

DONE = b"data: [DONE]\n\n"
_CLIENTS_OWN_FIELDS = ("annotations", "parsed", "id", "cache_control", "provider_specific_fields")
"""Clients send these back with a message, and no model is meant to read them."""


class CalledFunction(Strict):
    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: str


class EarlierCall(Strict):
    model_config = ConfigDict(extra="ignore")

    id: str
    function: CalledFunction


class ContentPart(Strict):
    model_config = ConfigDict(extra="ignore")

    type: str
    text: str | None = None


class Message(Strict):
    """Any other field goes to the chat template, and is refused if that does not read it."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    tool_calls: Annotated[list[EarlierCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls", *_CLIENTS_OWN_FIELDS})
        if self.tool_calls:
            calls = self.tool_calls
            message["tool_calls"] = [tool_call(call.id, call.function.name, call.function.arguments) for call in calls]
        return message


class Tool(Strict):
    type: Literal["function"]
    function: Function


class FunctionName(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: FunctionName


class SchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class ChatRequest(ConversationRequest):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_INPUTS, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=limits.MAX_CHOICES)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: ToolMode | NamedTool | None = None
    response_format: PlainFormat | SchemaFormat | None = None
    reasoning_effort: str | None = Field(None, description="It is refused unless the chat template reads it.")
    continue_final_message: bool | None = None
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] | None = None
    prediction: dict[str, Any] | None = Field(None, description="This has no effect.")
    audio: None = None
    functions: None = None
    function_call: None = None
    verbosity: None = None
    web_search_options: None = None

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs goes with logprobs; set that to true", param="top_logprobs")
        choice = self.tool_choice
        form = (
            self.response_format.json_schema if isinstance(self.response_format, SchemaFormat) else self.response_format
        )
        return Conversation(
            request=self,
            messages=[message.for_template() for message in self.messages],
            functions=[tool.function for tool in self.tools or []],
            tool_mode="required" if isinstance(choice, NamedTool) else choice or "auto",
            forced_tool=choice.function.name if isinstance(choice, NamedTool) else None,
            json_schema=form.json_schema if form else None,
            reasoning_effort=self.reasoning_effort,
            options={
                "max_new_tokens": self.max_completion_tokens or self.max_tokens,
                "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
                "continue_final_message": self.continue_final_message,
            },
            count=self.n or 1,
        )


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _logprobs(model: LanguageModel, rows: list[Array]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        spelling = model.token_bytes(token)
        return {"token": spelling.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(spelling)}

    content = []
    for chosen, *likeliest in (row.tolist() for row in rows):
        content.append(entry(*chosen) | {"top_logprobs": [entry(*other) for other in likeliest if other[0] >= 0]})
    return {"content": content, "refusal": None}


def _whole_choice(model: LanguageModel, whole: Update, has_logprobs: bool) -> dict[str, Any]:
    text = "".join(delta.text for delta in whole.deltas)
    message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
    if reasoning := "".join(delta.reasoning for delta in whole.deltas):
        message["reasoning_content"] = reasoning
    if calls := [_call(delta.tool_call) for delta in whole.deltas if delta.tool_call]:
        message |= {"content": text or None, "tool_calls": calls}
    return {
        "index": whole.choice.index,
        "message": message,
        "logprobs": _logprobs(model, whole.logprobs) if has_logprobs else None,
        "finish_reason": whole.finish_reason,
    }


class _Chunks:
    """The chunks of one stream."""

    def __init__(self, model: LanguageModel, head: dict[str, Any], count: int) -> None:
        self._model = model
        self._head = head
        self._calls_sent = [0] * count

    def chunk(self, index: int, delta: dict[str, Any], logprobs: Any = None, finish_reason: str | None = None) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return event({**self._head, "choices": [choice]})

    def of(self, update: Update) -> bytes:
        """Return a chunk for each piece, so that none has two calls, and then any that finishes the choice."""
        index = update.choice.index
        deltas: list[dict[str, Any]] = []
        for delta in update.deltas:
            if delta.tool_call:
                deltas.append({"tool_calls": [{"index": self._calls_sent[index], **_call(delta.tool_call)}]})
                self._calls_sent[index] += 1
            else:
                deltas.append({"content": delta.text} if delta.text else {"reasoning_content": delta.reasoning})
        chunks = []
        if update.logprobs:
            chunks.append(self.chunk(index, deltas.pop(0) if deltas else {}, _logprobs(self._model, update.logprobs)))
        chunks += [self.chunk(index, delta) for delta in deltas]
        if update.finish_reason:
            chunks.append(self.chunk(index, {}, finish_reason=update.finish_reason))
        return b"".join(chunks)


async def _events(model: LanguageModel, request: ChatRequest, head: dict[str, Any], choices: list[Choice]) -> Events:
    chunks = _Chunks(model, head, len(choices))
    # Sent by themselves, the roles would wake the client while the prompt is being computed, for nothing.
    opening = b"".join(chunks.chunk(index, {"role": "assistant", "content": ""}) for index in range(len(choices)))
    async with aclosing(model.updates(choices)) as batches:
        async for updates in batches:
            yield opening + b"".join(map(chunks.of, updates))
            opening = b""
    usage = event({**head, "choices": [], "usage": usage_of(choices, len(choices))}) if request.wants_usage else b""
    yield usage + DONE


async def chat_completions(model: LanguageModel, request: ChatRequest, is_large: bool) -> Answer:
    choices = await request.conversation().choices(model, is_large)
    head = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion.chunk" if request.stream else "chat.completion",
        "created": int(time.time()),
        "model": model.name,
    }
    if request.stream:
        return _events(model, request, head, choices)
    answers = [_whole_choice(model, whole, bool(request.logprobs)) for whole in await model.complete(choices)]
    return {**head, "choices": answers, "usage": usage_of(choices, len(choices))}
