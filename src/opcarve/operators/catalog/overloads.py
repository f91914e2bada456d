"""An operator's overloads: finding one by name, and the functional form of one that writes to its arguments."""

import torch

from opcarve.capture.graph.calls import op_name
from opcarve.common.torch_private.decompositions import is_dispatched
from opcarve.common.torch_private.graphs import OpOverload, schema


def overload_named(op: str) -> OpOverload | None:
    namespace, _, rest = op.partition("::")
    name, _, overload = rest.partition(".")
    try:
        found = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    except (AttributeError, RuntimeError):
        return None
    return found if isinstance(found, OpOverload) else None


def functional_form(op: OpOverload) -> str | None:
    """The overload that returns what this one writes in place, or to its `out` arguments."""

    def input_types(overload: OpOverload) -> list[str]:
        return [str(argument.type) for argument in schema(overload).arguments if not argument.is_out]

    if not schema(op).is_mutable:
        return None
    namespace, _, name = schema(op).name.partition("::")
    name = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
    packets = [getattr(getattr(torch.ops, namespace), spelling, None) for spelling in (name, f"{name}_functional")]
    others = [getattr(packet, overload) for packet in filter(None, packets) for overload in packet.overloads()]
    same = (other for other in others if input_types(other) == input_types(op) and not schema(other).is_mutable)
    return next(map(op_name, filter(is_dispatched, same)), None)
