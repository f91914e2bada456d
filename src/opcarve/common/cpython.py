"""This module spares tracing two costs of CPython's own, which come of deep stacks and many long-lived objects."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NEVER = 2**31 - 1
_LARGE_FRAME_SLOTS = 2**16
"""A frame of this many slots is just over 512 KiB, so it gets a chunk of 1 MiB."""


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Collect only the young generations within the block.

    A full collection visits all of torch and transformers, and one would start whenever the heap has grown by a
    quarter. Cycles that die young, as those around temporary tensors do, are still freed.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # Of blocks that overlap, in whatever threads, the first to begin restores it.
            gc.set_threshold(young, middle, old)


def in_one_stack_chunk(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Give a function room for all the frames of the calls that it makes.

    CPython keeps frames in chunks of 16 KiB. It maps a chunk whenever a call overflows the last, and unmaps it on the
    return, which in tracing happens many times for each operator. A large frame gets a chunk with half of it to spare.
    """

    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_LARGE_FRAME_SLOTS)
    return wraps(function)(call)
