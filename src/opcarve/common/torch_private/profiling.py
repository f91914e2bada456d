"""This module lists the operators that a block calls, even those inside kernels, which a dispatch mode misses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._C._profiler import _ExperimentalConfig


@contextmanager
def called_operators() -> Iterator[set[tuple[str, str]]]:
    """Yield a set that, once the block ends well, holds pairs of an operator and the outermost one around it."""
    # Kineto otherwise announces each start and stop on stderr. It reads this once, when it first starts.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    pairs: set[tuple[str, str]] = set()
    with torch.autograd.profiler.profile(experimental_config=_ExperimentalConfig(capture_overload_names=True)) as run:
        yield pairs
    assert run is not None and run.kineto_results is not None
    outermost: dict[int, tuple[str, int]] = {}
    for event in sorted(run.kineto_results.events(), key=lambda event: (event.start_ns(), -event.end_ns())):
        name = f"{event.name()}.{event.overload_name()}".removesuffix(".")
        # The profiler also records scopes that are not operators, some of them named like one.
        if "::" not in name or not _is_operator(name):
            continue
        thread = event.start_thread_id()
        root, end = outermost.get(thread, ("", 0))
        if event.start_ns() >= end:
            root = name
            outermost[thread] = name, event.end_ns()
        pairs.add((name, root))


def _is_operator(name: str) -> bool:
    try:
        return torch._C._dispatch_has_kernel(name)
    except RuntimeError:
        return False
