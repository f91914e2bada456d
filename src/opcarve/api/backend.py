"""`torch.compile(model, backend="opcarve")`, for inference."""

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
    """`options` may set `handlers`, `static_kernels`, `threads`, `freeze` and `verify`."""
    for name in (options or {}).keys() - _DEFAULTS.keys():
        raise InputError(f"the opcarve backend has no option {name!r}; choose from {', '.join(_DEFAULTS)}")
    if mode not in (None, "default"):
        raise InputError(f"the opcarve backend has no mode {mode!r}; leave it out")
    settings = {**_DEFAULTS, **(options or {})}
    handlers = ordered_handlers(settings["handlers"])
    chosen = make_options(settings["static_kernels"], settings["threads"])

    def compile_version(captured: Captured) -> Compiled:
        compiled = compile_captured(
            captured, handlers, chosen, verify=settings["verify"], escaping=True, is_called_at_once=True
        )
        assert isinstance(compiled, Compiled)  # Dynamo's graphs have no ranges, and get their versions from it.
        return compiled

    return DynamoGraph(graph, compile_version, freeze=settings["freeze"]).__call__
