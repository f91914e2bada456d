"""LangChain or LlamaIndex as a server's client. test_clients.py runs this in their own environment.

Each line of standard input is the JSON of a method's name and its arguments, and gets a line with the result.
"""

import json
import sys
from typing import Literal

import pydantic

MAX_TOKENS = 300


class Port(pydantic.BaseModel):
    """A port."""

    is_open: bool
    side: Literal["north", "south"]


def tide(port: str, days: int) -> str:
    """Gives high water."""
    return f"{port} in {days}"


class LangChain:
    def __init__(self, url):
        from langchain_openai import ChatOpenAI, OpenAIEmbeddings

        self._model = ChatOpenAI(model="chat", base_url=url, api_key="unused", temperature=0, max_tokens=MAX_TOKENS)
        self._embedder = OpenAIEmbeddings(
            model="search", base_url=url, api_key="unused", check_embedding_ctx_length=False
        )

    def chat(self, messages):
        return self._model.invoke(messages).content

    def stream(self, messages):
        return [chunk.content for chunk in self._model.stream(messages)]

    def use_tools(self, messages, is_streamed):
        from langchain_core.tools import tool

        model = self._model.bind_tools([tool(tide)])
        if is_streamed:
            first, *others = model.stream(messages)
            message = sum(others, first)
        else:
            message = model.invoke(messages)
        results = [tool(tide).invoke(call) for call in message.tool_calls]
        model.invoke([*messages, message, *results])
        return [[call["id"], call["name"], call["args"]] for call in message.tool_calls]

    def structured(self, messages):
        return self._model.with_structured_output(Port).invoke(messages).model_dump()

    def embed(self, texts):
        return self._embedder.embed_documents(texts)


class LlamaIndex:
    def __init__(self, url):
        from llama_index.embeddings.openai_like import OpenAILikeEmbedding
        from llama_index.llms.openai_like import OpenAILike

        abilities = {"is_chat_model": True, "is_function_calling_model": True, "should_use_structured_outputs": True}
        self._model = OpenAILike(
            model="chat", api_base=url, api_key="unused", temperature=0, max_tokens=MAX_TOKENS, **abilities
        )
        self._embedder = OpenAILikeEmbedding(model_name="search", api_base=url, api_key="unused")

    @staticmethod
    def _history(messages):
        from llama_index.core.llms import ChatMessage

        return [ChatMessage(**message) for message in messages]

    def chat(self, messages):
        return self._model.chat(self._history(messages)).message.content

    def stream(self, messages):
        return [chunk.delta for chunk in self._model.stream_chat(self._history(messages))]

    def use_tools(self, messages, is_streamed):
        from llama_index.core.llms import ChatMessage
        from llama_index.core.tools import FunctionTool

        tools, history = [FunctionTool.from_defaults(tide)], self._history(messages)
        options = {"chat_history": history, "allow_parallel_tool_calls": True}
        if is_streamed:
            *_, response = self._model.stream_chat_with_tools(tools, **options)
        else:
            response = self._model.chat_with_tools(tools, **options)
        calls = self._model.get_tool_calls_from_response(response)
        history.append(response.message)
        for call in calls:
            result = tide(**call.tool_kwargs)
            history.append(ChatMessage(role="tool", content=result, additional_kwargs={"tool_call_id": call.tool_id}))
        self._model.chat_with_tools(tools, **options)
        return [[call.tool_id, call.tool_name, call.tool_kwargs] for call in calls]

    def structured(self, messages):
        return self._model.as_structured_llm(Port).chat(self._history(messages)).raw.model_dump()

    def embed(self, texts):
        return self._embedder.get_text_embedding_batch(texts)


if __name__ == "__main__":
    client = {"LangChain": LangChain, "LlamaIndex": LlamaIndex}[sys.argv[1]](sys.argv[2])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(client, method)(*arguments)}
        except Exception as error:
            answer = {"error": repr(error)}
        print(json.dumps(answer), flush=True)
