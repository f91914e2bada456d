"""A lock that a forked child never inherits in the hands of a thread that it does not have."""

import itertools
import os
import threading
import time
import weakref
from contextlib import ExitStack

FORK_PATIENCE_SECONDS = 2.0

_numbers = itertools.count()
_living: "weakref.WeakValueDictionary[int, Turns]" = weakref.WeakValueDictionary()
_forking = threading.Lock()
_held_for_fork = ExitStack()


class Turns:
    """Threads take turns in a `with` block. So does a fork, for a while, so that the child gets what it guards whole.

    Of two that nest, the outer one should be made later.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The thread that forks may be inside already, in an observer.
        self._gate = threading.Lock()  # Locks are not fair: without it, a busy thread would keep a fork waiting.
        _living[next(_numbers)] = self

    def __enter__(self) -> None:
        if self._gate.locked():
            with self._gate:
                pass
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _hold_for_fork(self, deadline: float) -> None:
        _held_for_fork.enter_context(self._gate)
        if self._lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _held_for_fork.callback(self._lock.release)

    def _free_in_child(self) -> None:
        self._gate = threading.Lock()
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _newest_first() -> list[Turns]:
    return [turns for reference in reversed(_living.valuerefs()) if (turns := reference())]


def _before_fork() -> None:
    _held_for_fork.enter_context(_forking)
    deadline = time.monotonic() + FORK_PATIENCE_SECONDS
    for turns in _newest_first():
        turns._hold_for_fork(deadline)


def _after_fork_in_parent() -> None:
    _held_for_fork.pop_all().close()


def _after_fork_in_child() -> None:
    _held_for_fork.close()
    for turns in _newest_first():
        turns._free_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
