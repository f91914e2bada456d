"""A lock that neither an interrupt nor a fork can leave held.

Python runs a signal's handler, and so raises KeyboardInterrupt, when a Python function starts, when a loop repeats and
when a call into C returns. So a lock is released by a direct call into C, and the code that acquires it releases it
again if the interrupt arrives just as `acquire` returns.
"""

import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

FORK_TIMEOUT_SECONDS = 2.0
"""How long a fork waits for all the locks together before it goes on without them."""
_BACK_OFF_SECONDS = 1e-3

_serial_numbers = itertools.count()
_live_locks: "weakref.WeakValueDictionary[int, ForkSafeLock]" = weakref.WeakValueDictionary()
_forking_thread = threading.local()


class LockBusyError(Exception):
    """Another thread holds the lock, or a thread or a fork is waiting for it."""


class _IfFree:
    """A `with` statement on this takes a lock only if it is free, and is otherwise refused with LockBusyError."""

    def __init__(self, lock: "threading.RLock", is_wanted: bool) -> None:
        self._lock = lock
        self._is_wanted = is_wanted

    def __enter__(self) -> None:
        try:
            if self._is_wanted or not self._lock.acquire(blocking=False):
                raise LockBusyError
        except LockBusyError:
            raise
        except BaseException:
            try:  # noqa: SIM105 - `suppress` is Python code, which an interrupt could stop.
                self._lock.release()
            except RuntimeError:  # It was not free.
                pass
            raise

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._lock.__exit__


class ForkSafeLock:
    """A reentrant lock for the `with` statement. A fork waits for it, so the child inherits no half-done update.

    A fork takes the newest lock first, so of two locks that nest, create the outer one later. Put any loop in a
    function that the block calls: on Python 3.13, an interrupt at a loop's jump can skip the exit of its `with`.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting_forks = 0
        self._waiting_threads: set[int] = set()
        _live_locks[next(_serial_numbers)] = self

    def __enter__(self) -> None:
        # Locks are not fair, so a busy thread would keep a fork waiting if it did not back off.
        while self._waiting_forks and not self._lock._is_owned():  # type: ignore[attr-defined]
            time.sleep(_BACK_OFF_SECONDS)
        try:
            if not self._lock.acquire(False):
                self._wait()
        except BaseException:
            try:  # noqa: SIM105 - `suppress` is Python code, which an interrupt could stop.
                self._lock.release()
            except RuntimeError:  # The interrupt came while it waited.
                pass
            raise

    def _wait(self) -> None:
        thread = threading.get_ident()
        try:
            self._waiting_threads.add(thread)
            self._lock.acquire()
        finally:
            self._waiting_threads.discard(thread)

    @property
    def __exit__(self) -> Callable[..., None]:
        """The inner lock's own `__exit__`. `with` looks it up before entering, so leaving runs no Python code."""
        return self._lock.__exit__

    def if_free(self) -> _IfFree:
        """Return what takes the lock in a `with` statement without waiting, or else raises LockBusyError.

        It gives way to any that wait, so a thread that takes the lock again and again does not starve them.
        """
        is_wanted = self._waiting_forks > 0 or bool(self._waiting_threads - {threading.get_ident()})
        return _IfFree(self._lock, is_wanted and not self._lock._is_owned())  # type: ignore[attr-defined]

    def is_busy(self) -> bool:
        """Return whether `if_free` would be refused just now."""
        try:
            with self.if_free():
                return False
        except LockBusyError:
            return True

    def _held_for_fork(self, deadline: float) -> Iterator[None]:
        """Hold the lock, if it comes free before the deadline, from the first `next` until the generator is dropped."""
        timeout = max(deadline - time.monotonic(), 0)
        try:
            self._waiting_forks += 1
            try:
                self._lock.acquire(timeout=timeout)
            finally:
                self._waiting_forks -= 1
            yield
        finally:
            try:  # noqa: SIM105 - `suppress` is Python code, which an interrupt could stop.
                self._lock.release()
            except RuntimeError:  # It did not come free.
                pass

    def _free_in_child(self) -> None:
        """Replace the lock if its holder is a thread that the fork left behind."""
        self._waiting_forks = 0
        self._waiting_threads.clear()
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _newest_first() -> list[ForkSafeLock]:
    locks = [reference() for reference in reversed(_live_locks.valuerefs())]
    return [lock for lock in locks if lock is not None]


def _hold_all() -> None:
    """Take every lock before a fork. Dropping the thread's `holds` releases them."""
    deadline = time.monotonic() + FORK_TIMEOUT_SECONDS
    _forking_thread.holds = []
    for lock in _newest_first():
        # A local variable would live on in an interrupt's traceback, and keep the lock held.
        _forking_thread.holds.append(lock._held_for_fork(deadline))
        next(_forking_thread.holds[-1])


def _free_all_in_child() -> None:
    for lock in _newest_first():
        lock._free_in_child()


if hasattr(os, "register_at_fork"):
    # Unlike a `def`, this runs no Python code, so it cannot be interrupted.
    _release_all = functools.partial(setattr, _forking_thread, "holds", None)
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)
    os.register_at_fork(after_in_child=_free_all_in_child)
