"""This module holds `metrics`, which compiles a model and counts what the compiler generated."""

import copy
import logging
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from opcarve.api.budgets import Limits, excesses, parse_limits
from opcarve.api.build import arithmetic_of
from opcarve.api.record_metrics import record_metrics, with_all_counters
from opcarve.api.recordings import record_library
from opcarve.api.saved_metrics import read_metrics, write_metrics
from opcarve.capture.export.tracing import quiet_torch
from opcarve.capture.graph.signature import user_inputs
from opcarve.capture.model import Captured, Entries, Model
from opcarve.capture.pipeline import capture_entries
from opcarve.capture.request import ModelRequest
from opcarve.capture.sizes import Dynamic, Shapes
from opcarve.common.records.metrics import KIND, CompilerMetrics, MetricsResult
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.inductor_counters import mark_dynamic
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


def _native_metrics(entries: Entries, cpu: str, arithmetic: Arithmetic, samples: Samples | None) -> CompilerMetrics:
    """Compile the library that `build` would, without verifying or keeping it, and return its costs."""
    calibration = () if samples is None else load_samples(samples, entries.captured)
    toolchain = find_toolchain()
    lowered = lower_or_refuse(entries.captured, NATIVE.frontend_cache)
    with tempfile.TemporaryDirectory() as folder:
        costs = write_library(lowered, Path(folder), toolchain, cpu, arithmetic, calibration)
    record_library(costs)
    return with_all_counters(costs, "native")


def _compile_afresh(module: Any, dynamic: bool | None) -> Any:
    """Call `torch.compile` so that it reuses no earlier code, for which Inductor would count nothing."""
    if IS_2_12:
        torch.compiler.reset()
        return torch.compile(module, dynamic=dynamic)
    return torch.compile(module, dynamic=dynamic, isolate_recompiles=True)  # type: ignore[call-overload]


def _mark_dynamic_axes(captured: Captured, examples: Any) -> bool:
    """Tell Dynamo which axes of the examples are symbolic in the captured graph, and return whether any is."""
    any_marked = False
    for node, leaf in zip(user_inputs(captured.program), pytree.tree_leaves(examples), strict=True):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if not isinstance(size, int):
                mark_dynamic(leaf, axis)
                any_marked = True
    return any_marked


def _compile_with_inductor(captured: Captured) -> None:
    """Compile one graph by running it. Its examples, its buffers and the random generator are left as they were."""
    examples = captured.args, captured.kwargs
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), examples)
    has_dynamic_axes = _mark_dynamic_axes(captured, (args, kwargs))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), quiet_torch():
            shared_parameters = {id(parameter): parameter for parameter in captured.eager.parameters()}
            module = copy.deepcopy(captured.eager, memo=shared_parameters)
            _compile_afresh(module, dynamic=None if has_dynamic_axes else False)(*args, **kwargs)
    except Exception as error:
        raise InputError(f"Inductor cannot compile the model: {cause_of(error)}; -v shows torch's log") from error


def _inductor_metrics(entries: Entries) -> CompilerMetrics:
    """Return Inductor's counters. It compiles each entry on its own, so they are sums."""
    log.info("compiling with Inductor")
    with record_metrics() as recording:
        for captured in entries.captured.values():
            _compile_with_inductor(captured)
    return recording.inductor


def _compiler_names(compiler: str | Iterable[str]) -> list[str]:
    listed = compiler if isinstance(compiler, str) else ",".join(compiler)
    names = [name.strip() for name in listed.split(",")]
    for name in names:
        if name not in (*COMPILERS, "both"):
            raise InputError(f"unknown --compiler {name!r}; choose native, inductor or both")
    return [name for name in COMPILERS if name in names or "both" in names]


def _read_baseline(path: str | os.PathLike[str], compilers: Iterable[str]) -> MetricsResult:
    baseline = read_metrics(path)
    for name in compilers:
        if name not in baseline.compilers:
            raise InputError(f"{path} has no figures for {name}; write it again with the same --compiler")
    return baseline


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
    max: Limits = None,
    out: str | os.PathLike[str] | None = None,
    precision: str = "float32",
    max_weights: int | str | None = None,
    samples: Samples | None = None,
) -> MetricsResult:
    """Compile a model, and count the kernels that were generated and what they cost.

    `model`, `args`, `kwargs`, `shapes`, `dynamic` and `entry` name the model, as `help(opcarve)` describes.

    `compiler` is `native`, `inductor` or `both`. `cpu`, `precision`, `max_weights` and `samples` are as for `build`,
    and concern the native compiler alone. `out` names a file in which the result is saved as JSON.

    The result's `ok` is false, and `exceeded` says why, if a cost has grown since the result saved in `baseline`, or
    if a counter passes its limit in `max`, such as `{"code_bytes": "200kB"}`. A counter that has a limit may grow up
    to it, whatever the baseline says. `UnservedError` is raised if some calls have no native kernel.
    """
    arithmetic = arithmetic_of(precision, max_weights)
    names = _compiler_names(compiler)
    limits = parse_limits(max)
    cpu = resolve_cpu(cpu)
    baseline_result = None if baseline is None else _read_baseline(baseline, names)
    request = ModelRequest(model, args, kwargs, shapes, dynamic, entry)
    entries = capture_entries(request, check_names=check_entry_names, to_run=False)

    compilers = {}
    if "native" in names:
        compilers["native"] = _native_metrics(entries, cpu, arithmetic, samples)
    if "inductor" in names:
        compilers["inductor"] = _inductor_metrics(entries)
    exceeded = excesses(compilers, limits, baseline_result, os.fspath(baseline or ""))
    result = MetricsResult(KIND, not exceeded, entries.label, compilers, exceeded)
    if out is not None:
        write_metrics(result, out)
    return result
