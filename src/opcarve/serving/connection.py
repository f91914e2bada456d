"""The deadlines of one connection. uvicorn's own cover only the time between two requests."""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from opcarve.serving import limits

_MAX_UNFINISHED_HEADER_BYTES = 16 * limits.MAX_HEADER_BYTES
"""Headers that end before this get a proper refusal. Past it the connection is dropped, to bound their memory."""
_OFFER_OF_HTTP_2 = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)
"""Java's HTTP client sends this header by default, and httptools would then skip the request's body."""


def _without_upgrade(data: bytes) -> bytes:
    head, end, body = data.partition(b"\r\n\r\n")
    return _OFFER_OF_HTTP_2.sub(b"", head + end) + body


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, which drops a client that makes no headway in sending a request or in reading an answer."""

    _timer: asyncio.TimerHandle
    _is_receiving = True
    _was_receiving = True
    """Whether the request that is being received had begun at the last check."""
    _received_bytes = 0
    """What has come since the last check."""
    _header_bytes: int | None = 0
    """What has come of headers that have not ended, or None while a body is being read."""
    _unsent_bytes = 0
    """What was waiting for the client at the last check."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(limits.SILENCE_SECONDS, self._check_headway)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._unset_keepalive_if_required()  # After a reset uvicorn leaves that timer, which holds the last request.
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self._header_bytes is not None:
            # uvicorn stops its keep-alive timer at any byte, even a blank line, which begins no request.
            self._is_receiving = self._is_receiving or self.cycle.response_complete
            self._header_bytes += len(data)
            if b"h2c" in data:
                data = _without_upgrade(data)
        super().data_received(data)
        if (self._header_bytes or 0) > _MAX_UNFINISHED_HEADER_BYTES:
            self.transport.abort()

    def on_message_begin(self) -> None:
        self._is_receiving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_receiving = self._was_receiving = False
        self._header_bytes = 0
        super().on_message_complete()
        if self.cycle.response_complete:  # It was refused unread, and its body has stopped the keep-alive timer.
            self._is_receiving = True

    def resume_writing(self) -> None:
        self._unsent_bytes = 0
        super().resume_writing()

    def _check_headway(self) -> None:
        """Drop the connection if it has been stuck ever since the last check."""
        is_mute = self._was_receiving and self._received_bytes < limits.MIN_HEADWAY_BYTES and not self.pipeline
        unsent_bytes = self.transport.get_write_buffer_size()
        is_deaf = 0 < self._unsent_bytes <= unsent_bytes
        if is_mute or is_deaf:
            self.transport.abort()
            return
        self._was_receiving, self._received_bytes, self._unsent_bytes = self._is_receiving, 0, unsent_bytes
        self._timer = self.loop.call_later(limits.SILENCE_SECONDS, self._check_headway)
