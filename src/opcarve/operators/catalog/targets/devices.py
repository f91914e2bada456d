"""Which calls have a kernel on a device: by name as native_functions.yaml declares, and by dtype as OpInfo does."""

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
from opcarve.operators.catalog.declared import Declared
from opcarve.operators.catalog.opinfo import lacks_dtype

_EVERY_DEVICE = (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional)
_LAYOUTS = {"Sparse": "sparse", "SparseCsr": "sparse", "Quantized": "quantised", "NestedTensor": "nested"}
"""The prefixes of a device's other dispatch keys, with the tensors that they serve."""


@cache
def _native_functions() -> Any:
    folder = Path(torchgen.__file__).parent / "packaged" / "ATen" / "native"
    return parse_native_yaml(str(folder / "native_functions.yaml"), str(folder / "tags.yaml"))


@cache
def _declared_names(key: str) -> frozenset[str]:
    """ATen's operators that have a kernel for this dispatch key, or one for every device."""
    parsed = _native_functions()
    own: dict[Any, Any] = next(
        (backend.index for name, backend in parsed.backend_indices.items() if str(name) == key), {}
    )
    general = {name for every in _EVERY_DEVICE for name in parsed.backend_indices[every].index}
    generated = {str(name): function for function in parsed.native_functions for name in function.autogen}
    served, names = own.keys() | general, set()
    for function in parsed.native_functions:
        # A generated variant's kernel is general, but only calls the operator that it was generated from.
        source = generated.get(str(function.func.name), function)
        if source.func.name in own or (source.structured_delegate or source.func.name) in served:
            names.add(f"aten::{function.func.name}")
    return frozenset(names)


def _registered_keys(op: str) -> set[str]:
    """The keys of an operator from outside ATen, which only the dispatcher knows."""
    registered = None if op.startswith("aten::") else dispatcher.registrations(op)
    return registered.keys if registered else set()


@cache
def backend(key: str) -> Declared:
    def has(op: str) -> bool:
        is_registered = not _registered_keys(op).isdisjoint((key, *map(str, _EVERY_DEVICE)))
        return op in _declared_names(key) or is_registered or op.startswith("higher_order::")

    return Declared(has, {}, f"no {key} kernel is declared for {{}}", device="meta", functional=False, exports=False)


def operator_verdict(key: str, op: str) -> Verdict:
    """An operator with no kernel for the device's dense tensors may have one for its other kinds."""
    verdict = backend(key).of_operator(op)
    if verdict.status != "unsupported":
        return verdict
    kinds = [
        kind
        for prefix, kind in _LAYOUTS.items()
        if op in _declared_names(prefix + key) or prefix + key in _registered_keys(op)
    ]
    if kinds:
        return Verdict("supported", reason=f"only on {' or '.join(dict.fromkeys(kinds))} tensors", partial=True)
    # Outside ATen nothing declares kernels, and an operator without one for the CPU is there for some other build.
    keys = _registered_keys(op)
    if key == "CUDA" and keys <= {"Meta"} and not op.startswith("aten::") and not torch.backends.cuda.is_built():
        return Verdict("unknown", reason="only a torch that was built for CUDA shows whether it has a kernel")
    return verdict


def _computed_dtype(call: Call, op: OpOverload) -> str | None:
    """OpInfo's dtypes are those of the first tensor. A pointwise operator promotes its tensors to one dtype first."""
    values = pytree.tree_leaves([node.meta.get("val") for node in call.node.all_input_nodes])
    dtypes = [each.dtype for each in values if isinstance(each, torch.Tensor)]
    if torch.Tag.pointwise in op.tags and dtypes:
        with suppress(RuntimeError):  # 8-bit floats take no part in promotion.
            return dtype_name(torch.empty(0, dtype=reduce(torch.promote_types, dtypes)))
    return dtype_name(torch.empty(0, dtype=dtypes[0])) if dtypes else None


def device_verdict(key: str, call: Call) -> Verdict:
    verdict, op = backend(key).of_call(call), call.node.target
    if not verdict.ok or not isinstance(op, OpOverload) or (dtype := _computed_dtype(call, op)) is None:
        return verdict
    # The parts' dtypes are not traced, but a call that sees only one dtype gives them that one.
    parts = verdict.into if dtypes_of(call) == [dtype] else ()
    for name in (call.op, *parts):
        if lacks_dtype(name, key.lower(), dtype):
            reason = f"PyTorch's OpInfo declares no {dtype} kernel of {name.partition('.')[0]} for {key}"
            return Verdict("unsupported", reason=reason, stage="run")
    return verdict
