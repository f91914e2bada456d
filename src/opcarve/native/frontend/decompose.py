"""Functionalise a program and decompose it to the operators that have lowerings, keeping each call's identity."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opcarve.capture.eager.failures import current_location
from opcarve.capture.export.tracing import quiet_torch
from opcarve.capture.graph.calls import Call, is_random
from opcarve.capture.graph.signature import weights
from opcarve.capture.sites import site_of
from opcarve.common.cpython import in_one_stack_chunk
from opcarve.common.torch_private.data_sizes import batches_may_be_empty
from opcarve.common.torch_private.decompositions import core_decompositions, further_decompositions
from opcarve.common.torch_private.oldest import keeping_linalg_checks
from opcarve.common.torch_private.programs import storage_of
from opcarve.common.torch_private.symbolic_sizes import forget_derived_ranges, locating_guards
from opcarve.errors import first_line
from opcarve.native.frontend.repeats import find_repeats
from opcarve.native.frontend.stubs import Reduction
from opcarve.native.lowering import LOWERINGS, REWRITES
from opcarve.native.lowering.registry import COMPLEX_LOWERINGS, REPLACEMENTS, adopt_foreign_operators

log = logging.getLogger(__name__)

_CALL_TAG = "opcarve_call"
_FAILURE_TAG = "opcarve_decomposition_failure"
_BUILT_IN_NAMESPACES = "aten::", "python::", "higher_order::"
_lock = threading.Lock()
"""Decomposing patches torch and the program for a while, so only one thread may do it."""

Table = dict[Any, Callable[..., Any]]
"""The decomposition of each operator."""


def decomposition_table() -> Table:
    """Return torch's decompositions of the operators that have no lowering, and opcarve's own rewrites."""
    adopt_foreign_operators()
    table = {**further_decompositions(), **core_decompositions()}
    lowered = LOWERINGS.keys() | COMPLEX_LOWERINGS.keys()
    return {op: decomposition for op, decomposition in table.items() if op not in lowered} | REWRITES


def _custom_composites(calls: Sequence[Call]) -> Table:
    """Return the definitions of the custom operators, among these calls, that are written in terms of others.

    They are looked up for each model, since a user may define one at any time.
    """
    custom_ops = {call.node.target for call in calls if not call.op.startswith(_BUILT_IN_NAMESPACES)}
    composites = torch.export.default_decompositions() if custom_ops else {}
    return {op: composites[op] for op in custom_ops if op in composites and op not in LOWERINGS}


def _noting_failure(op: Any, decomposition: Callable[..., Any], failed_ops: list[Any]) -> Callable[..., Any]:
    """Wrap a decomposition so that it adds `op` to `failed_ops` if it raises."""

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        try:
            return decomposition(*args, **kwargs)
        except Exception:
            failed_ops.append(op)
            raise

    return wrapped


def _run_without_failing_decompositions(
    program: ExportedProgram, table: Table, optional_ops: set[Any]
) -> tuple[ExportedProgram, dict[Any, str]]:
    """Decompose, leaving out each optional decomposition that cannot be traced. Return why those failed, too."""
    failures: dict[Any, str] = {}
    while True:
        failed_ops: list[Any] = []
        wrapped = table | {op: _noting_failure(op, table[op], failed_ops) for op in optional_ops}
        remaining = {op: decomposition for op, decomposition in wrapped.items() if op not in failures}
        try:
            return program.run_decompositions(remaining), failures
        except Exception as error:
            # If no single decomposition raised, all the optional ones are given up.
            blamed = (set(failed_ops[:1]) or optional_ops) - failures.keys()
            if not blamed:
                raise
            failures |= dict.fromkeys(blamed, first_line(error))


def _run_decompositions(program: ExportedProgram, calls: Sequence[Call]) -> ExportedProgram:
    table = decomposition_table()
    composites = _custom_composites(calls)
    core = core_decompositions()
    random_ops = {call.node.target for call in calls if is_random(call.node)}
    table = {
        op: decomposition
        for op, decomposition in (table | composites).items()
        if op not in random_ops or op in core or op in REWRITES
    }
    optional_ops = table.keys() - core.keys() - composites.keys()
    decomposed, failures = _run_without_failing_decompositions(program, table, optional_ops)
    for node in decomposed.graph.nodes:
        if node.op == "call_function" and node.target in failures:
            node.meta[_FAILURE_TAG] = failures[node.target]
    return decomposed


def _decompose_repeats_once(program: ExportedProgram, calls: Sequence[Call]) -> ExportedProgram:
    """Return what `_run_decompositions` does, but trace only the first of any blocks that repeat."""
    if groups := find_repeats(program):
        try:
            reduction = Reduction(program, groups)
            decomposed = _run_decompositions(reduction.program, calls)
            reduction.expand(decomposed, lambda node: call.node if (call := call_behind(node, calls)) else None)
        except Exception:  # If the model is at fault, the whole graph fails too, and that error is the one to show.
            log.debug("repeated blocks are decomposed one by one", exc_info=True)
        else:
            return decomposed
    return _run_decompositions(program, calls)


def why_no_kernel(node: Node) -> str:
    """Return the reason to give for a node of the decomposed graph that has no lowering."""
    failure = node.meta.get(_FAILURE_TAG)
    return f"no native kernel, and torch's decomposition fails: {failure}" if failure else "no native kernel"


@contextmanager
def _unused_views_cloned(program: ExportedProgram) -> Iterator[None]:
    """Give a copy of its own to each stored tensor that is never used but shares memory with one that is.

    torch cannot functionalise a write to a buffer of which the module holds another view, even an unused one.
    """
    stored = weights(program)
    used_ids = {id(tensor) for node, tensor in stored.items() if node.users}
    used_storages = {storage_of(tensor) for tensor in stored.values() if id(tensor) in used_ids} - {None}
    unused_views = [
        (table, name, tensor)
        for table in (program.state_dict, program.constants)
        for name, tensor in table.items()
        if type(tensor) is torch.Tensor and id(tensor) not in used_ids and storage_of(tensor) in used_storages
    ]
    try:
        for table, name, tensor in unused_views:
            table[name] = tensor.clone()
        yield
    finally:
        for table, name, tensor in unused_views:
            table[name] = tensor


@contextmanager
def _targets_replaced(calls: Sequence[Call]) -> Iterator[None]:
    """Point each call of an operator in `REPLACEMENTS` at its replacement."""
    originals = {call.node: call.node.target for call in calls if call.node.target in REPLACEMENTS}
    try:
        for node, target in originals.items():
            node.target = REPLACEMENTS[target]
        yield
    finally:
        for node, target in originals.items():
            node.target = target


@contextmanager
def _calls_numbered(calls: Sequence[Call]) -> Iterator[None]:
    """Put each call's number in its node's `custom` metadata, which torch copies to all that it derives from it."""
    originals = [call.node.meta for call in calls]
    try:
        for number, call in enumerate(calls):
            call.node.meta = {**call.node.meta, "custom": {_CALL_TAG: number}}
        yield
    finally:
        for call, meta in zip(calls, originals, strict=True):
            call.node.meta = meta


@in_one_stack_chunk
def decompose(program: ExportedProgram, calls: Sequence[Call]) -> ExportedProgram:
    """Return a functional program in which `call_behind` leads from each node to one of `calls`.

    This traces the model again. A lowered model has the result as `Lowered.decomposed`.
    """
    with _lock, _calls_numbered(calls):
        forget_derived_ranges(program)
        with (
            torch.no_grad(),
            quiet_torch(),
            _unused_views_cloned(program),
            batches_may_be_empty(),
            keeping_linalg_checks(),
            _targets_replaced(calls),
            locating_guards(current_location),
        ):
            return _decompose_repeats_once(program, calls)


def _call_within_block(node: Node, block: Call, calls: Sequence[Call]) -> Call:
    """Return the call in a `no_grad` or autocast block that a node was most likely derived from.

    Such a block is traced as one call, so its nodes can be told apart only by their line and their operator.
    """
    site = site_of(node.meta.get("stack_trace"), "")
    inside = [call for call in calls if call.parent is block]
    on_same_line = [call for call in inside if (call.site.file, call.site.line) == (site.file, site.line)]
    candidates = on_same_line or inside or [block]
    target_name = str(node.target)
    if inside and "." in target_name:
        for call in reversed(candidates):
            base_name = call.op.split("::")[1].split(".")[0]
            if base_name in target_name:
                return call
    return candidates[0]


def call_behind(node: Node, calls: Sequence[Call]) -> Call | None:
    """Return the call that a node of the decomposed graph was derived from."""
    number = node.meta.get("custom", {}).get(_CALL_TAG)
    if number is None:
        return None
    call: Call = calls[number]
    return _call_within_block(node, call, calls) if call.op.startswith("higher_order::wrap") else call
