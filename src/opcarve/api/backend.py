"""`torch.compile(model, backend="opcarve")`, for inference."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from opcarve.api.compile import compile_captured, make_options, ordered_handlers
from opcarve.errors import InputError
from opcarve.execution.dynamo import DynamoGraph

_DEFAULTS: dict[str, Any] = {"handlers": None, "static_kernels": True, "threads": 0, "freeze": False}


def backend(
    graph: GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """`options` may set `handlers`, `static_kernels`, `threads` and `freeze`."""
    for name in (options or {}).keys() - _DEFAULTS.keys():
        raise InputError(f"the opcarve backend has no option {name!r}; choose from {', '.join(_DEFAULTS)}")
    if mode not in (None, "default"):
        raise InputError(f"the opcarve backend has no mode {mode!r}; leave it out")
    settings = {**_DEFAULTS, **(options or {})}
    handlers = ordered_handlers(settings["handlers"])
    chosen = make_options(settings["static_kernels"], settings["threads"])
    return DynamoGraph(
        graph, lambda captured: compile_captured(captured, handlers, chosen, escaping=True), freeze=settings["freeze"]
    ).__call__
