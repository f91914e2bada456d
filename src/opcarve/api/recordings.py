"""This module hands the costs of compiled libraries to the `record_metrics` blocks that are open.

It is apart from `record_metrics`, so that a build need not import what counts Inductor's work.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opcarve.common.records.metrics import CompilerMetrics

Recorder = Callable[[CompilerMetrics], None]
_recorders: list[Recorder] = []


@contextmanager
def recording_libraries(recorder: Recorder) -> Iterator[None]:
    """Call `recorder` with the costs of every library that is built, or taken from the cache, inside the block."""
    _recorders.append(recorder)
    try:
        yield
    finally:
        _recorders.remove(recorder)


def is_recording() -> bool:
    """Return whether a block is open. Measuring a build costs a second link, so it is done only then."""
    return bool(_recorders)


def record_library(costs: CompilerMetrics) -> None:
    """Give one library's costs to every open block."""
    for recorder in list(_recorders):
        recorder(costs)
