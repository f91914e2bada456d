"""Finds an operator's overloads: by name, and as the functional form of one that writes to its arguments."""

import torch

from opcarve.capture.graph.calls import op_name
from opcarve.common.torch_private.decompositions import is_dispatched
from opcarve.common.torch_private.graphs import OpOverload, aliased_arguments, schema


def overload_named(op: str) -> OpOverload | None:
    """Return the overload `namespace::name.overload`, or None if this torch has none."""
    namespace, _, rest = op.partition("::")
    name, _, overload_name = rest.partition(".")
    try:
        overload = getattr(getattr(getattr(torch.ops, namespace), name), overload_name or "default")
    except (AttributeError, RuntimeError):
        return None
    return overload if isinstance(overload, OpOverload) else None


def written_arguments(op: OpOverload) -> list[str]:
    """Return the names of the arguments that the operator writes to."""
    return [name for name, is_written in aliased_arguments(op).items() if is_written]


def _input_types(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in schema(op).arguments if not argument.is_out]


def functional_form(op: OpOverload) -> str | None:
    """Return the name of the overload that returns what this one writes in place or to its `out` arguments."""
    if not schema(op).is_mutable:
        return None
    namespace, _, name = schema(op).name.partition("::")
    # `__iand__` becomes `__and__`, and `add_` becomes `add`.
    name = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
    for spelling in (name, f"{name}_functional"):
        packet = getattr(getattr(torch.ops, namespace), spelling, None)
        if packet is None:
            continue
        for overload_name in packet.overloads():
            candidate = getattr(packet, overload_name)
            takes_the_same = _input_types(candidate) == _input_types(op)
            if takes_the_same and not schema(candidate).is_mutable and is_dispatched(candidate):
                return op_name(candidate)
    return None
