"""OpenAI's `/v1/responses`, without any state: each request brings its whole conversation."""

import json
import secrets
import time
from contextlib import aclosing
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from opcarve.runtime.tasks.generate.reply import ReplyDelta
from opcarve.runtime.tasks.generate.tool_calls import ToolCall
from opcarve.serving import limits
from opcarve.serving.errors import unsupported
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
from opcarve.serving.tasks.generate.model import LanguageModel, usage_of


class _Item(Strict):
    """Clients send an answer's items back whole, with their ids and their statuses."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Item):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


_Content = str | Annotated[list[TextPart], Field(fail_fast=True)]


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: _Content | None = None


_AnyItem = MessageItem | CallItem | CallOutputItem | ReasoningItem


class FunctionTool(Function):
    type: Literal["function"]


class NamedFunction(Strict):
    type: Literal["function"]
    name: str


class SchemaText(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Strict):
    format: PlainFormat | SchemaText | None = None
    verbosity: None = None


class ReasoningOptions(Strict):
    effort: str | None = Field(None, description="It is refused unless the chat template reads it.")
    summary: Literal["auto"] | None = Field(None, description="Reasoning is given whole, with no summary.")


def _text_of(content: _Content | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or [])


def _messages(items: list[_AnyItem]) -> list[dict[str, Any]]:
    """Return items as messages. The reasoning, the answer and the calls of one turn are an item each."""
    messages: list[dict[str, Any]] = []

    def assistant(*unless_it_has: str) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if isinstance(item, CallOutputItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text_of(item.output)})
        elif isinstance(item, CallItem):
            assistant().setdefault("tool_calls", []).append(tool_call(item.call_id, item.name, item.arguments))
        elif isinstance(item, ReasoningItem):
            assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = _text_of(item.content)
        elif item.role == "assistant":
            assistant("content")["content"] = _text_of(item.content)
        else:
            messages.append({"role": item.role, "content": _text_of(item.content)})
    return messages


class ResponseRequest(ConversationRequest):
    input: str | Annotated[list[_AnyItem], Field(min_length=1, max_length=limits.MAX_INPUTS, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Annotated[list[FunctionTool], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: ToolMode | NamedFunction | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(fail_fast=True)] | None = None
    truncation: Literal["disabled"] | None = None
    background: Literal[False] | None = None
    top_logprobs: Literal[0] | None = None
    previous_response_id: str | None = Field(None, description="This is refused, since nothing is stored.")
    conversation: None = None
    prompt: None = None
    max_tool_calls: None = None

    def as_conversation(self) -> Conversation:
        if self.previous_response_id:
            raise unsupported("previous_response_id", "the server stores nothing; send the earlier items as input")
        messages = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else _messages(self.input)
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice, form = self.tool_choice, self.text.format if self.text else None
        return Conversation(
            request=self,
            messages=[*instructions, *messages],
            functions=list(self.tools or []),
            tool_mode="required" if isinstance(choice, NamedFunction) else choice or "auto",
            forced_tool=choice.name if isinstance(choice, NamedFunction) else None,
            json_schema=form.json_schema if form else None,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            options={"max_new_tokens": self.max_output_tokens},
        )


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class _Writer:
    """This builds a response from its choice's updates, and for a stream also the events that tell of each change."""

    def __init__(self, model: LanguageModel, request: ResponseRequest) -> None:
        given = request.model_dump(by_alias=True, include={"tools", "tool_choice", "text", "reasoning"})
        self.response: dict[str, Any] = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "previous_response_id": None,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "metadata": request.metadata or {},
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "tools": given["tools"] or [],
            "tool_choice": given["tool_choice"] or "auto",
            "text": given["text"] or {"format": {"type": "text"}},
            "reasoning": given["reasoning"],
        }
        self._is_streamed = bool(request.stream)
        self._events: list[bytes] = []
        self._sequence_number = 0
        self._part: dict[str, Any] | None = None
        """The text of the last item, for as long as more may be added to it."""
        self._emit("created", response=self.response)
        self._emit("in_progress", response=self.response)

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._is_streamed:
            kind = f"response.{name}"
            self._events.append(event({"type": kind, "sequence_number": self._sequence_number, **fields}, kind))
            self._sequence_number += 1

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _place(self) -> dict[str, Any]:
        output = self.response["output"]
        return {"item_id": output[-1]["id"], "output_index": len(output) - 1}

    def _add_item(self, item: dict[str, Any]) -> None:
        self._end_text("completed")
        self.response["output"].append(item | {"status": "in_progress"})
        self._emit("output_item.added", output_index=self._place()["output_index"], item=self.response["output"][-1])

    def _end_item(self, status: str) -> None:
        self.response["output"][-1]["status"] = status
        self._emit("output_item.done", output_index=self._place()["output_index"], item=self.response["output"][-1])

    def _add_text(self, kind: str, text: str) -> None:
        """Add to the answer or to the reasoning, whose kinds are `output_text` and `reasoning_text`."""
        if self._part is None or self._part["type"] != kind:
            if kind == "output_text":
                self._add_item({"id": _new_id("msg"), "type": "message", "role": "assistant", "content": []})
                self._part = {"type": kind, "text": "", "annotations": [], "logprobs": []}
            else:
                self._add_item({"id": _new_id("rs"), "type": "reasoning", "summary": [], "content": []})
                self._part = {"type": kind, "text": ""}
            self.response["output"][-1]["content"].append(self._part)
            self._emit("content_part.added", **self._place(), content_index=0, part=self._part)
        if text:
            self._part["text"] += text
            self._emit(f"{kind}.delta", **self._place(), content_index=0, delta=text, logprobs=[])

    def _end_text(self, status: str) -> None:
        part, self._part = self._part, None
        if part:
            self._emit(f"{part['type']}.done", **self._place(), content_index=0, text=part["text"], logprobs=[])
            self._emit("content_part.done", **self._place(), content_index=0, part=part)
            self._end_item(status)

    def _add_call(self, call: ToolCall) -> None:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        self._add_item(item)
        self.response["output"][-1]["arguments"] = arguments
        self._emit("function_call_arguments.delta", **self._place(), delta=arguments)
        self._emit("function_call_arguments.done", **self._place(), name=call.name, arguments=arguments)
        self._end_item("completed")

    def _add(self, delta: ReplyDelta) -> None:
        if delta.tool_call:
            self._add_call(delta.tool_call)
        else:
            self._add_text("output_text" if delta.text else "reasoning_text", delta.text or delta.reasoning)

    def write(self, update: Update) -> None:
        for delta in update.deltas:
            self._add(delta)
        if update.finish_reason:
            self._finish(update.choice)

    def _finish(self, choice: Choice) -> None:
        is_cut = choice.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        if not self.response["output"]:
            self._add_text("output_text", "")
        self._end_text(status)
        usage = usage_of([choice], 1)
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
                "total_tokens": usage["total_tokens"],
            },
        }
        # The SDK's helper gives no response without this event, so even one that was cut ends with it.
        self._emit("completed", response=self.response)


async def _events(model: LanguageModel, writer: _Writer, choices: list[Choice]) -> Events:
    async with aclosing(model.updates(choices)) as batches:
        async for updates in batches:
            for update in updates:
                writer.write(update)
            yield writer.take_events()


async def responses(model: LanguageModel, request: ResponseRequest, is_large: bool) -> Answer:
    choices = await request.as_conversation().choices(model, is_large)
    writer = _Writer(model, request)
    if request.stream:
        return _events(model, writer, choices)
    (whole,) = await model.complete(choices)
    writer.write(whole)
    return writer.response
