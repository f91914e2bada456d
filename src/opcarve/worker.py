"""Runs jobs in a child process with a time limit, so that a vendor's abort or hang cannot take opcarve along."""

import ctypes
import faulthandler
import logging
import math
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, Literal, Self

from opcarve.errors import InputError, OpcarveError, first_line

_PR_SET_PDEATHSIG = 1


class WorkerError(OpcarveError):
    """A job raised, ended its process or ran out of time."""

    def __init__(self, kind: Literal["raised", "died", "timeout"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


def _cause_of_death(code: int, log: IO[bytes], since: int = 0) -> str:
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


class Worker:
    """A fresh interpreter that serves one job at a time, and starts anew after it dies.

    What a job prints goes to this process's stderr if `verbose`, and is dropped otherwise.
    """

    def __init__(self, *, verbose: bool = False, environment: Mapping[str, str] | None = None) -> None:
        self._verbose = verbose
        self._environment = dict(environment or {})
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process.
            search_path = os.pathsep.join(entry or "." for entry in sys.path)
            tied = threading.current_thread() is threading.main_thread()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from opcarve.worker import serve; serve(tied={tied})"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=2 if self._verbose else self._log,
                env={**os.environ, "PYTHONPATH": search_path, **self._environment},
                start_new_session=True,
            )
        return self._process

    def call(self, job: str, *args: Any, timeout: float | None = None) -> Any:
        """Run `package.module:function` on pickled arguments. An InputError in the job stays one here."""
        process = self.start()
        assert process.stdin and process.stdout
        try:
            pickle.dump((job, pickle.dumps(args)), process.stdin)
            process.stdin.flush()
            if not select.select([process.stdout], [], [], timeout)[0]:
                self.close()
                raise WorkerError("timeout", f"no answer within {timeout:g} s")
            outcome, value = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            message = _cause_of_death(process.wait(), self._log)
            self.close()
            raise WorkerError("died", message) from None
        return _value(outcome, value)

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(BrokenPipeError), process:
                self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(*, tied: bool) -> None:
    """The child's loop. It ends when the parent's pipe closes.

    A busy or stopped process cannot notice that, so Linux kills a `tied` one when the thread that started it ends.
    """
    if tied and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    while requests.peek(1):
        reply = _outcome(partial(_run, *pickle.load(requests)))
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


def _run(job: str, arguments: bytes) -> Any:
    module, _, function = job.partition(":")
    return getattr(import_module(module), function)(*pickle.loads(arguments))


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


class ForkedWorker:
    """A copy of this process that serves the methods of one object, and is copied anew after it dies.

    Unlike a fresh interpreter it has the model already, with its custom operators, its output types and the
    handlers that were registered by a call, none of which can be pickled. Whatever it changes stays in the copy.
    """

    def __init__(self, service: Callable[[Channel], object], *, verbose: bool = False) -> None:
        self._service = service
        self._verbose = verbose
        self._child: int | None = None
        self.step: str | None = None
        """The step that the latest job announced last."""

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process.
        self._relayed = 0
        self._connection, theirs = Pipe()
        parent = os.getpid()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any thread, and torch keeps some.
            child = os.fork()
        if child == 0:
            try:
                self._connection.close()
                self._detach(parent)
                self._serve(theirs)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)  # The parent's exit handlers and buffers are not ours to run.
        theirs.close()
        self._child = child

    def _detach(self, parent: int) -> None:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(self._log.fileno(), 1)
        os.dup2(self._log.fileno(), 2)
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if not self._verbose:
            logging.disable(logging.CRITICAL)
            warnings.simplefilter("ignore")
        threading.Thread(target=_die_with, args=(parent,), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        service = self._service(Channel(connection))
        while True:
            method, args = connection.recv()
            connection.send(_outcome(partial(getattr(service, method), *args)))

    def _relay(self) -> None:
        while self._verbose and (text := os.pread(self._log.fileno(), 1 << 16, self._relayed)):
            self._relayed += len(text)
            sys.stderr.write(text.decode(errors="replace"))

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        """Call a method of the service on pickled arguments. An InputError in it stays one here."""
        if self._child is None:
            self._start()
        assert self._child is not None
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self.step, since = None, os.fstat(self._log.fileno()).st_size
        try:
            self._connection.send((method, args))
            while (left := deadline - time.monotonic()) > 0:
                ready = self._connection.poll(min(left, 0.2))
                self._relay()
                if ready:
                    outcome, value = self._connection.recv()
                    if outcome != "step":
                        return _value(outcome, value)
                    self.step, since = value
        except (EOFError, ConnectionError):
            message = _cause_of_death(os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1]), self._log, since)
            self._release()
            raise WorkerError("died", message) from None
        self.close()
        raise WorkerError("timeout", f"no answer within {timeout:g} s")

    def _release(self) -> None:
        assert self._child is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child, signal.SIGKILL)  # Whatever the tool started.
        self._child = None
        self._relay()
        self._connection.close()
        self._log.close()

    def close(self) -> None:
        if self._child is not None:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._child, signal.SIGKILL)
                os.waitpid(self._child, 0)
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _die_with(parent: int) -> None:
    """A job that hangs must not outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
