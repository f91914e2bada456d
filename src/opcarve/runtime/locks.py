"""A lock that neither an interrupt nor a fork can leave held.

Python runs a signal's handler, and so raises KeyboardInterrupt, when a Python function starts, when a loop repeats and
when a call into C returns. So a lock is released by a direct call into C, and whatever takes it undoes that itself if
the interrupt comes as it returns.
"""

import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator

FORK_PATIENCE_SECONDS = 2.0
_STAND_BACK_SECONDS = 1e-3

_serial_numbers = itertools.count()
_living: "weakref.WeakValueDictionary[int, ForkSafeLock]" = weakref.WeakValueDictionary()
_forking_thread = threading.local()


class ForkSafeLock:
    """A reentrant lock for the `with` statement. A fork waits for it, so that the child gets what it guards whole.

    Of two that nest, the outer one should be made later. A loop belongs in a function that the block calls: on
    Python 3.13, an interrupt at a loop's jump can skip the exit of the `with` around it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting_forks = 0
        _living[next(_serial_numbers)] = self

    def __enter__(self) -> None:
        # Locks are not fair, so a busy thread would keep a fork waiting if it did not stand back.
        while self._waiting_forks and not self._lock._is_owned():  # type: ignore[attr-defined]
            time.sleep(_STAND_BACK_SECONDS)
        try:
            self._lock.acquire()
        except BaseException:
            try:  # noqa: SIM105 - `suppress` is written in Python.
                self._lock.release()
            except RuntimeError:  # The interrupt came while it waited.
                pass
            raise

    @property
    def __exit__(self) -> Callable[..., None]:
        """The statement looks this up before it enters, and so leaves through the lock's own method, in C."""
        return self._lock.__exit__

    def _held_for_fork(self, deadline: float) -> Iterator[None]:
        """Hold the lock, if it comes free before the deadline, from the first `next` until the generator is dropped."""
        patience = max(deadline - time.monotonic(), 0)
        try:
            self._waiting_forks += 1
            try:
                self._lock.acquire(timeout=patience)
            finally:
                self._waiting_forks -= 1
            yield
        finally:
            try:  # noqa: SIM105 - `suppress` is written in Python.
                self._lock.release()
            except RuntimeError:  # It did not come free.
                pass

    def _free_in_child(self) -> None:
        self._waiting_forks = 0
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _newest_first() -> list[ForkSafeLock]:
    return [lock for reference in reversed(_living.valuerefs()) if (lock := reference())]


def _hold_all() -> None:
    deadline = time.monotonic() + FORK_PATIENCE_SECONDS
    _forking_thread.holds = []
    for lock in _newest_first():
        _forking_thread.holds.append(lock._held_for_fork(deadline))
        next(_forking_thread.holds[-1])


def _free_all_in_child() -> None:
    for lock in _newest_first():
        lock._free_in_child()


if hasattr(os, "register_at_fork"):
    _release_all = functools.partial(
        setattr, _forking_thread, "holds", None
    )  # Unlike a `def`, it cannot be interrupted.
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)
    os.register_at_fork(after_in_child=_free_all_in_child)
