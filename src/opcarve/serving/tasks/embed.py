"""The route of `--task embed`: OpenAI's `/v1/embeddings`."""

import base64
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from opcarve.runtime.arrays import Array
from opcarve.runtime.tasks.batches import Tokens
from opcarve.runtime.tasks.embed import Embedder
from opcarve.runtime.tasks.text import checked_text
from opcarve.serving import limits
from opcarve.serving.batching import TextWorker
from opcarve.serving.cores import Cores
from opcarve.serving.errors import ApiError, unsupported
from opcarve.serving.metrics import ModelMetrics
from opcarve.serving.service import Answer, Body, Endpoint, Service, json_of, prepared

_TokenIds = Annotated[list[int], Field(fail_fast=True, description="Token ids are refused.")]
_MANY_TEXTS = 16


class EmbeddingRequest(Body):
    input: (
        str
        | Annotated[list[str], Field(min_length=1, max_length=limits.MAX_INPUTS, fail_fast=True)]
        | Annotated[list[int | _TokenIds], Field(min_length=1, fail_fast=True, description="Token ids are refused.")]
    ) = Field(union_mode="left_to_right")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, description="Only the model's own number is taken.")
    prompt_name: str | None = Field(None, description="The model's prompt to put before each text.")


class EmbedService(Service):
    """A build that embeds texts."""

    network: Embedder

    def __init__(self, name: str, network: Embedder, cores: Cores, metrics: ModelMetrics) -> None:
        super().__init__(name, network, cores, metrics)
        self._worker = TextWorker(name, cores, metrics, network.batcher, network.width)

    def details(self) -> dict[str, Any]:
        return {"dimensions": self.network.width, "prompt_names": list(self.network.prompts)}

    def close(self) -> None:
        self._worker.close()

    def _tokenize(self, texts: list[Any], prompt_name: str | None) -> tuple[list[Tokens], int]:
        prompt = self.network.choose_prompt(None, prompt_name)
        prompted = [prompt + checked_text(text, f"text {index}") for index, text in enumerate(texts)]
        return list(self.network.batcher.tokenize(prompted)), self.network.prompt_length(prompt)

    def _answer(self, rows: Array, count: int, is_base64: bool) -> bytes:
        """Write the JSON a row at a time. As Python's floats, all the rows would take eight times their memory."""
        items = []
        for index, row in enumerate(rows.astype("<f4", copy=False)):
            vector = b'"%s"' % base64.b64encode(row.data) if is_base64 else json_of(row.tolist())
            items.append(b'{"object":"embedding","index":%d,"embedding":%s}' % (index, vector))
        usage = json_of({"prompt_tokens": count, "total_tokens": count})
        return b'{"object":"list","data":[%s],"model":%s,"usage":%s}' % (b",".join(items), json_of(self.name), usage)

    async def embeddings(self, request: EmbeddingRequest, is_large: bool) -> Answer:
        texts = [request.input] if isinstance(request.input, str) else request.input
        if not isinstance(texts[0], str):
            raise ApiError(
                "input has token ids, which clients take from OpenAI's tokenizer and not from this model's; send "
                "texts, as LangChain does with check_embedding_ctx_length=False",
                param="input",
            )
        if request.dimensions not in (None, self.network.width):
            raise unsupported("dimensions", f"the model's embeddings have {self.network.width}; leave it out")
        is_slow = is_large or len(texts) > _MANY_TEXTS
        tokens, unpooled = await prepared(lambda: self._tokenize(texts, request.prompt_name), is_slow)
        rows, count = await self._worker.rows_of(tokens, unpooled)
        return await prepared(lambda: self._answer(rows, count, request.encoding_format == "base64"), is_slow)

    endpoints: ClassVar = {"/v1/embeddings": Endpoint(summary="Embed texts.", body=EmbeddingRequest, answer=embeddings)}


SERVICE = EmbedService
