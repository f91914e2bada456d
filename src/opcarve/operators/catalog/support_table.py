"""Builds the support table: every forward overload with its arguments, and what each target declares of it."""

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
from opcarve.operators.catalog.filters import name_matches
from opcarve.operators.catalog.overloads import overload_named
from opcarve.operators.catalog.samples import default_call
from opcarve.operators.catalog.targets import onnx, onnx_legacy
from opcarve.operators.plan import Handler, Options
from opcarve.operators.probe import Declares
from opcarve.operators.vendors.onnx.opsets import DEFAULT_OPSET
from opcarve.operators.vendors.reasons import tidy

log = logging.getLogger(__name__)

_ONNX_TARGETS = ("onnx", "onnx-legacy", "onnxruntime")
_TIMEOUT_SECONDS = 600
_OPERATORS_BETWEEN_PROGRESS_LINES = 100
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000
"""torch and the exporters hold a million objects, which Python's default would scan again and again."""


def forward_schemas() -> dict[str, list[torch.FunctionSchema]]:
    """Return the schemas by `aten::name.overload`. A few of TorchScript's own operators have several under one name."""
    schemas: dict[str, list[torch.FunctionSchema]] = {}
    for schema in registered_schemas():
        if "backward" not in schema.name:
            schemas.setdefault(f"{schema.name}.{schema.overload_name}".removesuffix("."), []).append(schema)
    return schemas


def declared_support(handler: Handler, op: str) -> Verdict:
    """Return one cell of the table. A handler without `declares` is shown a call on float32 matrices instead."""
    if isinstance(handler, Declares):
        return handler.declares(op)
    overload = overload_named(op)
    call = default_call(overload) if overload is not None else None
    if call is None:
        return Verdict("unknown", reason="it depends on the call; check a model that has one")
    return handler.accepts(call, Options())


def _argument_text(argument: Any) -> str:
    return f"{argument.name}: {argument.real_type}" if argument.name else str(argument.real_type)


def _row(op: str, schema: Any, opsets: Mapping[str, tuple[int, ...]], symbolic: Symbolic | None) -> SupportRow:
    return SupportRow(
        op=op,
        required=tuple(_argument_text(argument) for argument in schema.arguments if not argument.has_default_value()),
        optional=tuple(
            f"{_argument_text(argument)} = {argument.default_value!r}"
            for argument in schema.arguments
            if argument.has_default_value()
        ),
        returns=tuple(map(_argument_text, schema.returns)),
        schema=str(schema),
        support={},
        opsets=opsets,
        symbolic=symbolic,
    )


def _is_on_tensors(op: str) -> bool:
    """Tell `aten::add.Tensor` from the likes of `aten::add`, which is TorchScript's sum of two numbers."""
    overload = overload_named(op)
    return overload is not None and is_dispatched(overload)


def table_names(overloads: Iterable[str]) -> list[str]:
    """Return the table's names in order: the overloads, and the legacy exporter's names that have no schema.

    Among the overloads of one operator, those on tensors come first.
    """
    names = set(overloads)
    names |= legacy_names() - {op.partition(".")[0] for op in names}
    return sorted(names, key=lambda op: (op.partition(".")[0], not _is_on_tensors(op), op))


class _TableService:
    """The service runs in a worker, which keeps the vendors' imports, noise and crashes out of the caller's process."""

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        self._handlers = handlers
        self._schemas = forward_schemas()  # They are read before any vendor is imported and registers its own.

    def names(self) -> list[str]:
        """Return the names of all the table's rows, in order."""
        return table_names(self._schemas)

    def rows(self, op: str) -> list[SupportRow]:
        """Return the operator's rows, one for each of its schemas, without the targets' verdicts."""
        handlers = self._handlers.values()
        opsets = {}
        if any(handler.name in _ONNX_TARGETS for handler in handlers):
            opsets = {"onnx": tuple(onnx.opsets(op)), "onnx-legacy": tuple(onnx_legacy.opsets(op))}
        legacy_handler = next((handler for handler in handlers if handler.name == "onnx-legacy"), None)
        symbolic = onnx_legacy.symbolic(op, getattr(legacy_handler, "opset", DEFAULT_OPSET))
        if op in self._schemas:
            return [_row(op, schema, opsets, symbolic) for schema in self._schemas[op]]
        assert symbolic
        return [SupportRow(op, symbolic.required, symbolic.optional, (), None, {}, opsets, symbolic)]

    def verdict(self, target: str, op: str) -> Verdict:
        """Return the target's cell in the operator's rows."""
        return declared_support(self._handlers[target], op)


@contextmanager
def _table_worker(handlers: Mapping[str, Handler], verbose: bool) -> Iterator[ForkedWorker]:
    try:
        with ForkedWorker(lambda _: _TableService(handlers), verbose=verbose) as worker:
            yield worker
    except WorkerError as error:
        raise InputError(f"cannot read the targets' registries: {error}; -v shows more") from error


def _verdicts(worker: ForkedWorker, targets: Iterable[str], op: str) -> dict[str, Verdict]:
    """Return each target's verdict on the operator. A tool that crashes on it leaves its cell unknown."""
    verdicts = {}
    for target in targets:
        try:
            verdicts[target] = worker.call("verdict", target, op, timeout=_TIMEOUT_SECONDS)
        except WorkerError as error:
            if error.kind != "died":
                raise
            verdicts[target] = Verdict("unknown", reason=f"the tool crashed on a sample call: {tidy(str(error))}")
    return verdicts


def support_of(ops: Sequence[str], handlers: Mapping[str, Handler], verbose: bool = False) -> list[dict[str, Verdict]]:
    """Return, for each operator, each target's verdict."""
    with _table_worker(handlers, verbose) as worker:
        return [_verdicts(worker, handlers, op) for op in ops]


def table(patterns: Sequence[str], handlers: Mapping[str, Handler], verbose: bool = False) -> list[SupportRow]:
    """Return the rows whose names match one of the patterns, or every row if there is no pattern."""
    rows = []
    with _table_worker(handlers, verbose) as worker:
        names = worker.call("names", timeout=_TIMEOUT_SECONDS)
        if patterns:
            names = [op for op in names if any(name_matches(op, pattern) for pattern in patterns)]
        for index, op in enumerate(names):
            if handlers and index % _OPERATORS_BETWEEN_PROGRESS_LINES == 0:
                log.info("trying sample calls of operator %d of %d", index + 1, len(names))
            support = _verdicts(worker, handlers, op)
            rows += [replace(row, support=support) for row in worker.call("rows", op, timeout=_TIMEOUT_SECONDS)]
    return rows
