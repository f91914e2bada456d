"""`metrics` and `record_metrics`: what a compiler generated, and what it costs."""

import copy
import dataclasses
import json
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from opcarve.api import budgets
from opcarve.api.build import arithmetic_of
from opcarve.api.recordings import record_library, recording_libraries
from opcarve.capture.export.tracing import quiet_torch
from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.model import Captured, Entries, Model
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.common.files import write_text
from opcarve.common.records.metrics import KIND, CompilerMetrics, MetricsResult
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.inductor_counters import Tally, counting, mark_dynamic
from opcarve.common.torch_private.oldest import IS_2_12
from opcarve.errors import InputError, cause_of
from opcarve.native.arithmetic import Arithmetic
from opcarve.native.emit.names import check_entry_names
from opcarve.native.partitions import write_library
from opcarve.native.support import lower_or_refuse
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import resolve_cpu
from opcarve.operators.handlers.native import HANDLER as NATIVE
from opcarve.reference.user_samples import Samples, load_samples

log = logging.getLogger(__name__)

COMPILERS = ("native", "inductor")
_SHARED = (
    "generated_kernel_count",
    "generated_cpp_vec_kernel_count",
    "ir_nodes_pre_fusion",
    "num_bytes_accessed",
    "nodes_num_elem",
)
_NATIVE = (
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


def _completed(metrics: CompilerMetrics, compiler: str) -> CompilerMetrics:
    """Every compiler lists every counter: None, with the reason, for those that it lacks."""
    names = dict.fromkeys([*_SHARED, "cpp_to_dtype_count", "disable_cpp_wrapper", *Tally().totals(), *_NATIVE])
    reasons = dict(metrics.reasons)
    for name in (name for name in names if name not in metrics.counters):
        if compiler == "native":
            reasons[name] = "it counts a step of Inductor's that the native compiler does not have"
        else:
            reasons[name] = "Inductor does not report it" if name in _NATIVE else f"torch {torch.__version__} lacks it"
    return dataclasses.replace(metrics, counters={name: metrics.counters.get(name) for name in names}, reasons=reasons)


class Recording:
    """What was compiled inside a block. A counter read from it directly is the sum over both compilers."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._libraries: list[CompilerMetrics] = []

    def add(self, library: CompilerMetrics) -> None:
        self._libraries.append(library)

    def reset(self) -> None:
        """Start again from zero. Blocks around this one, and torch's own counters, keep their counts."""
        self._tally.reset()
        self._libraries.clear()

    @property
    def inductor(self) -> CompilerMetrics:
        return _completed(CompilerMetrics(self._tally.totals(), {}), "inductor")

    @property
    def native(self) -> CompilerMetrics:
        counters: dict[str, Any] = {}
        for name in (*_SHARED, *_NATIVE):
            values = [each.counters[name] for each in self._libraries]
            counters[name] = None if None in values else sum(values, [] if name == "nodes_num_elem" else 0)
        reasons = {name: why for each in self._libraries for name, why in each.reasons.items()}
        kernels = tuple(kernel for each in self._libraries for kernel in each.kernels)
        shared = sum((Counter(each.shared_code) for each in self._libraries), Counter[str]())
        weights = tuple(weight for each in self._libraries for weight in each.weights)
        return _completed(CompilerMetrics(counters, reasons, kernels, dict(shared), weights), "native")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        native, inductor = getattr(self.native, name), getattr(self.inductor, name)
        if native is None or (inductor is None and not self._libraries):
            return inductor
        return native if inductor is None else native + inductor


@contextmanager
def record_metrics() -> Iterator[Recording]:
    """Measure what is compiled inside the block: by `torch.compile`, `opcarve.compile`, `run` or `build`."""
    with counting() as tally:
        recording = Recording(tally)
        with recording_libraries(recording.add):
            yield recording


def _native(entries: Entries, cpu: str, arithmetic: Arithmetic, samples: Samples | None) -> CompilerMetrics:
    given = () if samples is None else load_samples(samples, entries.captured)
    toolchain, lowered = find_toolchain(), lower_or_refuse(entries.captured, NATIVE.frontend_cache)
    with tempfile.TemporaryDirectory() as folder:
        measured = write_library(lowered, Path(folder), toolchain, cpu, arithmetic, given)
    record_library(measured)
    return _completed(measured, "native")


def _compiled_afresh(module: Any, dynamic: bool | None) -> Any:
    """Code that an earlier `torch.compile` left would be reused, and Inductor would count nothing."""
    if IS_2_12:
        torch.compiler.reset()
        return torch.compile(module, dynamic=dynamic)
    return torch.compile(module, dynamic=dynamic, isolate_recompiles=True)  # type: ignore[call-overload]


def _compile_with_inductor(captured: Captured) -> None:
    examples = pytree.tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (captured.args, captured.kwargs))
    marked = [
        (leaf, axis)
        for node, leaf in zip(user_inputs(captured.program), pytree.tree_leaves(examples), strict=True)
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
        if not isinstance(size, int)
    ]
    for leaf, axis in marked:
        mark_dynamic(leaf, axis)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), quiet_torch():
            # Compiling runs the model, which may change its buffers. The copy shares its parameters.
            module: Any = captured.eager
            module = copy.deepcopy(module, {id(each): each for each in module.parameters()})
            _compiled_afresh(module, dynamic=None if marked else False)(*examples[0], **examples[1])
    except Exception as error:
        raise InputError(f"Inductor cannot compile the model: {cause_of(error)}; -v shows torch's log") from error


