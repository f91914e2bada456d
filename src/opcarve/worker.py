"""Runs jobs in a child process with a time limit, so that a vendor's abort or hang cannot take opcarve along."""

import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, Literal, Self

from opcarve.errors import InputError, OpcarveError, first_line


class WorkerError(OpcarveError):
    """A job raised, ended its process or ran out of time."""

    def __init__(self, kind: Literal["raised", "died", "timeout"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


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
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", "from opcarve.worker import serve; serve()"],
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
            message = self._cause_of_death(process.wait())
            self.close()
            raise WorkerError("died", message) from None
        if outcome == "input":
            raise InputError(value)
        if outcome == "raised":
            raise WorkerError("raised", value)
        return pickle.loads(value)

    def _cause_of_death(self, code: int) -> str:
        cause = (
            f"the process was ended by {signal.Signals(-code).name}" if code < 0 else f"the process exited with {code}"
        )
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        last_words = self._log.read().decode(errors="replace").strip().splitlines()
        return f"{cause}: {last_words[-1][:300]}" if last_words else cause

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


def serve() -> None:
    """The child's loop. It ends when the parent's pipe closes."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    while requests.peek(1):
        job, arguments = pickle.load(requests)
        reply: tuple[str, bytes | str]
        try:
            module, _, function = job.partition(":")
            reply = "value", pickle.dumps(getattr(import_module(module), function)(*pickle.loads(arguments)))
        except InputError as error:
            reply = "input", str(error)
        except Exception as error:
            traceback.print_exc()
            reply = "raised", first_line(error)
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()
