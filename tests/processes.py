"""Real processes that start at once, as copies of one that has imported torch."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

TIME_LIMIT = 600

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preloaded"])


def _start_server():
    """The server is not given this process's search path, and says nothing if it cannot find what it preloads."""
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()


def print_to(descriptor):
    os.dup2(descriptor, 1)
    sys.stdout = os.fdopen(1, "w", closefd=False)


def _enter(steps, folder, environment, outputs):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    stdout, stderr = (os.open(path, os.O_WRONLY | os.O_APPEND) for path in outputs)
    print_to(stdout)
    os.dup2(stderr, 2)
    for step in steps:
        step()


class Process:
    """Calls each of `steps` in a process that leads a group of its own, as a shell's job does."""

    def __init__(self, *steps, cwd=".", **environment):
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for path in self._outputs:
            path.touch()
        arguments = steps, Path(cwd).absolute(), {**os.environ, **environment}, self._outputs
        _start_server()
        self._process = _CONTEXT.Process(target=_enter, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def running(self):
        return self._process.is_alive()

    def wait(self):
        self._process.join(TIME_LIMIT)
        if self.running():
            self._process.kill()
            self._process.join()
        with self._folder:
            texts = [path.read_text(errors="replace") for path in self._outputs]
        return subprocess.CompletedProcess(self.pid, self._process.exitcode, *texts)


def opcarve(*arguments):
    """The command, as a step."""
    from opcarve.cli.app import main

    sys.argv = ["opcarve", *map(str, arguments)]
    main()
