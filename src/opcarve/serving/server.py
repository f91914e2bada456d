"""The listening socket, and the thread that answers on it."""

import errno
import logging
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from opcarve.common.records.serve import ServedModel, ServeResult
from opcarve.errors import InputError, OpcarveError
from opcarve.runtime.tasks import registered_task
from opcarve.runtime.tasks.base import TaskNetwork
from opcarve.serving import limits
from opcarve.serving.app import create_app, describe
from opcarve.serving.connection import Connection
from opcarve.serving.cores import Cores
from opcarve.serving.guard import Access
from opcarve.serving.metrics import Metrics
from opcarve.serving.service import Service
from opcarve.serving.tasks import service_class

_BACKLOG = 2048
_POLL_SECONDS = 0.005
_WAKE_SECONDS = 0.25
"""A signal that the system gives to another thread is handled only when the main thread wakes."""


def _cannot_listen(host: str, port: int, error: Exception) -> InputError:
    if getattr(error, "errno", None) == errno.EADDRINUSE:
        return InputError(f"port {port} of {host} is in use; stop what is using it, or give another --port")
    cause = getattr(error, "strerror", None) or "that is no address"
    return InputError(f"cannot listen on port {port} of {host:.200}: {cause}; give another --host or --port")


def resolve(host: str, port: int) -> str:
    """Return the numeric address to listen on. Of a name's addresses, more clients try the one of IPv4."""
    if type(port) is not int or not 0 <= port < 2**16:
        raise InputError(f"--port is {port!r:.40}; give 1 to 65535, or 0 for any free port")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise _cannot_listen(host, port, error) from None
    return min((str(address[0]) for *_, address in found), key=lambda address: ":" in address)


def bind(address: str, port: int) -> socket.socket:
    """Return a socket that has the address and is not yet listening, so that a port in use is found before a build."""
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address, port))
        except OSError as error:
            raise _cannot_listen(address, port, error) from None
        stack.pop_all()
    return listener


def _share_threads(networks: list[TaskNetwork]) -> None:
    """Give the models one thread pool, so that the workers of one do not spin while another has its turn."""
    for network in networks[1:]:
        with suppress(InputError, KeyError):  # The library of another release may have another kind of pool.
            network.use_threads_of(networks[0])


class Server:
    """A server that is answering on a thread of its own. `close`, or the end of a `with` block, stops it."""

    def __init__(
        self, listener: socket.socket, networks: Mapping[str, TaskNetwork], access: Access, max_requests: int
    ) -> None:
        """Serve the networks on a socket from `bind`. Once this has returned, the server owns them all."""
        self.networks = dict(networks)
        _share_threads(list(networks.values()))
        cores, metrics = Cores(), Metrics()
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        """The address of the page. An OpenAI client's `base_url` is this and `/v1`."""
        services: dict[str, Service] = {}
        with ExitStack() as stack:
            for name, network in networks.items():
                stack.enter_context(network)
                task = registered_task(network.task, network.folder)
                if not task.routes:
                    raise InputError(f"the task of {network.folder}, {task.name}, has no routes; leave that build out")
                services[name] = service_class(task)(name, network, cores, metrics.of_model(name))
                stack.callback(services[name].close)
            try:
                listener.listen(_BACKLOG)
            except OSError as error:
                raise _cannot_listen(host, port, error) from None
            stack.enter_context(listener)
            self._start(listener, create_app(services, metrics, access, max_requests))
            self._resources = stack.pop_all()
        described = (describe(service, created=0) for service in services.values())
        models = tuple(ServedModel(model["id"], model["task"], tuple(model["routes"])) for model in described)
        self.result = ServeResult(self.url, access.api_key is not None, models)
        """What is served, as `opcarve serve --json` prints it."""

    def _start(self, listener: socket.socket, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            # A server that closed an idle connection before its client does could lose a request that is on its way.
            timeout_keep_alive=int(2 * limits.SILENCE_SECONDS) + 1,
        )
        self._uvicorn = uvicorn.Server(config)
        self._has_ended = threading.Event()
        thread = threading.Thread(target=self._run, args=(listener,), name="opcarve server", daemon=True)
        thread.start()
        while not self._uvicorn.started:
            if self._has_ended.wait(_POLL_SECONDS):
                raise OpcarveError("the server could not start; the lines above say why")

    def _run(self, listener: socket.socket) -> None:
        try:
            self._uvicorn.run([listener])
        finally:
            self._has_ended.set()

    def stop(self) -> None:
        """Take no more requests, and return at once. Any thread or signal handler may call this."""
        self._uvicorn.should_exit = True

    def abort(self) -> None:
        """Take no more requests, and drop those that are in flight."""
        self.stop()
        for connection in self._uvicorn.server_state.connections.copy():
            with suppress(RuntimeError):  # Its loop has ended meanwhile.
                connection.loop.call_soon_threadsafe(connection.transport.abort)

    def wait(self) -> None:
        """Return when the server has been stopped, and has answered the requests that were in flight."""
        while not self._has_ended.wait(_WAKE_SECONDS):
            pass

    def close(self) -> None:
        """Take no more requests, answer those in flight, and free the models."""
        self.stop()
        self.wait()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
