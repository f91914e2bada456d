"""This module computes digests that are equal for two calls, or two models, when a tool treats them alike."""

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


def _describe(value: Any) -> str:
    """Return a value as text, but for a tensor's elements."""
    if isinstance(value, GraphModule):
        return "\n".join(str(module.graph) for module in value.modules() if isinstance(module, GraphModule))
    if isinstance(value, torch.Tensor):
        sizes = [size if isinstance(size, int) else (str(size), size_limits(size)) for size in value.shape]
        return f"{value.dtype}{sizes}"
    return repr(value)


def _content_digest(values: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for value in pytree.tree_leaves(list(values)):
        hasher.update(_describe(value).encode())
        if isinstance(value, torch.Tensor):
            dense = value.detach().to_dense().resolve_conj().resolve_neg().contiguous()
            hasher.update(dense.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def call_signature(node: Node, recording: Recording, constants: Collection[Node]) -> str:
    """Return a digest of all that conversion sees: the overload, arguments, dtypes, sizes, and the results in use."""
    size_nodes = with_sizes([node]) - {node}
    tensor_numbers: dict[Node, int] = {}

    def describe_argument(reader: Node, argument: Any) -> Any:
        if not isinstance(argument, Node):
            return repr(argument)
        if argument in size_nodes:
            return describe_call(argument)
        value = recording[reader][argument]
        if not isinstance(value, torch.Tensor):
            return _describe(value)
        is_constant = argument in constants
        # Tools read small and integer constants: an index, an exponent, a mask.
        is_read = is_constant and (value.numel() == 1 or not value.is_floating_point())
        number = tensor_numbers.setdefault(argument, len(tensor_numbers))  # It tells `x * x` from `x * y`.
        return number, _describe(argument.meta.get("val")), is_constant, _content_digest([value]) if is_read else None

    def describe_call(call: Node) -> Any:
        leaves, structure = pytree.tree_flatten((call.args, call.kwargs))
        return op_name(call.target), str(structure), [describe_argument(call, leaf) for leaf in leaves]

    used_results = sorted(str(getitem.args[1]) for getitem in with_results([node]) - {node} if getitem.users)
    return digest(describe_call(node), used_results)


def call_values(node: Node, recordings: Sequence[Recording]) -> str:
    """Return a digest of the values that a call receives in some recordings."""
    return _content_digest(value for recording in recordings for value in recording.get(node, {}).values())


def _torch_settings() -> list[Any]:
    """Return the settings that decomposition and constant folding depend on, though the graph does not show them."""
    onednn: Any = torch.backends.mkldnn
    return [
        str(torch.get_default_dtype()),
        str(torch.get_default_device()),
        torch.is_autocast_enabled("cpu") and str(torch.get_autocast_dtype("cpu")),
        torch.are_deterministic_algorithms_enabled(),
        [onednn.enabled, onednn.matmul.fp32_precision, onednn.conv.fp32_precision],
    ]


def _source_digests(model: Captured) -> list[str]:
    """Return the digests of a module's source files, which count because it may behave otherwise when exported."""
    if model.module is None:
        return []
    digests = []
    for file in sorted({call.site.file for call in model.calls if call.site.file}):
        with suppress(OSError):
            digests.append(hashlib.sha256(Path(file).read_bytes()).hexdigest())
    return digests


def model_key(model: Captured) -> str:
    """Return a digest of a model's graph, weights, examples and source code."""
    program = model.program
    traced_values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    return digest(
        _describe(program.graph_module),
        str(program.graph_signature),
        str(program.call_spec),
        str(program.range_constraints),
        size_guards(program),
        _torch_settings(),
        [(_describe(value), str(value.stride()) if torch.is_tensor(value) else None) for value in traced_values],
        _content_digest([*weights(program).values(), *model.inputs.values()]),
        model.module is not None,
        _source_digests(model),
    )
