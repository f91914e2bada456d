"""Functionalise a program and decompose it to the operators that have lowerings, keeping each call's identity."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opcarve.capture.eager.failures import current_location
from opcarve.capture.export.tracing import quiet_torch
from opcarve.capture.graph.calls import Call, is_random
from opcarve.capture.graph.signature import weights
from opcarve.capture.sites import site_of
from opcarve.common.torch_private.data_sizes import batches_may_be_empty
from opcarve.common.torch_private.decompositions import core_decompositions, further_decompositions
from opcarve.common.torch_private.oldest import keeping_linalg_checks
from opcarve.common.torch_private.programs import storage_of
from opcarve.common.torch_private.symbolic_sizes import forget_derived_ranges, locating_guards
from opcarve.errors import first_line
from opcarve.native.lowering import LOWERINGS, REWRITES
from opcarve.native.lowering.registry import COMPLEX_LOWERINGS, REPLACEMENTS, adopt_foreign_operators

_TAG = "opcarve_call"
_FAILURE = "opcarve_decomposition_failure"
_lock = threading.Lock()
_done: WeakKeyDictionary[ExportedProgram, ExportedProgram] = WeakKeyDictionary()

Table = dict[Any, Callable[..., Any]]


def decomposition_table() -> Table:
    adopt_foreign_operators()
    table = {**further_decompositions(), **core_decompositions()}
    lowered = LOWERINGS.keys() | COMPLEX_LOWERINGS.keys()
    return {op: function for op, function in table.items() if op not in lowered} | REWRITES


def _noting_failure(op: Any, decomposition: Callable[..., Any], failed: list[Any]) -> Callable[..., Any]:
    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return decomposition(*args, **kwargs)
        except Exception:
            failed.append(op)
            raise

    return watched


def _run(program: ExportedProgram, calls: Sequence[Call]) -> Any:
    table = decomposition_table()
    # A custom operator may have been defined, in terms of others, since the table was made.
    custom = {call.node.target for call in calls if not call.op.startswith(("aten::", "python::", "higher_order::"))}
    composites = torch.export.default_decompositions() if custom else {}
    own = {op: composites[op] for op in custom if op in composites and op not in LOWERINGS}
    random = {call.node.target for call in calls if is_random(call.node)}

    table |= own
    table = {
        op: function
        for op, function in table.items()
        if op in core_decompositions() or op in REWRITES or op not in random
    }
    further = table.keys() - core_decompositions().keys() - own.keys()
    failures: dict[Any, str] = {}
    while True:
        failed: list[Any] = []
        watched = {op: _noting_failure(op, table[op], failed) for op in further}
        try:
            decomposed = program.run_decompositions(
                {op: f for op, f in (table | watched).items() if op not in failures}
            )
            break
        except Exception as error:
            # Some of the further decompositions cannot be traced. With none to blame, all are given up.
            if not (blamed := (set(failed[:1]) or further) - failures.keys()):
                raise
            failures |= dict.fromkeys(blamed, first_line(error))
    for node in decomposed.graph.nodes:
        if node.op == "call_function" and node.target in failures:
            node.meta[_FAILURE] = failures[node.target]
    return decomposed


def why_no_kernel(node: Node) -> str:
    """For a node of the decomposed graph that has no lowering."""
    failure = node.meta.get(_FAILURE)
    return f"no native kernel, and torch's decomposition fails: {failure}" if failure else "no native kernel"


@contextmanager
def _unused_views_apart(program: ExportedProgram) -> Iterator[None]:
    """torch cannot functionalise a write to a buffer of which the module holds another view, even one never used."""
    stored = weights(program)
    used = {id(value) for node, value in stored.items() if node.users}
    memory = {storage_of(value) for value in stored.values() if id(value) in used} - {None}
    views = [
        (table, name, value)
        for table in (program.state_dict, program.constants)
        for name, value in table.items()
        if type(value) is torch.Tensor and id(value) not in used and storage_of(value) in memory
    ]
    try:
        for table, name, value in views:
            table[name] = value.clone()
        yield
    finally:
        for table, name, value in views:
            table[name] = value


@contextmanager
def _replaced(calls: Sequence[Call]) -> Iterator[None]:
    targets = {call.node: call.node.target for call in calls if call.node.target in REPLACEMENTS}
    try:
        for node, target in targets.items():
            node.target = REPLACEMENTS[target]
        yield
    finally:
        for node, target in targets.items():
            node.target = target


def decompose(program: ExportedProgram, calls: Sequence[Call]) -> ExportedProgram:
    with _lock:
        if program not in _done:
            before = [call.node.meta for call in calls]
            for number, call in enumerate(calls):
                call.node.meta = {**call.node.meta, "custom": {_TAG: number}}
            forget_derived_ranges(program)
            try:
                with (
                    torch.no_grad(),
                    quiet_torch(),
                    _unused_views_apart(program),
                    batches_may_be_empty(),
                    keeping_linalg_checks(),
                    _replaced(calls),
                    locating_guards(current_location),
                ):
                    _done[program] = _run(program, calls)
            finally:
                for call, meta in zip(calls, before, strict=True):
                    call.node.meta = meta
        return _done[program]


def call_behind(node: Node, calls: Sequence[Call]) -> Call | None:
    """The call that a node of the decomposed graph was derived from."""
    number = node.meta.get("custom", {}).get(_TAG)
    if number is None:
        return None
    call: Call = calls[number]
    if not call.op.startswith("higher_order::wrap"):
        return call
    # A `no_grad` or autocast block is traced as one call, so its nodes are told apart by operator and line.
    site = site_of(node.meta.get("stack_trace"), "")
    inner = [each for each in calls if each.parent is call]
    on_line = [each for each in inner if (each.site.file, each.site.line) == (site.file, site.line)] or inner
    related = [
        each
        for each in on_line
        if str(node.target).split(".")[1:2] and each.op.split("::")[1].split(".")[0] in str(node.target)
    ]
    return (related or on_line or [call])[-1 if related else 0]
