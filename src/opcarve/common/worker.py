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


class WorkerError(OpcarveError):
    """A job raised, ended its process or ran out of time."""

    def __init__(self, kind: Literal["raised", "died", "timeout"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


def _cause_of_death(code: int, log: IO[bytes], since: int) -> str:
    cause = f"the process was ended by {signal.Signals(-code).name}" if code < 0 else f"the process exited with {code}"
    start = max(since, os.fstat(log.fileno()).st_size - 2000)
    last_words = os.pread(log.fileno(), 2000, start).decode(errors="replace").strip().splitlines()
    return f"{cause}: {last_words[-1][:300]}" if last_words else cause


def _outcome(job: Callable[[], Any]) -> tuple[str, bytes | str]:
    try:
        return "value", pickle.dumps(job())
    except InputError as error:
        return "input", str(error)
    except Exception as error:
        traceback.print_exc()
        return "raised", first_line(error)


def _value(outcome: str, value: Any) -> Any:
    if outcome == "input":
        raise InputError(value)
    if outcome == "raised":
        raise WorkerError("raised", value)
    return pickle.loads(value)


class Channel:
    """What a forked job can tell its parent, and learn of its own output, before it returns."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._mark = 0

    def announce(self, step: str) -> None:
        """Name the step that begins now, so that the parent knows where an abort or a hang happened."""
        self._mark = os.fstat(2).st_size
        self._connection.send(("step", (step, self._mark)))

    def printed(self) -> str:
        """What this process has printed during the step, native code included."""
        return os.pread(2, 1 << 20, self._mark).decode(errors="replace")


class _Process(Protocol):
    pid: int

    def wait(self) -> int: ...


class _Supervisor(ABC):
    """Gives a child process one job at a time, and starts another after it dies.

    What a job prints goes to this process's stderr if `verbose`, and is dropped otherwise.
    """

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._process: _Process | None = None
        self.step: str | None = None
        """The step that the latest job announced last."""

    @abstractmethod
    def _launch(self, theirs: Connection) -> _Process:
        """Start a child that leads a session of its own, prints to `_log`, and calls `_serve` with this connection."""

    def start(self) -> _Process:
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process.
            self._relayed = 0
            self._connection, theirs = Pipe()
            with theirs:
                self._process = self._launch(theirs)
        return self._process

    def _relay(self) -> None:
        while self._verbose and (text := os.pread(self._log.fileno(), 1 << 16, self._relayed)):
            self._relayed += len(text)
            sys.stderr.write(text.decode(errors="replace"))

    def call(self, job: str, *args: Any, timeout: float | None = None) -> Any:
        """Run a job on pickled arguments. An InputError in the job stays one here."""
        process = self.start()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self.step, since = None, os.fstat(self._log.fileno()).st_size
        try:
            self._connection.send((job, args))
            while (left := deadline - time.monotonic()) > 0:
                ready = self._connection.poll(min(left, 0.2))
                self._relay()
                if ready:
                    outcome, value = self._connection.recv()
                    if outcome != "step":
                        return _value(outcome, value)
                    self.step, since = value
        except (EOFError, ConnectionError):
            message = _cause_of_death(process.wait(), self._log, since)
            self._release(process)
            raise WorkerError("died", message) from None
        self.close()
        raise WorkerError("timeout", f"no answer within {timeout:g} s")

    def _release(self, ended: _Process) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(ended.pid, signal.SIGKILL)  # Whatever the job started.
        self._process = None
        self._relay()
        self._connection.close()
        self._log.close()

    def close(self) -> None:
        if (process := self._process) is not None:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(process.pid, signal.SIGKILL)
                process.wait()
            self._release(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Worker(_Supervisor):
    """A fresh interpreter. A job is named `package.module:function`."""

    def __init__(
        self, *, verbose: bool = False, environment: Mapping[str, str] | None = None, python: str = sys.executable
    ) -> None:
        super().__init__(verbose)
        self._environment, self._python = dict(environment or {}), python

    def _launch(self, theirs: Connection) -> _Process:
        search_path = os.pathsep.join(entry or "." for entry in sys.path)
        return subprocess.Popen(
            [
                self._python,
                "-P",
                "-c",
                f"from opcarve.common.worker import serve_functions; serve_functions({os.getpid()})",
            ],
            stdin=theirs.fileno(),
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": search_path, **self._environment},
            start_new_session=True,
        )


def serve_functions(parent: int) -> None:
    """Where a `Worker`'s interpreter begins. Its connection comes as stdin."""
    connection = Connection(os.dup(0))
    _settle(parent)
    _serve(connection, pkgutil.resolve_name)


@dataclass
class _Copy:
    pid: int

    def wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class ForkedWorker(_Supervisor):
    """A copy of this process. A job is a method of the object that `service` makes there.

    Unlike a fresh interpreter it has the model already, with its custom operators, its output types and the
    handlers that were registered by a call, none of which can be pickled. Whatever it changes stays in the copy.
    """

    def __init__(self, service: Callable[[Channel], object], *, verbose: bool = False) -> None:
        super().__init__(verbose)
        self._service = service

    def _launch(self, theirs: Connection) -> _Process:
        parent = os.getpid()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any thread, and torch keeps some.
            if child := os.fork():
                return _Copy(child)
        try:
            self._detach()
            _settle(parent)
            _serve(theirs, partial(getattr, self._service(Channel(theirs))))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # The parent's exit handlers and buffers are not ours to run.

    def _detach(self) -> None:
        """Drop what the copy has inherited and a fresh interpreter would not have."""
        self._connection.close()
        os.setsid()
        os.dup2(self._log.fileno(), 1)
        os.dup2(self._log.fileno(), 2)
        faulthandler.disable()
        if torch := sys.modules.get("torch"):  # CUDA does not survive a fork, and export would ask it for its seed.
            torch.cuda.is_available = torch.accelerator.is_available = lambda: False
        if not self._verbose:
            logging.disable(logging.CRITICAL)
            warnings.simplefilter("ignore")


def _settle(parent: int) -> None:
    """Make this child one that reads nothing, leaves no core file, and ends when its parent does."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    if sys.platform == "linux":  # `bench` stops its workers between turns, and a stopped one would notice nothing.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))


def _die_with(parent: int) -> None:
    """A job that hangs must not outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection, find: Callable[[str], Callable[..., Any]]) -> None:
    """The child's loop. `find` gives the function that a job names."""

    def run(request: bytes) -> Any:
        job, args = pickle.loads(request)
        return find(job)(*args)

    while True:
        connection.send(_outcome(partial(run, connection.recv_bytes())))
