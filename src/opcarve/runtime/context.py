"""One open context of a build's library."""

import ctypes
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from opcarve.errors import InputError
from opcarve.runtime.library import open_library
from opcarve.runtime.locks import ForkSafeLock
from opcarve.runtime.old_libraries import weights_match_checksum

_WEIGHTS_DAMAGED = 3
"""Of the C API's statuses."""


@dataclass(frozen=True, kw_only=True)
class OpenOptions:
    """What a context is opened with, and its copies too."""

    weights: Path
    threads: int
    highest_level: int
    check_weights: bool


def _close(close: Callable[[int | None], None], handle: ctypes.c_void_p) -> None:
    """The handle is cleared first, so that no interrupt can leave it pointing to freed memory."""
    address, handle.value = handle.value, None
    close(address)


class Context:
    """The C context serves one thread at a time, so whoever uses `handle` holds `lock`.

    A copy or a pickle opens the build's files again, and takes the state along.
    """

    def __init__(self, functions: Mapping[str, Any], options: OpenOptions) -> None:
        self.functions = functions
        """The C API, by name without the prefix."""
        self.lock = ForkSafeLock()
        self.handle = ctypes.c_void_p()
        self.running_in: int | None = None
        """The process in which the holder of the lock is inside an entry."""
        self._options = options
        self._observers: list[Any] = []
        """C holds only an observer's address, so any that it may have is kept alive here."""
        finalizer = weakref.finalize(self, _close, functions["close"], self.handle)
        finalizer.atexit = False  # A daemon thread may still be inside a run.
        if status := self._open():
            self.close()
            raise InputError(f"cannot open {options.weights}: {functions['status_text'](status).decode()}")
        self.level: int = functions["cpu_level"](self.handle)

    def _open(self) -> int:
        """Open the C context, and return the status."""
        functions, options = self.functions, self._options
        arguments = ctypes.byref(self.handle), os.fsencode(options.weights), options.threads, options.highest_level
        if "open_unchecked" in functions:
            return int(functions["open_at_level" if options.check_weights else "open_unchecked"](*arguments))
        status: int = functions["open_at_level"](*arguments)
        has_checksum = "verify_weights" in functions  # The first release's weights have none.
        if not status and options.check_weights and has_checksum and not weights_match_checksum(options.weights):
            return _WEIGHTS_DAMAGED
        return status

    def _open_handle(self) -> ctypes.c_void_p:
        if not self.handle:
            raise InputError("the model has been closed; load it again")
        return self.handle

    def call(self, function: str, *arguments: Any) -> None:
        """Call a function of the C API on this context, and raise what it refuses."""
        if self.functions[function](self._open_handle(), *arguments):
            raise InputError(self.functions["last_error"](self._open_handle()).decode(errors="replace"))

    def observe(self, observer: Any) -> None:
        with self.lock:
            self._observers.append(observer)
            self.call("observe", observer, None)
            del self._observers[:-1]

    def use_threads_of(self, other: "Context") -> None:
        """`other` must stay open until this returns. Its threads then last as long as either."""
        with self.lock:
            self.call("use_thread_pool", other.functions["thread_pool"](other._open_handle()))

    def close(self) -> None:
        with self.lock:
            _close(self.functions["close"], self.handle)

    def _state(self) -> memoryview:
        if "state_buffer" not in self.functions:
            folder = self._options.weights.parent
            raise InputError(f"the build in {folder} is too old to be copied or pickled; build it again")
        size = ctypes.c_size_t()
        address = self.functions["state_buffer"](self._open_handle(), ctypes.byref(size))
        return memoryview((ctypes.c_char * size.value).from_address(address)).cast("B")

    def __reduce__(self) -> tuple[Any, ...]:
        with self.lock:
            arguments = self.functions["identity"](), bytes(self._state()), *astuple(self._options)
        return _reopened, arguments


def _reopened(
    identity: bytes, state: bytes, weights: Path, threads: int, highest_level: int, check_weights: bool = True
) -> Context:
    """Pickles name this function and hold its arguments, so a new one needs a default."""
    functions = open_library(weights.parent, weights.stem) if weights.exists() else None
    if functions is None or functions["identity"]() != identity:
        raise InputError(
            f"{weights.parent} no longer holds the build that was loaded, which a copy of the network needs; "
            "put it back, or load the build again"
        )
    options = OpenOptions(weights=weights, threads=threads, highest_level=highest_level, check_weights=check_weights)
    context = Context(functions, options)
    context._state()[:] = state
    return context
