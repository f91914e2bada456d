"""`serve` answers HTTP requests with builds of tasks."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from opcarve.api.cached_builds import load_cached_build
from opcarve.capture.sources.hub import is_model_folder
from opcarve.common import extras
from opcarve.common.byte_sizes import parse_size
from opcarve.common.paths import user_path
from opcarve.errors import InputError
from opcarve.runtime import load
from opcarve.runtime.network import check_threads
from opcarve.runtime.tasks.base import DEFAULT_MAX_SEQUENCES, TaskNetwork, checked_limits
from opcarve.serving.limits import DEFAULT_MAX_REQUESTS

if TYPE_CHECKING:
    from opcarve.serving.guard import Access
    from opcarve.serving.server import Server

Source = str | os.PathLike[str]
KEY_VARIABLE = "OPCARVE_API_KEY"
_MAX_KEY_CHARACTERS = 4096


def _name_and_source(model: Source) -> tuple[str, str]:
    """Return the id and the source of `NAME=MODEL`, `hf:ID` or a folder. A folder's own name may have an `=` in it."""
    source = os.fspath(model)
    name, equals, rest = source.partition("=")
    if equals and not source.startswith("hf:") and not os.path.isdir(user_path(source)):  # noqa: PTH112
        return name, rest
    location = source.removeprefix("hf:")
    if source.startswith("hf:") and not os.path.isdir(user_path(location)):  # noqa: PTH112 - is_dir may raise.
        return location, source
    return Path(os.path.abspath(user_path(location))).name, source  # noqa: PTH100 - A link keeps its own name.


def _sources_by_name(models: Source | Iterable[Source] | Mapping[str, Source]) -> dict[str, str]:
    if isinstance(models, Mapping):
        named = [(name, os.fspath(source)) for name, source in models.items()]
    else:
        named = list(map(_name_and_source, [models] if isinstance(models, str | os.PathLike) else models))
    if not named:
        raise InputError("there is no model to serve; give a build's folder, or hf:ID")
    sources: dict[str, str] = {}
    for name, source in named:
        if not name or not name.isprintable() or not source:
            raise InputError(f"{name!r} and {source!r} are no name and model; write NAME=MODEL, such as chat=out/chat")
        if name in sources:
            raise InputError(f"{sources[name]} and {source} are both called {name}; name one, as in other={source}")
        sources[name] = source
    return sources


def _api_key(given: str | None, file: Source | None) -> str | None:
    """Return the key that was given, or the one in the file, or else the one in the environment."""
    if given is not None and file is not None:
        raise InputError("both api_key and api_key_file are given; give one of the two")
    key, place = given, "api_key"
    if file is not None:
        place = os.fspath(file)
        try:
            with user_path(file).open(encoding="utf-8-sig", errors="replace") as opened:
                key = opened.read(_MAX_KEY_CHARACTERS + 1)
        except OSError as error:
            raise InputError(f"cannot read the API key in {place}: {error.strerror}; give a file of one line") from None
    elif given is None:
        key, place = os.environ.get(KEY_VARIABLE), KEY_VARIABLE
    if key is not None and not re.fullmatch(rf"[!-~]{{1,{_MAX_KEY_CHARACTERS - 2}}}", key.strip()):
        raise InputError(f"{place} holds no API key; give one word of ASCII, such as `openssl rand -hex 24` prints")
    return key and key.strip()


def _origin(url: str) -> str:
    origin = url.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise InputError(f"--allow-origin is {url!r}; give one site without a path, such as http://localhost:5173")
    return origin


def _host_name(host: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d+)?", host):
        raise InputError(f"--allow-host is {host!r}; give one name, such as models.example.org")
    return str(urlsplit(f"//{host}").hostname)


def _access(host: str, address: str, key: str | None, hosts: Sequence[str], origins: Sequence[str]) -> "Access":
    """Return the rules for a server that was asked to listen on `host`, which is the numeric `address`."""
    from opcarve.serving.guard import Access, is_loopback

    if key is None and not is_loopback(address):
        raise InputError(
            f"other machines can reach --host {host}, so it needs an API key; set {KEY_VARIABLE}, or give "
            "--api-key-file"
        )
    names = frozenset([host.lower(), *map(_host_name, hosts)]) if hosts or is_loopback(address) else None
    return Access(api_key=key, hosts=names, origins=frozenset(map(_origin, origins)))


def _load_folder(source: str, threads: int, max_sequences: int, cache_bytes: int | None) -> TaskNetwork:
    if os.path.isdir(user_path(source)) and is_model_folder(user_path(source)):  # noqa: PTH112 - is_dir may raise.
        raise InputError(f"{source} is a Hugging Face model, and no build; write hf:{source} to have it built")
    network = load(source, threads, max_sequences=max_sequences, cache_bytes=cache_bytes)
    if not isinstance(network, TaskNetwork):
        network.close()
        raise InputError(f"the build in {source} takes tensors, which no route has; build the model with --task")
    return network


def serve(
    models: Source | Iterable[Source] | Mapping[str, Source],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    api_key_file: Source | None = None,
    allow_hosts: Sequence[str] = (),
    allow_origins: Sequence[str] = (),
    threads: int = 0,
    max_sequences: int = DEFAULT_MAX_SEQUENCES,
    cache_bytes: int | str | None = None,
    max_requests: int = DEFAULT_MAX_REQUESTS,
    precision: str | None = None,
    max_length: int | None = None,
) -> "Server":
    """Start a server with OpenAI's routes, and return it once it is listening. Use it in a `with` block.

    A model is the folder of a build with a task, or `hf:ID`, which is built with `precision` and `max_length` unless
    the cache has it. Its id is its key in a dict, the NAME of `NAME=MODEL`, its folder's name, or ID.

    Any `host` but loopback needs a key: `api_key`, the one in `api_key_file`, or that in OPCARVE_API_KEY. With `port=0`
    the system chooses one, which the server's `url` has. `threads`, `max_sequences` and `cache_bytes` are as in `load`.
    """
    extras.require("serve", "serving")
    from opcarve.serving.server import Server, bind, resolve

    sources = _sources_by_name(models)
    if isinstance(cache_bytes, str):
        if not (size := parse_size(cache_bytes)):
            raise InputError(f"--cache-size {cache_bytes} is not a size; write it as 4GB, 1.5GiB or a number of bytes")
        cache_bytes = int(size)
    check_threads(threads)
    checked_limits(max_sequences, cache_bytes)
    if type(max_requests) is not int or max_requests < 1:
        raise InputError(f"--max-requests is {max_requests!r:.40}; give 1 or more")
    to_build = [name for name, source in sources.items() if source.startswith("hf:")]
    if not to_build and (precision is not None or max_length is not None):
        raise InputError("--precision and --max-length go with hf:ID, and a folder is built already; leave them out")
    address = resolve(host, port)
    access = _access(host, address, _api_key(api_key, api_key_file), allow_hosts, allow_origins)
    load_folder = partial(_load_folder, threads=threads, max_sequences=max_sequences, cache_bytes=cache_bytes)
    with ExitStack() as stack:
        listener = stack.enter_context(bind(address, port))
        # The folders come first, so that a mistake in one is found before a long build.
        networks = {name: stack.enter_context(load_folder(sources[name])) for name in sources if name not in to_build}
        for name in to_build:
            networks[name] = stack.enter_context(load_cached_build(sources[name], precision, max_length, load_folder))
        server = Server(listener, {name: networks[name] for name in sources}, access, max_requests)
        stack.pop_all()
    return server
