"""Runs jobs in a child process with a time limit, so that a vendor's abort or hang cannot take opcarve along."""

import ctypes
import faulthandler
import logging
import math
import os
import pickle
import pkgutil
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, Literal, Protocol, Self

from opcarve.errors import InputError, OpcarveError, first_line

_PR_SET_PDEATHSIG = 1
_STDIN, _STDOUT, _STDERR = 0, 1, 2
_POLL_SECONDS = 0.2
_LOG_TAIL_BYTES = 2000
_MAX_LAST_LINE_CHARACTERS = 300
_MAX_PRINTED_BYTES = 1 << 20
_RELAY_CHUNK_BYTES = 1 << 16

_Reply = tuple[Literal["returned", "refused", "raised"], Any]
"""How a job ended, with its pickled result or its message. The child may first send any number of `step` messages."""


class WorkerError(OpcarveError):
    """A job raised, ended its process or ran out of time."""

    def __init__(self, kind: Literal["raised", "died", "timeout"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


def _cause_of_death(code: int, log: IO[bytes], since: int) -> str:
    """Say how the child ended, with the last line that it printed after the offset `since` of its log."""
    cause = f"the process was ended by {signal.Signals(-code).name}" if code < 0 else f"the process exited with {code}"
    start = max(since, os.fstat(log.fileno()).st_size - _LOG_TAIL_BYTES)
    lines = os.pread(log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace").strip().splitlines()
    return f"{cause}: {lines[-1][:_MAX_LAST_LINE_CHARACTERS]}" if lines else cause


def _run_job(job: Callable[[], Any]) -> _Reply:
    """Run a job in the child, and return the reply for the parent."""
    try:
        return "returned", pickle.dumps(job())
    except InputError as error:
        return "refused", str(error)
    except Exception as error:
        traceback.print_exc()
        return "raised", first_line(error)


def _result_of(kind: str, payload: Any) -> Any:
    """Return the result in a child's reply, or raise its error in the parent."""
    if kind == "refused":
        raise InputError(payload)
    if kind == "raised":
        raise WorkerError("raised", payload)
    return pickle.loads(payload)


class Channel:
    """A channel lets a forked job report its progress to the parent, and read back its own output."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._step_offset = 0

    def announce(self, step: str) -> None:
        """Name the step that begins now, so that the parent knows where an abort or a hang happened."""
        self._step_offset = os.fstat(_STDERR).st_size
        self._connection.send(("step", (step, self._step_offset)))

    def printed(self) -> str:
        """Return what this process has printed during the current step, native code included."""
        return os.pread(_STDERR, _MAX_PRINTED_BYTES, self._step_offset).decode(errors="replace")


class _Process(Protocol):
    """The part of `subprocess.Popen` that a supervisor uses."""

    pid: int

    def wait(self) -> int: ...


class _Supervisor(ABC):
    """A supervisor gives a child process one job at a time, and starts another after it dies.

    What a job prints goes to this process's stderr if `verbose`, and is dropped otherwise.
    """

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._process: _Process | None = None
        self.step: str | None = None
        """The step that the latest job announced last."""

    @abstractmethod
    def _launch(self, child_end: Connection) -> _Process:
        """Start a child that leads a session of its own, prints to `_log`, and calls `_serve` with this connection."""

    def start(self) -> _Process:
        """Return the child, starting it if there is none. `call` does this itself."""
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process.
            self._relayed_bytes = 0
            self._connection, child_end = Pipe()
            with child_end:
                self._process = self._launch(child_end)
        return self._process

    def _relay(self) -> None:
        """Copy what the child has newly printed to this process's stderr, if it is verbose."""
        if not self._verbose:
            return
        while text := os.pread(self._log.fileno(), _RELAY_CHUNK_BYTES, self._relayed_bytes):
            self._relayed_bytes += len(text)
            sys.stderr.write(text.decode(errors="replace"))

    def call(self, job: str, *args: Any, timeout: float | None = None) -> Any:
        """Run a job on pickled arguments, and return its result.

        An InputError in the job is raised here too. Any other failure, or running past `timeout`, is a WorkerError.
        """
        process = self.start()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self.step = None
        step_offset = os.fstat(self._log.fileno()).st_size
        try:
            self._connection.send((job, args))
            while (seconds_left := deadline - time.monotonic()) > 0:
                ready = self._connection.poll(min(seconds_left, _POLL_SECONDS))
                self._relay()
                if ready:
                    kind, payload = self._connection.recv()
                    if kind != "step":
                        return _result_of(kind, payload)
                    self.step, step_offset = payload
        except (EOFError, ConnectionError):
            message = _cause_of_death(process.wait(), self._log, step_offset)
            self._release(process)
            raise WorkerError("died", message) from None
        self.close()
        raise WorkerError("timeout", f"no answer within {timeout:g} s")

    def _release(self, ended: _Process) -> None:
        """Clean up after a child that has ended."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(ended.pid, signal.SIGKILL)  # End whatever the job started, too.
        self._process = None
        self._relay()
        self._connection.close()
        self._log.close()

    def close(self) -> None:
        """Kill the child, if there is one. The next call starts another."""
        process = self._process
        if process is not None:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(process.pid, signal.SIGKILL)
                process.wait()
            self._release(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Worker(_Supervisor):
    """A worker runs jobs in a fresh interpreter. A job is named `package.module:function`."""

    def __init__(
        self, *, verbose: bool = False, environment: Mapping[str, str] | None = None, python: str = sys.executable
    ) -> None:
        super().__init__(verbose)
        self._environment = dict(environment or {})
        self._python = python

    def _launch(self, child_end: Connection) -> _Process:
        search_path = os.pathsep.join(entry or "." for entry in sys.path)
        program = f"from opcarve.common.worker import serve_functions; serve_functions({os.getpid()})"
        return subprocess.Popen(
            [self._python, "-P", "-c", program],
            stdin=child_end.fileno(),
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": search_path, **self._environment},
            start_new_session=True,
        )


def serve_functions(parent: int) -> None:
    """Serve a `Worker`'s jobs. Its interpreter begins here, with the connection as its stdin."""
    connection = Connection(os.dup(_STDIN))
    _prepare_child(parent)
    _serve(connection, pkgutil.resolve_name)


@dataclass
class _ForkedProcess:
    """A child of `os.fork`, which is waited for as a `Popen` is."""

    pid: int

    def wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class ForkedWorker(_Supervisor):
    """A forked worker runs jobs in a copy of this process. A job is a method of the object that `service` makes.

    Unlike a fresh interpreter it has the model already, with its custom operators, its output types and the
    handlers that were registered by a call, none of which can be pickled. Whatever it changes stays in the copy.
    """

    def __init__(self, service: Callable[[Channel], object], *, verbose: bool = False) -> None:
        super().__init__(verbose)
        self._service = service

    def _launch(self, child_end: Connection) -> _Process:
        parent = os.getpid()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any thread, and torch keeps some.
            if child := os.fork():
                return _ForkedProcess(child)
        try:
            self._detach()
            _prepare_child(parent)
            _serve(child_end, partial(getattr, self._service(Channel(child_end))))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # The parent's exit handlers and buffers are not ours to run.

    def _detach(self) -> None:
        """Drop what the copy has inherited and a fresh interpreter would not have."""
        self._connection.close()
        os.setsid()
        os.dup2(self._log.fileno(), _STDOUT)
        os.dup2(self._log.fileno(), _STDERR)
        faulthandler.disable()
        if torch := sys.modules.get("torch"):  # CUDA does not survive a fork, and export would ask it for its seed.
            torch.cuda.is_available = torch.accelerator.is_available = lambda: False
        if not self._verbose:
            logging.disable(logging.CRITICAL)
            warnings.simplefilter("ignore")


def _prepare_child(parent: int) -> None:
    """Make this child one that reads nothing, leaves no core file, and ends when its parent does."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
    sys.stdout = sys.stderr = os.fdopen(_STDERR, "w", buffering=1, errors="backslashreplace", closefd=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    if sys.platform == "linux":  # `bench` pauses its workers, so wake this one to see that its parent has died.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))


def _die_with(parent: int) -> None:
    """Kill this process's group once the parent is gone, so that a job that hangs cannot outlive it."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection, find: Callable[[str], Callable[..., Any]]) -> None:
    """Answer the parent's requests for ever. `find` gives the function that a job names."""

    def run(request: bytes) -> Any:
        job, args = pickle.loads(request)
        return find(job)(*args)

    while True:
        connection.send(_run_job(partial(run, connection.recv_bytes())))
