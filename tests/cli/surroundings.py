"""Steps that make life hard for the process that takes them."""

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
_STYLE = re.compile(r"\x1b\[([\d;]*)m")


def full_disk():
    """Any file stops growing before it is of use, and the captured messages still fit."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (800, 800))


def no_privileges():
    """Or root would write into a read-only folder."""
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()) == 0


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    print_to(writer)


def full_stdout():
    print_to(os.open("/dev/full", os.O_WRONLY))


def stop_a_worker(marker):
    """As `bench` does between a runtime's turns."""
    with Worker() as worker:
        process_id = worker.call("os:getpid")
        os.kill(process_id, signal.SIGSTOP)
        write_text(marker, str(process_id))
        signal.pause()


def has_ended(process_id):
    with suppress(OSError):
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return True


def _attach(device):
    print_to(os.open(device, os.O_WRONLY | os.O_NOCTTY))


class Terminal:
    """A pseudo-terminal. `attach` is the step that makes it a process's stdout."""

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
        os.close(self._device)
        self._reader.join()
        return self._shown.decode()

    def __exit__(self, *_):
        os.close(self._screen)


def colours(text):
    return [code for style in _STYLE.findall(text) for code in style.split(";") if int(code or 0) >= 30]


def letters(text):
    """What a text says, wherever its lines break."""
    return Counter(filter(str.isalpha, _STYLE.sub("", text)))
