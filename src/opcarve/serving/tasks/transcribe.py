"""The route of `--task transcribe`: OpenAI's `/v1/audio/transcriptions`."""

import asyncio
import io
import math
import os
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, WithJsonSchema
from starlette.datastructures import UploadFile
from starlette.responses import PlainTextResponse

from opcarve.common import extras
from opcarve.runtime.tasks.engine.binding import Engine
from opcarve.runtime.tasks.transcribe import Transcriber
from opcarve.serving.cores import Cores
from opcarve.serving.errors import ApiError, unsupported
from opcarve.serving.jobs import JobThreads
from opcarve.serving.metrics import ModelMetrics
from opcarve.serving.service import Answer, Body, Endpoint, Events, Service, event


class TranscriptionRequest(Body):
    file: Annotated[Any, WithJsonSchema({"type": "string", "format": "binary"})]
    language: str | None = Field(None, description="A code or an English name. By default it is detected.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json", "diarized_json"] = Field(
        "json", description="Only json and text are honoured."
    )
    temperature: float = Field(0, description="Only 0 is honoured.")
    stream: bool = False
    prompt: None = None
    timestamp_granularities: None = Field(None, alias="timestamp_granularities[]")


class _Upload(io.BufferedReader):
    """An uploaded file. Decoding hours of it takes long, so each read gives way to other jobs."""

    def __init__(self, upload: UploadFile, may_go_on: Callable[[], bool]) -> None:
        super().__init__(io.FileIO(os.dup(upload.file.fileno())))
        self._may_go_on = may_go_on

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size) if self._may_go_on() else b""  # FFmpeg cannot pass an exception on.


class TranscribeService(Service):
    """A build that transcribes speech."""

    network: Transcriber

    def __init__(self, name: str, network: Transcriber, cores: Cores, metrics: ModelMetrics) -> None:
        super().__init__(name, network, cores, metrics)
        extras.require("speech", "reading audio")
        self._jobs = JobThreads(name, cores, network.limits["max_sequences"])
        engine = getattr(network.speech_model, "engine", None)
        if isinstance(engine, Engine):
            engine.after_step = self._after_step

    def close(self) -> None:
        self._jobs.close()

    def _after_step(self) -> None:
        self.metrics.steps.inc()
        self._jobs.checkpoint()

    async def _transcript(
        self, request: TranscriptionRequest, on_text: Callable[[str], None] | None = None
    ) -> dict[str, Any]:
        """Return the text, and the length of the recording as its usage."""
        # The job may outlast its request, which closes the upload, so it reads a descriptor of its own.
        upload, seconds = _Upload(request.file, self._jobs.may_go_on), 0.0

        def progress(_done: float, total: float) -> None:
            nonlocal seconds
            seconds = total
            self._after_step()

        def job() -> str:
            with upload:
                return self.network.transcribe(upload, language=request.language, progress=progress, on_text=on_text)

        text = await self._jobs.run(job)
        return {"text": text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}

    async def _events(self, request: TranscriptionRequest) -> Events:
        loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()

        def on_text(piece: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        job = asyncio.create_task(self._transcript(request, on_text))
        job.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                if piece:
                    yield event({"type": "transcript.text.delta", "delta": piece})
            yield event({"type": "transcript.text.done", "text": job.result()["text"]})
        finally:
            job.cancel()

    async def transcriptions(self, request: TranscriptionRequest, _is_large: bool) -> Answer:
        if not isinstance(request.file, UploadFile):
            raise ApiError("file is a text, and the server opens no path or URL; upload the file itself", param="file")
        if request.response_format not in ("json", "text"):
            raise unsupported("response_format", f"{request.response_format} needs timestamps; ask for json or text")
        if request.temperature:
            raise unsupported("temperature", "speech is decoded greedily; leave it out")
        if request.stream:
            return self._events(request)
        transcript = await self._transcript(request)
        return PlainTextResponse(transcript["text"] + "\n") if request.response_format == "text" else transcript

    endpoints: ClassVar = {
        "/v1/audio/transcriptions": Endpoint(
            summary="Transcribe a recording.",
            body=TranscriptionRequest,
            answer=transcriptions,
            is_form=True,
            other_media_types=("text/plain", "text/event-stream"),
        )
    }


SERVICE = TranscribeService
