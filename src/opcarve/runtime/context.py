"""One open context of a build's library."""

import ctypes
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opcarve.errors import InputError
from opcarve.runtime.library import open_library
from opcarve.runtime.turns import Turns


class Context:
    """The C context serves one thread at a time, so whoever uses `handle` holds `lock`.

    A copy or a pickle opens the build's files again, and takes the state along.
    """

    def __init__(self, functions: Mapping[str, Any], weights: Path, threads: int, highest_level: int) -> None:
        self.functions = functions
        """The C API, by name without the prefix."""
        self.lock = Turns()
        self.handle = ctypes.c_void_p()
        self._opened_with = weights.absolute(), threads, highest_level
        if status := functions["open_at_level"](
            ctypes.byref(self.handle), os.fsencode(weights), threads, highest_level
        ):
            raise InputError(f"cannot open {weights}: {functions['status_text'](status).decode()}")
        self._finalizer = weakref.finalize(self, functions["close"], self.handle)
        self._finalizer.atexit = False  # A daemon thread may still be inside a run.
        self.level: int = functions["cpu_level"](self.handle)

    def _open_handle(self) -> ctypes.c_void_p:
        if not self.handle:
            raise InputError("the model has been closed; load it again")
        return self.handle

    def call(self, function: str, *arguments: Any) -> None:
        """Call a function of the C API on this context, and raise what it refuses."""
        if self.functions[function](self._open_handle(), *arguments):
            raise InputError(self.functions["last_error"](self.handle).decode(errors="replace"))

    def observe(self, observer: Any) -> None:
        with self.lock:
            self.call("observe", observer, None)
            self._observer = observer  # C holds only its address.

    def use_threads_of(self, other: "Context") -> None:
        """`other` must stay open until this returns. Its threads then last as long as either."""
        with self.lock:
            self.call("use_thread_pool", other.functions["thread_pool"](other._open_handle()))

    def close(self) -> None:
        with self.lock:
            self._finalizer()
            self.handle = ctypes.c_void_p()

    def _state(self) -> memoryview:
        if "state_buffer" not in self.functions:
            folder = self._opened_with[0].parent
            raise InputError(f"the build in {folder} is too old to be copied or pickled; build it again")
        size = ctypes.c_size_t()
        address = self.functions["state_buffer"](self._open_handle(), ctypes.byref(size))
        return memoryview((ctypes.c_char * size.value).from_address(address)).cast("B")

    def __reduce__(self) -> tuple[Any, ...]:
        with self.lock:
            return _reopened, (self.functions["identity"](), bytes(self._state()), *self._opened_with)


def _reopened(identity: bytes, state: bytes, weights: Path, threads: int, highest_level: int) -> Context:
    functions = open_library(weights.parent, weights.stem) if weights.exists() else None
    if functions is None or functions["identity"]() != identity:
        raise InputError(
            f"{weights.parent} no longer holds the build that was loaded, which a copy of the network needs; "
            "put it back, or load the build again"
        )
    context = Context(functions, weights, threads, highest_level)
    context._state()[:] = state
    return context
