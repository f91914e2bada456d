"""When two calls, or two models, are the same question to a tool."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opcarve.capture.graph.calls import op_name
from opcarve.capture.graph.excerpt import with_results, with_sizes
from opcarve.capture.graph.recording import Recording
from opcarve.capture.graph.signature import weights
from opcarve.capture.model import Captured
from opcarve.common.cache import digest
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.symbolic_sizes import size_guards, size_limits


def _kind(value: Any) -> str:
    if isinstance(value, GraphModule):
        return "\n".join(str(each.graph) for each in value.modules() if isinstance(each, GraphModule))
    if isinstance(value, torch.Tensor):
        sizes = [size if isinstance(size, int) else (str(size), size_limits(size)) for size in value.shape]
        return f"{value.dtype}{sizes}"
    return repr(value)


def _content(values: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for value in pytree.tree_leaves(list(values)):
        hashed.update(_kind(value).encode())
        if isinstance(value, torch.Tensor):
            dense = value.detach().to_dense().resolve_conj().resolve_neg().contiguous()
            hashed.update(dense.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def call_signature(node: Node, recording: Recording, constants: Collection[Node]) -> str:
    """The overload, the arguments, the dtypes and sizes, and which results are used: all that conversion sees."""
    numbers: dict[Node, int] = {}

    def argument(reader: Node, value: Any) -> Any:
        if not isinstance(value, Node):
            return repr(value)
        if value is not node and value in sizes:
            return call(value)
        given = recording[reader][value]
        if not isinstance(given, torch.Tensor):
            return _kind(given)
        # Tools read small and integer constants: an index, an exponent, a mask.
        read = value in constants and (given.numel() == 1 or not given.is_floating_point())
        number = numbers.setdefault(value, len(numbers))
        return number, _kind(value.meta.get("val")), value in constants, _content([given]) if read else None

    def call(each: Node) -> Any:
        leaves, structure = pytree.tree_flatten((each.args, each.kwargs))
        return op_name(each.target), str(structure), [argument(each, leaf) for leaf in leaves]

    sizes = with_sizes([node])
    used = sorted(str(each.args[1]) for each in with_results([node]) if each is not node and each.users)
    return digest(call(node), used)


def call_values(node: Node, recordings: Sequence[Recording]) -> str:
    return _content(value for recording in recordings for value in recording.get(node, {}).values())


def _torch_settings() -> list[Any]:
    """What decomposing a graph and folding its constants depend on, though the graph does not show it."""
    onednn: Any = torch.backends.mkldnn
    return [
        str(torch.get_default_dtype()),
        str(torch.get_default_device()),
        torch.is_autocast_enabled("cpu") and str(torch.get_autocast_dtype("cpu")),
        torch.are_deterministic_algorithms_enabled(),
        [onednn.enabled, onednn.matmul.fp32_precision, onednn.conv.fp32_precision],
    ]


def model_key(model: Captured) -> str:
    """The graph, the weights and the examples; and the source, since a module may behave otherwise when exported."""
    program = model.program
    sources = []
    for file in sorted({call.site.file for call in model.calls if call.site.file and model.module is not None}):
        with suppress(OSError):
            sources.append(hashlib.sha256(Path(file).read_bytes()).hexdigest())
    placeholders = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    return digest(
        _kind(program.graph_module),
        str(program.graph_signature),
        str(program.call_spec),
        str(program.range_constraints),
        size_guards(program),
        _torch_settings(),
        [(_kind(value), str(value.stride()) if isinstance(value, torch.Tensor) else None) for value in placeholders],
        _content([*weights(program).values(), *model.inputs.values()]),
        model.module is not None,
        sources,
    )