def _inductor(entries: Entries) -> CompilerMetrics:
    """Inductor compiles each entry on its own, so its figures are sums."""
    log.info("compiling with Inductor")
    with record_metrics() as recording:
        for captured in entries.captured.values():
            _compile_with_inductor(captured)
    return recording.inductor


def _chosen(compiler: str | Iterable[str]) -> list[str]:
    names = [
        name.strip() for each in ([compiler] if isinstance(compiler, str) else compiler) for name in each.split(",")
    ]
    for name in names or [""]:
        if name not in (*COMPILERS, "both"):
            raise InputError(f"unknown --compiler {name!r}; choose native, inductor or both")
    return [name for name in COMPILERS if name in names or "both" in names]


def metrics(
    model: Model | Captured,
    args: Sequence[Any] | torch.Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    compiler: str | Iterable[str] = "native",
    cpu: str = "native",
    shapes: Shapes = None,
    dynamic: Dynamic = None,
    entry: str | None = None,
    baseline: str | os.PathLike[str] | None = None,
    max: budgets.Limits = None,
    out: str | os.PathLike[str] | None = None,
    precision: str = "float32",
    max_weights: int | str | None = None,
    samples: Samples | None = None,
) -> MetricsResult:
    """Compile a model and count what was generated. `ok` is False if it passes `baseline` or a limit in `max`.

    `precision`, `max_weights` and `samples` are as for `build`, and concern the native compiler alone.
    """
    arithmetic = arithmetic_of(precision, max_weights)
    names, limits, cpu = _chosen(compiler), budgets.parse_limits(max), resolve_cpu(cpu)
    earlier = None if baseline is None else budgets.read_result(baseline)
    if earlier and (absent := [name for name in names if name not in earlier.compilers]):
        raise InputError(f"{baseline} has no figures for {absent[0]}; write it again with the same --compiler")
    entries = capture_entries(
        ModelRequest(model, args, kwargs, shapes, dynamic, entry), check_names=check_entry_names, to_run=False
    )
    compilers = {
        name: _native(entries, cpu, arithmetic, samples) if name == "native" else _inductor(entries) for name in names
    }
    exceeded = budgets.excesses(compilers, limits, earlier, os.fspath(baseline or ""))
    result = MetricsResult(KIND, not exceeded, entries.label, compilers, exceeded)
    if out is not None:
        write_text(out, json.dumps({"format": budgets.FORMAT, **dataclasses.asdict(result)}, indent=2) + "\n")
    return result
