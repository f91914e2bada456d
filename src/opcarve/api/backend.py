"""This module is the backend behind `torch.compile(model, backend="opcarve")`, which serves inference only."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from opcarve.api.compile import compile_captured, make_options, ordered_handlers
from opcarve.capture.model import Captured
from opcarve.errors import InputError
from opcarve.operators.execution.compiled import Compiled
from opcarve.operators.execution.dynamo import DynamoGraph

_DEFAULTS: dict[str, Any] = {"handlers": None, "static_kernels": True, "threads": 0, "freeze": False, "verify": True}


def backend(
    graph: GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """Return a callable that runs one of Dynamo's graphs through ordered handlers.

    `torch.compile` passes on its `options`. Of these, `handlers`, `static_kernels`, `threads` and `verify` are as for
    `opcarve.compile`, and `freeze` packs the parameters once, where by default every call reads them. An unknown
    option, or any `mode` but the default, raises `InputError`.
    """
    settings = {**_DEFAULTS, **(options or {})}
    for name in settings:
        if name not in _DEFAULTS:
            raise InputError(f"the opcarve backend has no option {name!r}; choose from {', '.join(_DEFAULTS)}")
    if mode not in (None, "default"):
        raise InputError(f"the opcarve backend has no mode {mode!r}; leave it out")
    handlers = ordered_handlers(settings["handlers"])
    handler_options = make_options(settings["static_kernels"], settings["threads"])

    def compile_version(captured: Captured) -> Compiled:
        compiled = compile_captured(
            captured, handlers, handler_options, verify=settings["verify"], escaping=True, is_called_at_once=True
        )
        assert isinstance(compiled, Compiled)  # Dynamo's graphs have no ranges, so they never need variants.
        return compiled

    return DynamoGraph(graph, compile_version, freeze=settings["freeze"]).__call__
