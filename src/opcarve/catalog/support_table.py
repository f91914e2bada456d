"""Every forward overload with its arguments, and what each target declares of it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from opcarve.capture.calls import Call
from opcarve.catalog import onnx_support
from opcarve.catalog.declared import is_bookkeeping, overload_named, plain_call
from opcarve.catalog.filters import name_matches
from opcarve.catalog.opsets import DEFAULT_OPSET, OPSETS
from opcarve.plan import Handler, Options
from opcarve.probe import Declares
from opcarve.records.ops import SupportRow
from opcarve.records.verdicts import Site, Verdict
from opcarve.torch_private.decompositions import is_dispatched
from opcarve.torch_private.onnx_registries import legacy_names
from opcarve.torch_private.schemas import registered_schemas

_ONNX_TARGETS = ("onnx", "onnx-legacy", "onnxruntime")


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
    node = plain_call(overload) if overload is not None else None
    if node is None:
        return Verdict("unknown", reason="it depends on the call; check a model that has one")
    return handler.accepts(Call(node, op, Site(None, None, ""), None, constant=False), Options())


def _typed(argument: Any) -> str:
    return f"{argument.name}: {argument.real_type}" if argument.name else str(argument.real_type)


def _opsets(op: str) -> dict[str, tuple[int, ...]]:
    return {
        "onnx": tuple(opset for opset in OPSETS if onnx_support.exporter(opset).of_operator(op).ok),
        "onnx-legacy": tuple(onnx_support.legacy_opsets(op)),
    }


def rows(
    schemas: Mapping[str, list[torch.FunctionSchema]], names: Iterable[str], handlers: Mapping[str, Handler]
) -> Iterator[SupportRow]:
    for_onnx = any(handler.name in _ONNX_TARGETS for handler in handlers.values())
    legacy = [getattr(each, "opset", DEFAULT_OPSET) for each in handlers.values() if each.name == "onnx-legacy"]
    for op in names:
        support = {target: declared_support(handler, op) for target, handler in handlers.items()}
        opsets = _opsets(op) if for_onnx else {}
        symbolic = onnx_support.legacy_symbolic(op, legacy[0] if legacy else DEFAULT_OPSET)
        if op not in schemas:
            assert symbolic
            yield SupportRow(
                op=op,
                required=symbolic.required,
                optional=symbolic.optional,
                returns=(),
                schema=None,
                support=support,
                opsets=opsets,
                symbolic=symbolic,
            )
        for schema in schemas.get(op, ()):
            required = tuple(_typed(each) for each in schema.arguments if not each.has_default_value())
            optional = tuple(
                f"{_typed(each)} = {each.default_value!r}" for each in schema.arguments if each.has_default_value()
            )
            returns = tuple(map(_typed, schema.returns))
            yield SupportRow(
                op=op,
                required=required,
                optional=optional,
                returns=returns,
                schema=str(schema),
                support=support,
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


class Lookup:
    """The worker's side of `ops`, which keeps the vendors' imports and their noise out of the caller's process."""

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        self._handlers = handlers

    def table(self, wanted: list[str]) -> list[SupportRow]:
        schemas = forward_schemas()  # Before any vendor is imported and registers operators of its own.
        names = [op for op in table_names(schemas) if not wanted or any(name_matches(op, each) for each in wanted)]
        return list(rows(schemas, names, self._handlers))

    def support(self, ops: list[str]) -> list[dict[str, Verdict]]:
        return [
            {
                target: Verdict("supported") if is_bookkeeping(op) else declared_support(handler, op)
                for target, handler in self._handlers.items()
            }
            for op in ops
        ]
