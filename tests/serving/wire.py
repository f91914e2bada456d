"""Requests as they go over the wire, for what no SDK would send or show."""

import base64
import http.client
import io
import json
import socket
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

import numpy as np
import soundfile
from prometheus_client.parser import text_string_to_metric_families

from opcarve.tasks.transcribe.speech import synthetic_speech
from tasks.saved_models import RATE


def wav(seconds, repeats=1):
    """Return the file of a recording."""
    soundfile.write(file := io.BytesIO(), np.tile(synthetic_speech(seconds, RATE), repeats), RATE, format="WAV")
    return file.getvalue()


def encoded(image, form="PNG"):
    """Return a picture's file in base64."""
    image.save(file := io.BytesIO(), form)
    return base64.b64encode(file.getvalue()).decode()


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)

    @property
    def error(self):
        """The fields of OpenAI's error body, which must all be there."""
        assert self.json["error"].keys() == {"message", "type", "param", "code"}
        return self.json["error"]

    @property
    def events(self):
        """The data of each server-sent event. A stream has no other lines but the names of events."""
        lines = [line for line in self.content.split(b"\n") if line and not line.startswith(b"event: ")]
        assert all(line.startswith(b"data: ") for line in lines)
        return [line[6:].decode() if line == b"data: [DONE]" else json.loads(line[6:]) for line in lines]


def ask(url, path, body=None, method=None, **headers):
    """Send a request, with a body of bytes or of JSON, and return the whole answer."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    content = body if isinstance(body, bytes | None) else json.dumps(body)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()


def connect(url, sent=b""):
    """Return a socket on which these bytes have been sent."""
    address = urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port), timeout=30)
    connection.sendall(sent)
    return connection


def begin(url, path, body):
    """Send a request, and return its socket without reading the answer."""
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    return connect(url, head.encode() + content)


def metric(url, name, **labels):
    """Return the sum of a metric's samples that have these labels."""
    families = text_string_to_metric_families(ask(url, "/metrics").content.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == f"opcarve_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(is_so, seconds=30):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)
