"""A context: the C handle of one open build, with its lock, its lifetime and its copies."""

import ctypes
import os
import weakref
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import old_libraries
from .library import Functions, open_library
from .locks import ForkSafeLock


@dataclass(frozen=True, kw_only=True)
class OpenOptions:
    """The options that a context and its copies are opened with, in the order of `_reopened`'s parameters."""

    weights: Path
    threads: int
    max_isa_level: int
    check_weights: bool


def _close_handle(close: Callable[[int | None], None], handle: ctypes.c_void_p) -> None:
    """Clear the handle before closing it, so that no interrupt can leave it pointing to freed memory."""
    address, handle.value = handle.value, None
    close(address)


class Context:
    """A context owns one C handle, which serves one thread at a time: hold `lock` to use `call`.

    A copy or a pickle opens the build's files again, and takes the model's state along.
    """

    def __init__(self, functions: Functions, options: OpenOptions) -> None:
        self.functions = functions
        self.lock = ForkSafeLock()
        self.handle = ctypes.c_void_p()
        self.running_in: int | None = None
        """The id of the process in which the lock's holder is running an entry, or None between runs."""
        self._options = options
        self._observers: list[Any] = []
        """C holds only an observer's address, so every observer that it might still call is kept alive here."""
        finalizer = weakref.finalize(self, _close_handle, functions["close"], self.handle)
        finalizer.atexit = False  # A daemon thread may still be inside a run.
        if status := self._open():
            self.close()
            raise InputError(f"cannot open {options.weights}: {functions['status_text'](status).decode()}")
        self.isa_level: int = functions["cpu_level"](self.handle)
        """The C API's number for the ISA level whose kernels were chosen."""

    def _open(self) -> int:
        """Open the C context, and return the C API's status."""
        functions, options = self.functions, self._options
        arguments = ctypes.byref(self.handle), os.fsencode(options.weights), options.threads, options.max_isa_level
        if old_libraries.opens_without_checking(functions):
            status: int = functions["open_at_level"](*arguments)
            if status or not options.check_weights:
                return status
            return old_libraries.check_weights_for(functions, options.weights)
        opener = "open_at_level" if options.check_weights else "open_unchecked"
        return int(functions[opener](*arguments))

    def _live_handle(self) -> ctypes.c_void_p:
        if not self.handle:
            raise InputError("the model has been closed; load it again")
        return self.handle

    def call(self, function: str, *arguments: Any) -> None:
        """Call a function of the C API on this context, and raise its error message if it fails."""
        if self.functions[function](self._live_handle(), *arguments):
            raise InputError(self.functions["last_error"](self._live_handle()).decode(errors="replace"))

    def refuse_reentry(self, process: int) -> None:
        """Raise InputError if the lock's holder, in the process with this id, is in the middle of a run."""
        if self.running_in == process:
            raise InputError(
                "the network was called from a signal handler or an observer during its own run; "
                "load the build once more for such calls"
            )

    def observe(self, observer: Any) -> None:
        """Have the library call this ctypes callback after each step, or nothing if it is None."""
        with self.lock:
            self._observers.append(observer)
            self.call("observe", observer, None)
            del self._observers[:-1]

    def use_threads_of(self, owner: "Context") -> None:
        """Share the thread pool of `owner`, which must be open during this call. The pool lasts until both close."""
        with self.lock:
            self.call("use_thread_pool", owner.functions["thread_pool"](owner._live_handle()))

    def close(self) -> None:
        """Free the C context. Closing it again does nothing."""
        with self.lock:
            if self.running_in == os.getpid():
                # A signal handler or an observer calls this under a run that is using the memory, so the finalizer,
                # which has the old handle, frees it.
                self.handle = ctypes.c_void_p()
            _close_handle(self.functions["close"], self.handle)

    def _state(self) -> memoryview:
        """Return a writable view of the bytes that hold the model's state."""
        if "state_buffer" not in self.functions:
            folder = self._options.weights.parent
            raise InputError(f"the build in {folder} is too old to be copied or pickled; build it again")
        size = ctypes.c_size_t()
        address = self.functions["state_buffer"](self._live_handle(), ctypes.byref(size))
        return memoryview((ctypes.c_char * size.value).from_address(address)).cast("B")

    def _build_identity(self) -> bytes:
        """Return what identifies the library and its weights together. An old library's identity covers both."""
        identity: bytes = self.functions["identity"]()
        if "weights_checksum" not in self.functions:
            return identity
        return b"%s %08x" % (identity, self.functions["weights_checksum"](self._live_handle()))

    def __reduce__(self) -> tuple[Any, ...]:
        with self.lock:
            arguments = self._build_identity(), bytes(self._state()), *astuple(self._options)
        return _reopened, arguments


def _reopened(
    identity: bytes, state: bytes, weights: Path, threads: int, max_isa_level: int, check_weights: bool = True
) -> Context:
    """Open a copy of a context, in the given state.

    Users' pickles name this function and hold its arguments, so it keeps its name, and a new parameter needs a default.
    """
    functions = open_library(weights.parent, weights.stem) if weights.exists() else None
    options = OpenOptions(weights=weights, threads=threads, max_isa_level=max_isa_level, check_weights=check_weights)
    if functions is not None and identity.startswith(functions["identity"]()):
        context = Context(functions, options)
        if context._build_identity() == identity:
            context._state()[:] = state
            return context
        context.close()
    raise InputError(
        f"{weights.parent} no longer holds the build that was loaded, which a copy of the network needs; "
        "put it back, or load the build again"
    )
