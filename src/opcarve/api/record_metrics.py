"""This module holds `record_metrics`, which counts what Inductor and the native compiler generate inside a block."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from opcarve.api.recordings import recording_libraries
from opcarve.common.records.metrics import CompilerMetrics
from opcarve.common.torch_private.inductor_counters import Tally, counting

_SHARED_COUNTERS = (
    "generated_kernel_count",
    "generated_cpp_vec_kernel_count",
    "ir_nodes_pre_fusion",
    "num_bytes_accessed",
    "nodes_num_elem",
)
"""These are Inductor's counters that the native compiler reports too."""
_INDUCTOR_COUNTERS = ("cpp_to_dtype_count", "disable_cpp_wrapper")
"""These are always listed, whether or not the installed torch has them."""
_NATIVE_COUNTERS = (
    "flops",
    "kernel_code_bytes",
    "runtime_code_bytes",
    "runtime_function_bytes",
    "text_bytes",
    "data_bytes",
    "code_bytes",
    "weight_bytes",
    "arena_bytes",
)


def _why_missing(counter: str, compiler: str) -> str:
    if compiler == "native":
        return "it counts a step of Inductor's that the native compiler does not have"
    if counter in _NATIVE_COUNTERS:
        return "Inductor does not report it"
    return f"torch {torch.__version__} lacks it"


def with_all_counters(metrics: CompilerMetrics, compiler: str) -> CompilerMetrics:
    """Return the metrics with the counters of both compilers. One that this compiler lacks is None, with a reason."""
    names = dict.fromkeys([*_SHARED_COUNTERS, *_INDUCTOR_COUNTERS, *Tally().totals(), *_NATIVE_COUNTERS])
    counters = {name: metrics.counters.get(name) for name in names}
    reasons = {name: _why_missing(name, compiler) for name in names if name not in metrics.counters}
    return dataclasses.replace(metrics, counters=counters, reasons=metrics.reasons | reasons)


def _summed(libraries: Sequence[CompilerMetrics]) -> CompilerMetrics:
    """Return the metrics of several native libraries together. A counter is None if it is None for any of them."""
    counters: dict[str, Any] = {}
    for name in (*_SHARED_COUNTERS, *_NATIVE_COUNTERS):
        values = [library.counters[name] for library in libraries]
        zero: Any = [] if name == "nodes_num_elem" else 0  # This counter is a list, with an item for each kernel.
        counters[name] = None if None in values else sum(values, zero)
    shared_code = sum((Counter(library.shared_code) for library in libraries), Counter[str]())
    return CompilerMetrics(
        counters=counters,
        reasons={name: reason for library in libraries for name, reason in library.reasons.items()},
        kernels=tuple(kernel for library in libraries for kernel in library.kernels),
        shared_code=dict(shared_code),
        weights=tuple(weight for library in libraries for weight in library.weights),
    )


class Recording:
    """A recording holds the counters of all that was compiled inside a `record_metrics` block.

    `inductor` and `native` give each compiler's own. A counter that is read from the recording itself, such as
    `recording.generated_kernel_count`, is the sum over both.
    """

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._libraries: list[CompilerMetrics] = []

    def add(self, library: CompilerMetrics) -> None:
        """Count one more native library."""
        self._libraries.append(library)

    def reset(self) -> None:
        """Start again from zero. Blocks around this one, and torch's own counters, keep their counts."""
        self._tally.reset()
        self._libraries.clear()

    @property
    def inductor(self) -> CompilerMetrics:
        """Return what Inductor has generated so far."""
        return with_all_counters(CompilerMetrics(self._tally.totals(), {}), "inductor")

    @property
    def native(self) -> CompilerMetrics:
        """Return what the native compiler has generated so far, over all its libraries."""
        return with_all_counters(_summed(self._libraries), "native")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        native, inductor = getattr(self.native, name), getattr(self.inductor, name)
        if inductor is None:
            return native if self._libraries else None
        return inductor if native is None else native + inductor


@contextmanager
def record_metrics() -> Iterator[Recording]:
    """Measure what is compiled inside the block, by `torch.compile`, `opcarve.compile`, `run` or `build`.

    The `Recording` that it yields can be read inside the block and after it. Blocks may nest, and torch's own counters
    are left as they would be without the block.
    """
    with counting() as tally:
        recording = Recording(tally)
        with recording_libraries(recording.add):
            yield recording
