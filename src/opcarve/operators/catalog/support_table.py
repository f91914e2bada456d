"""Every forward overload with its arguments, and what each target declares of it."""

import gc
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from opcarve.common.records.ops import SupportRow, Symbolic
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private.decompositions import is_dispatched
from opcarve.common.torch_private.onnx_registries import legacy_names
from opcarve.common.torch_private.schemas import registered_schemas
from opcarve.common.worker import ForkedWorker, WorkerError
from opcarve.errors import InputError
from opcarve.operators.catalog.declared import plain_call
from opcarve.operators.catalog.filters import name_matches
from opcarve.operators.catalog.overloads import overload_named
from opcarve.operators.catalog.targets import onnx as onnx_support
from opcarve.operators.catalog.targets import onnx_legacy as legacy_onnx_support
from opcarve.operators.plan import Handler, Options
from opcarve.operators.probe import Declares
from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET
from opcarve.operators.vendors.reasons import tidy

log = logging.getLogger(__name__)

_ONNX_TARGETS = ("onnx", "onnx-legacy", "onnxruntime")
_TIME_LIMIT = 600
_PROGRESS_STEP = 100
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000
"""torch and the exporters hold a million objects, which Python's default would scan again and again."""


def forward_schemas() -> dict[str, list[torch.FunctionSchema]]:
    """By `aten::name.overload`. A few of TorchScript's own operators have several schemas under one such name."""
    found: dict[str, list[torch.FunctionSchema]] = {}
    for schema in registered_schemas():
        if "backward" not in schema.name:
            found.setdefault(f"{schema.name}.{schema.overload_name}".removesuffix("."), []).append(schema)
    return found


def declared_support(handler: Handler, op: str) -> Verdict:
    """A handler that judges only calls is shown one on float32 matrices, where the operator takes such."""
    if isinstance(handler, Declares):
        return handler.declares(op)
    overload = overload_named(op)
    call = plain_call(overload) if overload is not None else None
    if call is None:
        return Verdict("unknown", reason="it depends on the call; check a model that has one")
    return handler.accepts(call, Options())


def _typed(argument: Any) -> str:
    return f"{argument.name}: {argument.real_type}" if argument.name else str(argument.real_type)


def _row(op: str, schema: Any, opsets: Mapping[str, tuple[int, ...]], symbolic: Symbolic | None) -> SupportRow:
    return SupportRow(
        op=op,
        required=tuple(_typed(argument) for argument in schema.arguments if not argument.has_default_value()),
        optional=tuple(
            f"{_typed(argument)} = {argument.default_value!r}"
            for argument in schema.arguments
            if argument.has_default_value()
        ),
        returns=tuple(map(_typed, schema.returns)),
        schema=str(schema),
        support={},
        opsets=opsets,
        symbolic=symbolic,
    )


def _is_on_tensors(op: str) -> bool:
    """`aten::add`, with no overload's name, is TorchScript's sum of two numbers."""
    overload = overload_named(op)
    return overload is not None and is_dispatched(overload)


def table_names(schemas: Iterable[str]) -> list[str]:
    """The overloads, and the legacy exporter's names that have no schema. Of one name, those on tensors are first."""
    overloads = set(schemas)
    names = overloads | (legacy_names() - {op.partition(".")[0] for op in overloads})
    return sorted(names, key=lambda op: (op.partition(".")[0], not _is_on_tensors(op), op))


class _Lookup:
    """The worker's side, which keeps the vendors' imports, noise and crashes out of the caller's process."""

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        self._handlers = handlers
        self._schemas = forward_schemas()  # Before any vendor is imported and registers operators of its own.

    def names(self) -> list[str]:
        return table_names(self._schemas)

    def rows(self, op: str) -> list[SupportRow]:
        """The operator's rows, one for each of its schemas, without the targets' verdicts."""
        handlers = self._handlers.values()
        opsets = {}
        if any(handler.name in _ONNX_TARGETS for handler in handlers):
            opsets = {"onnx": tuple(onnx_support.opsets(op)), "onnx-legacy": tuple(legacy_onnx_support.opsets(op))}
        legacy = [getattr(handler, "opset", DEFAULT_OPSET) for handler in handlers if handler.name == "onnx-legacy"]
        symbolic = legacy_onnx_support.symbolic(op, legacy[0] if legacy else DEFAULT_OPSET)
        if op in self._schemas:
            return [_row(op, schema, opsets, symbolic) for schema in self._schemas[op]]
        assert symbolic
        return [SupportRow(op, symbolic.required, symbolic.optional, (), None, {}, opsets, symbolic)]

    def verdict(self, target: str, op: str) -> Verdict:
        return declared_support(self._handlers[target], op)


@contextmanager
def _worker(handlers: Mapping[str, Handler], verbose: bool) -> Iterator[ForkedWorker]:
    try:
        with ForkedWorker(lambda _: _Lookup(handlers), verbose=verbose) as worker:
            yield worker
    except WorkerError as error:
        raise InputError(f"cannot read the targets' registries: {error}; -v shows more") from error


def _verdicts(worker: ForkedWorker, targets: Iterable[str], op: str) -> dict[str, Verdict]:
    verdicts = {}
    for target in targets:
        try:
            verdicts[target] = worker.call("verdict", target, op, timeout=_TIME_LIMIT)
        except WorkerError as error:
            if error.kind != "died":
                raise
            verdicts[target] = Verdict("unknown", reason=f"the tool crashed on a sample call: {tidy(str(error))}")
    return verdicts


def support_of(ops: Sequence[str], handlers: Mapping[str, Handler], verbose: bool = False) -> list[dict[str, Verdict]]:
    """Each target's verdict on each operator."""
    with _worker(handlers, verbose) as worker:
        return [_verdicts(worker, handlers, op) for op in ops]


def table(wanted: Sequence[str], handlers: Mapping[str, Handler], verbose: bool = False) -> list[SupportRow]:
    """The rows whose names match one of the `wanted` patterns, or all of them."""
    rows = []
    with _worker(handlers, verbose) as worker:
        names = worker.call("names", timeout=_TIME_LIMIT)
        names = [op for op in names if not wanted or any(name_matches(op, pattern) for pattern in wanted)]
        for count, op in enumerate(names):
            if handlers and count % _PROGRESS_STEP == 0:
                log.info("trying sample calls of operator %d of %d", count + 1, len(names))
            support = _verdicts(worker, handlers, op)
            rows += [replace(row, support=support) for row in worker.call("rows", op, timeout=_TIME_LIMIT)]
    return rows
