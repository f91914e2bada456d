"""This script measures `opcarve serve`: SmolLM2-135M beside llama-server, and MiniLM beside `net.embed`.

Each client sends its next request as soon as its last is answered. No two prompts begin alike, prompt lookup is off,
and every reply has a set length. The clients share the server's cores, so they speak just enough HTTP, on one thread.
"""

import argparse
import asyncio
import base64
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np
import uvloop
from language_models import GGUF_TYPES, MODELS, build_folder, paragraphs
from shared import range_text, ratio_text, seconds_of, sentences, table_header, table_row

import opcarve

SIZE = "135M"
BUILD = "int8"
EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2"
HOST = "127.0.0.1"
START_SECONDS = 60

CLIENTS = (1, 4, 16)
SEQUENCES = 16
PROMPT_TOKENS = 64
NEW_TOKENS = (32, 96)
"""Replies differ in length within this range, so that the clients do not stay in step."""
REQUESTS_PER_CLIENT = 3
FEWEST_REQUESTS = 8
EMBEDDING_CLIENTS = 16


class Connection:
    """One client's connection, which is kept alive for as long as the server allows."""

    def __init__(self, port):
        self._port = port
        self._writer = None

    async def post(self, route, body):
        """Yield the pieces of the answer's body as they come."""
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection(HOST, self._port)
        content = json.dumps(body).encode()
        head = (
            f"POST {route} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
        )
        self._writer.write(f"{head}\r\n\r\n".encode() + content)
        status, *lines = (await self._reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        if "content-length" in headers:
            answer = await self._reader.readexactly(int(headers["content-length"]))
            assert " 200 " in status, answer
            yield answer
        else:
            while size := int(await self._reader.readline(), 16):
                yield (await self._reader.readexactly(size + 2))[:-2]
            await self._reader.readline()
        if headers.get("connection") == "close" or ("keep-alive" in headers and "content-length" not in headers):
            self.close()  # llama-server closes a connection after a stream, without saying so.

    def close(self):
        if self._writer:
            self._writer.close()
        self._writer = None


def run_clients(port, clients, requests, exchange):
    """Return the result of `exchange(connection, request)` for each request, in order, and the seconds for them all."""
    results = [None] * len(requests)
    waiting = enumerate(requests)

    async def client():
        connection = Connection(port)
        for index, request in waiting:
            results[index] = await exchange(connection, request)
        connection.close()

    async def all_clients():
        await asyncio.gather(*(client() for _ in range(clients)))

    return results, seconds_of(uvloop.run, all_clients())


@contextmanager
def listening(*command):
    """Start a server that takes `--port` and has `/health`, and yield its port once it is ready."""
    with socket.create_server((HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    arguments = [*map(str, command), "--host", HOST, "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{' '.join(arguments)} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def is_healthy(port):
    try:
        with socket.create_connection((HOST, port), timeout=1) as connection:
            connection.sendall(f"GET /health HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
            return b" 200 " in connection.recv(16)
    except OSError:
        return False


def our_server(folder, threads):
    return listening(sys.executable, "-m", "opcarve", "serve", folder, "--threads", threads)


def llama_server(threads, flash_attention):
    """Its cache of earlier prompts is off, since none comes again and saving them would cost it time."""
    model = llama_cpp.gguf_file(MODELS[SIZE], GGUF_TYPES[BUILD])
    sizes = "-np", SEQUENCES, "-c", 2 * SEQUENCES * (PROMPT_TOKENS + max(NEW_TOKENS)), "-t", threads, "-tb", threads
    options = "-fa", flash_attention, "--cache-ram", 0, "--offline"
    return listening(llama_cpp.LLAMA_CPP.program("llama-server"), "-m", model, *sizes, *options)


class Run(NamedTuple):
    """What one server did with the requests of one round."""

    tokens_a_second: float
    first_token_seconds: list[float]


def completion_requests(folder):
    """Yield requests whose prompts are prose, but for a first token that no other has."""
    with opcarve.load(folder) as network:
        tokens = network.tokenize(" ".join(paragraphs()))
    seeded = random.Random(0)
    for first_token in dict.fromkeys(tokens):
        start = seeded.randrange(len(tokens) - PROMPT_TOKENS)
        yield {
            "prompt": [first_token, *tokens[start : start + PROMPT_TOKENS - 1]],
            "max_tokens": seeded.randint(*NEW_TOKENS),
            "ignore_eos": True,
            "temperature": 0,
            "prompt_lookup_num_tokens": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }


async def first_token_seconds(connection, request):
    """Return the time to a reply's first piece, once the whole reply has come and has the length that was asked for."""
    started, seconds, pieces = time.perf_counter(), None, []
    async for piece in connection.post("/v1/completions", request):
        if seconds is None and b'"text"' in piece:
            seconds = time.perf_counter() - started
        pieces.append(piece)
    usage = json.loads(b"".join(pieces).split(b"\n\ndata: ")[-2])["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (PROMPT_TOKENS, request["max_tokens"]), usage
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0, usage
    return seconds


def generate(port, clients, requests):
    first_tokens, seconds = run_clients(port, clients, requests, first_token_seconds)
    return Run(sum(request["max_tokens"] for request in requests) / seconds, first_tokens)


def median_speed(runs):
    return statistics.median(run.tokens_a_second for run in runs)


def first_token_text(runs, percentile):
    """Return a percentile of the time to the first token, over the requests of all rounds."""
    seconds = [value for run in runs for value in run.first_token_seconds]
    return f"{1000 * np.percentile(seconds, percentile):.0f} ms"


def generation(options):
    """Print tokens a second and times to the first token. The peer has flash attention or not, whichever is faster."""
    folder = build_folder(SIZE, BUILD, options.keep)
    fresh_requests = completion_requests(folder)
    with ExitStack() as stack:
        servers = our_server(folder, options.threads), *(llama_server(options.threads, mode) for mode in ("on", "off"))
        ports = [stack.enter_context(server) for server in servers]
        warm_up = [next(fresh_requests)]
        for port in ports:
            generate(port, 1, warm_up)
        speeds = ["Tokens a second", "llama-server", "Ratio", "By round"]
        print(table_header(["Clients", *speeds, "First token", "llama-server", "95th percentile", "llama-server"]))
        for clients in options.clients:
            count = options.requests or max(FEWEST_REQUESTS, REQUESTS_PER_CLIENT * clients)
            rounds = []
            for _ in range(options.rounds):
                requests = [next(fresh_requests) for _ in range(count)]
                rounds.append([generate(port, clients, requests) for port in ports])
            ours, *peers = zip(*rounds, strict=True)
            sides = ours, max(peers, key=median_speed)
            ratios = [our.tokens_a_second / their.tokens_a_second for our, their in zip(*sides, strict=True)]
            cells = [f"{median_speed(side):.0f}" for side in sides]
            cells += ratio_text(statistics.median(ratios)), range_text(ratios)
            cells += (first_token_text(side, percentile) for percentile in (50, 95) for side in sides)
            print(table_row([clients, *cells]), flush=True)


async def embedding_answer(connection, text):
    """Return the answer unparsed. It is in base64, as OpenAI's clients ask for it."""
    request = {"input": text, "encoding_format": "base64"}
    return b"".join([piece async for piece in connection.post("/v1/embeddings", request)])


def embedding(options):
    """Print the sentences a second of clients that send one at a time, and of `net.embed` on the whole list."""
    folder = options.keep / "minilm-embed"
    if not folder.exists():
        opcarve.build(EMBEDDER, task="embed", out=folder)
    texts = random.Random(0).choices(sentences(), k=options.sentences)
    rounds = []
    with our_server(folder, options.threads) as port, opcarve.load(folder, threads=options.threads) as network:
        expected = network.embed(texts)
        run_clients(port, EMBEDDING_CLIENTS, texts[: 4 * EMBEDDING_CLIENTS], embedding_answer)  # It only warms up.
        for _ in range(options.rounds):
            answers, seconds = run_clients(port, EMBEDDING_CLIENTS, texts, embedding_answer)
            rounds.append((len(texts) / seconds, len(texts) / seconds_of(network.embed, texts)))
            vectors = [base64.b64decode(json.loads(answer)["data"][0]["embedding"]) for answer in answers]
            np.testing.assert_allclose([np.frombuffer(vector, "<f4") for vector in vectors], expected, atol=1e-5)
    ratios = [served / direct for served, direct in rounds]
    speeds = [f"{statistics.median(side):.0f}" for side in zip(*rounds, strict=True)]
    print(table_header(["Clients", "Sentences a second", "`net.embed`", "Ratio", "By round"]))
    print(table_row([EMBEDDING_CLIENTS, *speeds, ratio_text(statistics.median(ratios)), range_text(ratios)]))


def main():
    parts = {"generation": generation, "embedding": embedding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--clients", type=int, nargs="+", default=CLIENTS)
    parser.add_argument("--requests", type=int, help="the completions of a round; by default three for each client")
    parser.add_argument("--sentences", type=int, default=2000, help="the embeddings of a round")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep our builds here, and reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        options.keep.mkdir(parents=True, exist_ok=True)
        for part in [options.only] if options.only else parts:
            parts[part](options)


if __name__ == "__main__":
    main()
