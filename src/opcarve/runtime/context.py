"""One open context of a build's library."""

import ctypes
import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opcarve.errors import InputError


class Context:
    """The C context serves one thread at a time, so whoever uses `handle` holds `lock`."""

    def __init__(self, functions: Mapping[str, Any], weights: Path, threads: int, highest_level: int) -> None:
        self.functions = functions
        """The C API, by name without the prefix."""
        self.lock = threading.Lock()
        self.handle = ctypes.c_void_p()
        if status := functions["open_at_level"](
            ctypes.byref(self.handle), os.fsencode(weights), threads, highest_level
        ):
            raise InputError(f"cannot open {weights}: {functions['status_text'](status).decode()}")
        self._finalizer = weakref.finalize(self, functions["close"], self.handle)
        self._finalizer.atexit = False  # A daemon thread may still be inside a run.

    def call(self, function: str, *arguments: Any) -> None:
        """Call a function of the C API on this context, and raise what it refuses."""
        if not self.handle:
            raise InputError("the model has been closed; load it again")
        if self.functions[function](self.handle, *arguments):
            raise InputError(self.functions["last_error"](self.handle).decode(errors="replace"))

    def observe(self, observer: Any) -> None:
        with self.lock:
            self.call("observe", observer, None)
            self._observer = observer  # C holds only its address.

    def close(self) -> None:
        with self.lock:
            self._finalizer()
            self.handle = ctypes.c_void_p()
