"""The routes of `--task classify`: labels for texts or pictures, and reranking in both of its common shapes."""

import base64
import io
import secrets
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from opcarve.common import extras
from opcarve.runtime.tasks.batches import Text
from opcarve.runtime.tasks.classify import Classifier, as_text
from opcarve.serving import limits
from opcarve.serving.batching import TextWorker
from opcarve.serving.cores import Cores
from opcarve.serving.errors import ApiError, too_large
from opcarve.serving.jobs import JobThreads
from opcarve.serving.metrics import ModelMetrics
from opcarve.serving.service import Answer, Body, Endpoint, Service, Strict, prepared

_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow reads some other formats by running a program."""
_PICTURE_JOBS = 8
_MANY_TEXTS = 16
_MANY_CHARACTERS = 16_000


class Pair(Strict):
    text: str
    text_pair: str


class Picture(Strict):
    image: str = Field(description="A picture's file, in base64 or as a data: URL.")


class Document(Strict):
    text: str


_Input = str | Pair | Picture
_BATCH = Field(max_length=limits.MAX_INPUTS, fail_fast=True)


class ClassificationRequest(Body):
    input: _Input | Annotated[list[_Input], _BATCH]
    top_k: int | None = Field(None, ge=1, description="How many labels to give. By default, all.")
    truncate: bool | None = Field(None, description="Whether to cut a text that is too long.")


class RerankRequest(Body):
    query: str
    documents: Annotated[list[str | Document], _BATCH] | None = Field(None, description="Cohere's and Jina's shape.")
    texts: Annotated[list[str], _BATCH] | None = Field(None, description="The shape of text-embeddings-inference.")
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = None
    return_text: bool | None = None
    raw_scores: bool | None = None
    truncate: bool | None = Field(None, description="Unless this is false, a pair that is too long is cut.")


def _picture_file(picture: Picture, index: int) -> bytes:
    """Return the bytes of a picture's file, which are never taken for a path or a URL."""
    from PIL import Image

    encoded = picture.image.partition(";base64,")[2] if picture.image.startswith("data:") else picture.image
    too_many_pixels = too_large(f"picture {index} is past the limit of {limits.MAX_PICTURE_PIXELS:,} pixels", "input")
    try:
        content = base64.b64decode("".join(encoded.split()), validate=True)
        with Image.open(
            io.BytesIO(content), formats=[name for name in _PICTURE_FORMATS if name in Image.OPEN]
        ) as opened:
            pixels = opened.width * opened.height
    except Image.DecompressionBombError:
        raise too_many_pixels from None
    except Exception:  # Each of Pillow's formats has errors of its own.
        raise ApiError(
            f"picture {index} is no file in base64 of the formats {', '.join(_PICTURE_FORMATS)}; send the file itself, "
            "since the server opens no path or URL",
            param="input",
        ) from None
    if pixels > limits.MAX_PICTURE_PIXELS:
        raise too_many_pixels
    return content


