"""Declares which calls have a kernel on a device: by name from native_functions.yaml, and by dtype from OpInfo.

A device is named by its dispatch key, such as `CUDA`.
"""

from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from typing import Any

import torch
import torchgen
from torchgen.gen import parse_native_yaml
from torchgen.model import DispatchKey

from opcarve.capture.graph.calls import Call, dtypes_of
from opcarve.common.compare import dtype_name
from opcarve.common.records.verdicts import Verdict
from opcarve.common.torch_private import dispatcher
from opcarve.common.torch_private.graphs import OpOverload, pytree
from opcarve.operators.catalog.declared import DeclaredSupport
from opcarve.operators.catalog.opinfo import lacks_dtype

_EVERY_DEVICE = (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional)
_LAYOUTS = {"Sparse": "sparse", "SparseCsr": "sparse", "Quantized": "quantised", "NestedTensor": "nested"}
"""A device's other dispatch keys have these prefixes, and serve these kinds of tensor."""


@cache
def _native_functions() -> Any:
    folder = Path(torchgen.__file__).parent / "packaged" / "ATen" / "native"
    return parse_native_yaml(str(folder / "native_functions.yaml"), str(folder / "tags.yaml"))


@cache
def _declared_names(key: str) -> frozenset[str]:
    """Return ATen's operators that have a kernel for this dispatch key, or one for every device."""
    parsed = _native_functions()
    by_key = {str(dispatch_key): backend.index for dispatch_key, backend in parsed.backend_indices.items()}
    for_device = set(by_key.get(key, ()))
    served = for_device.union(*(by_key[str(general_key)] for general_key in _EVERY_DEVICE))
    generated_from = {str(name): function for function in parsed.native_functions for name in function.autogen}
    names = set()
    for function in parsed.native_functions:
        # A generated overload's kernel is general, but only calls the operator that it was generated from.
        source = generated_from.get(str(function.func.name), function)
        if source.func.name in for_device or (source.structured_delegate or source.func.name) in served:
            names.add(f"aten::{function.func.name}")
    return frozenset(names)


def _registered_keys(op: str) -> set[str]:
    """Return the dispatch keys of an operator from outside ATen, which only the dispatcher knows."""
    registered = None if op.startswith("aten::") else dispatcher.registrations(op)
    return registered.keys if registered else set()


@cache
def _device_support(key: str) -> DeclaredSupport:
    def has(op: str) -> bool:
        is_registered = not _registered_keys(op).isdisjoint((key, *map(str, _EVERY_DEVICE)))
        return op in _declared_names(key) or is_registered or op.startswith("higher_order::")

    missing_reason = f"no {key} kernel is declared for {{}}"
    return DeclaredSupport(has, {}, missing_reason, device="meta", functionalises=False, exports=False)


def operator_verdict(key: str, op: str) -> Verdict:
    """Return the device's verdict on an operator, which is partial if only sparse or like tensors have a kernel."""
    verdict = _device_support(key).operator_verdict(op)
    if verdict.status != "unsupported":
        return verdict
    registered_keys = _registered_keys(op)
    layouts = [
        layout
        for prefix, layout in _LAYOUTS.items()
        if op in _declared_names(prefix + key) or prefix + key in registered_keys
    ]
    if layouts:
        return Verdict("supported", reason=f"only on {' or '.join(dict.fromkeys(layouts))} tensors", partial=True)
    # Outside ATen nothing declares kernels, and an operator without one for the CPU is there for some other build.
    is_for_another_build = not op.startswith("aten::") and registered_keys <= {"Meta"}
    if key == "CUDA" and is_for_another_build and not torch.backends.cuda.is_built():
        return Verdict("unknown", reason="only a torch that was built for CUDA shows whether it has a kernel")
    return verdict


def _computed_dtype(call: Call, op: OpOverload) -> str | None:
    """Return the dtype to look up in OpInfo: the first tensor's, or the one that a pointwise operator promotes to."""
    values = pytree.tree_leaves([node.meta.get("val") for node in call.node.all_input_nodes])
    dtypes = [value.dtype for value in values if isinstance(value, torch.Tensor)]
    if not dtypes:
        return None
    dtype = dtypes[0]
    if torch.Tag.pointwise in op.tags:
        with suppress(RuntimeError):  # 8-bit floats take no part in promotion.
            dtype = reduce(torch.promote_types, dtypes)
    return dtype_name(torch.empty(0, dtype=dtype))


def call_verdict(key: str, call: Call) -> Verdict:
    """Return the device's verdict on a call, whose operator must have a kernel for its dtype."""
    verdict = _device_support(key).call_verdict(call)
    op = call.node.target
    if not verdict.ok or not isinstance(op, OpOverload):
        return verdict
    dtype = _computed_dtype(call, op)
    if dtype is None:
        return verdict
    # The parts' dtypes are not traced, but a call that sees only one dtype gives them that one.
    parts = verdict.into if dtypes_of(call) == [dtype] else ()
    for name in (call.op, *parts):
        if lacks_dtype(name, key.lower(), dtype):
            reason = f"PyTorch's OpInfo declares no {dtype} kernel of {name.partition('.')[0]} for {key}"
            return Verdict("unsupported", reason=reason, stage="run")
    return verdict
