"""These steps make life hard for the process that takes them, before it runs a command."""

import ctypes
import os
import re
import resource
import signal
import threading
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from opcarve.common.files import write_text
from opcarve.common.worker import Worker
from processes import print_to

_CAPABILITIES_VERSION = 0x20080522
_FIRST_COLOUR = 30
_STYLE = re.compile(r"\x1b\[([\d;]*)m")


def full_disk():
    """Limit files to a size that no output fits in, and that the captured messages still do."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (800, 800))


def no_privileges():
    """Drop all capabilities, with which root would write into a read-only folder."""
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()) == 0


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    print_to(writer)


def full_stdout():
    print_to(os.open("/dev/full", os.O_WRONLY))


def stop_a_worker(marker):
    """Stop a worker, as `bench` does between a runtime's turns, write its ID to `marker`, and wait."""
    with Worker() as worker:
        process_id = worker.call("os:getpid")
        os.kill(process_id, signal.SIGSTOP)
        write_text(marker, str(process_id))
        signal.pause()


def has_ended(process_id):
    """Return whether the process is gone, or is a zombie."""
    with suppress(OSError):
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True


def _attach(device):
    print_to(os.open(device, os.O_WRONLY | os.O_NOCTTY))


class Terminal:
    """This is a pseudo-terminal. `attach` is the step that makes it a process's stdout."""

    def __enter__(self):
        self._screen, self._device = os.openpty()
        self.attach = partial(_attach, os.ttyname(self._device))
        self._shown = bytearray()
        self._reader = threading.Thread(target=self._drain, daemon=True)
        self._reader.start()
        return self

    def _drain(self):
        with suppress(OSError):
            while data := os.read(self._screen, 4096):
                self._shown += data

    def read(self):
        """Return all that was printed, once the process has ended."""
        os.close(self._device)
        self._reader.join()
        return self._shown.decode()

    def __exit__(self, *_):
        os.close(self._screen)


def colours(text):
    """Return the codes in the text that set a colour. Lower ones set bold and the like."""
    return [code for style in _STYLE.findall(text) for code in style.split(";") if int(code or 0) >= _FIRST_COLOUR]


def letters(text):
    """Count a text's letters, which are the same wherever its lines break."""
    return Counter(filter(str.isalpha, _STYLE.sub("", text)))