class ClassifyService(Service):
    """A build that classifies texts or pictures, and that ranks documents if it scores pairs."""

    network: Classifier

    def __init__(self, name: str, network: Classifier, cores: Cores, metrics: ModelMetrics) -> None:
        super().__init__(name, network, cores, metrics)
        if network.takes_pictures:
            extras.require("pictures", "reading a picture")
            from PIL import Image

            Image.init()
            self._jobs = JobThreads(name, cores, _PICTURE_JOBS)
        else:
            self._worker = TextWorker(name, cores, metrics, network.batcher, len(network.labels))

    def refusal(self, route: str) -> str | None:
        return None if route == "/v1/classify" else self.network.rank_refusal

    def details(self) -> dict[str, Any]:
        return {"input": "image" if self.network.takes_pictures else "text", "labels": self.network.labels}

    def close(self) -> None:
        (self._jobs if self.network.takes_pictures else self._worker).close()

    def _labels_of_pictures(self, pictures: list[Any], request: ClassificationRequest) -> list[Any]:
        answers = []
        for index, picture in enumerate(pictures):
            self._jobs.checkpoint()
            file = _picture_file(picture, index)
            answers.append(self.network.classify(file, top_k=request.top_k, truncate=request.truncate))
            self.metrics.steps.inc()
        return answers

    async def _labels_of_texts(
        self, items: list[Any], request: ClassificationRequest, is_slow: bool
    ) -> tuple[Any, int]:
        network = self.network
        pairs = [item if isinstance(item, str) else (item.text, item.text_pair) for item in items]
        texts = [as_text(item, f"text {index}") for index, item in enumerate(pairs)]
        truncate = network.truncation(request.truncate)
        tokens = await prepared(lambda: list(network.batcher.tokenize(texts, truncate)), is_slow)
        logits, count = await self._worker.rows_of(tokens)
        return await prepared(lambda: network.ranked_labels(logits, request.top_k), is_slow), count

    async def labels(self, request: ClassificationRequest, is_large: bool) -> Answer:
        items = request.input if isinstance(request.input, list) else [request.input]
        if any(isinstance(item, Picture) != self.network.takes_pictures for item in items):
            wanted = 'pictures; give each as {"image": BASE64}' if self.network.takes_pictures else "texts; give those"
            raise ApiError(f"the model {self.name} classifies {wanted}", param="input")
        if self.network.takes_pictures:
            answers, count = await self._jobs.run(lambda: self._labels_of_pictures(items, request)), 0
        else:
            answers, count = await self._labels_of_texts(items, request, is_large or len(items) > _MANY_TEXTS)
        return {
            "object": "list",
            "data": [{"index": index, "labels": labels} for index, labels in enumerate(answers)],
            "model": self.name,
            "usage": {"prompt_tokens": count, "total_tokens": count},
        }

    async def _scores(self, request: RerankRequest, documents: list[str]) -> tuple[Any, int]:
        characters = len(request.query) * len(documents) + sum(map(len, documents))
        if characters > limits.MAX_PAIR_CHARACTERS:
            limit = f"{limits.MAX_PAIR_CHARACTERS:,} characters"
            raise too_large(f"the pairs of the query and each document are past the limit of {limit}; send fewer")
        pairs: list[Text] = [as_text((request.query, text), f"pair {index}") for index, text in enumerate(documents)]
        is_slow, batcher = characters > _MANY_CHARACTERS or len(pairs) > _MANY_TEXTS, self.network.rank_batcher
        tokens = await prepared(lambda: list(batcher.tokenize(pairs, request.truncate is not False)), is_slow)
        logits, count = await self._worker.rows_of(tokens)
        return self.network.rank_scores(logits, bool(request.raw_scores)), count

    async def rerank(self, request: RerankRequest, _is_large: bool) -> Answer:
        if (request.documents is None) == (request.texts is None):
            raise ApiError("give either documents or texts", param="documents")
        given = request.texts or request.documents or []
        documents = [document if isinstance(document, str) else document.text for document in given]
        scores, count = await self._scores(request, documents)
        ranking = np.argsort(-scores, kind="stable")[: request.top_n and min(request.top_n, len(scores))].tolist()
        returns_texts = request.return_text or request.return_documents
        results: list[dict[str, Any]] = []
        for index in ranking:
            score, text = float(scores[index]), {"text": documents[index]}
            if request.texts is not None:
                results.append({"index": index, "score": score, **(text if returns_texts else {})})
            else:
                results.append(
                    {"index": index, "relevance_score": score, **({"document": text} if returns_texts else {})}
                )
        if request.texts is not None:
            return results
        usage = {"prompt_tokens": count, "total_tokens": count}
        return {"id": f"rerank-{secrets.token_hex(12)}", "model": self.name, "results": results, "usage": usage}

    endpoints: ClassVar = {
        "/v1/classify": Endpoint(
            summary="Classify texts, pairs or pictures.", body=ClassificationRequest, answer=labels
        ),
        **dict.fromkeys(
            ("/v1/rerank", "/v2/rerank", "/rerank"),
            Endpoint(summary="Rank documents by their relevance to a query.", body=RerankRequest, answer=rerank),
        ),
    }


SERVICE = ClassifyService
