"""Which calls have a kernel on a device: by name as native_functions.yaml declares, and by dtype as OpInfo does."""

from contextlib import suppress
from functools import cache, reduce
from pathlib import Path

import torch
import torchgen
from torchgen.gen import parse_native_yaml
from torchgen.model import DispatchKey

from opcarve.capture.calls import Call
from opcarve.capture.core import dtypes_of
from opcarve.catalog.declared import Declared
from opcarve.catalog.opinfo import lacks_dtype
from opcarve.compare import dtype_name
from opcarve.records.verdicts import Verdict
from opcarve.torch_private.graphs import OpOverload, pytree

_EVERY_DEVICE = (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional)


@cache
def backend(key: str) -> Declared:
    folder = Path(torchgen.__file__).parent / "packaged" / "ATen" / "native"
    parsed = parse_native_yaml(str(folder / "native_functions.yaml"), str(folder / "tags.yaml"))
    own = parsed.backend_indices[DispatchKey.parse(key)].index
    general = {name for each in _EVERY_DEVICE for name in parsed.backend_indices[each].index}
    generated = {str(name): function for function in parsed.native_functions for name in function.autogen}
    served, names = own.keys() | general, set()
    for function in parsed.native_functions:
        # A generated variant's kernel is general, but only calls the operator that it was generated from.
        source = generated.get(str(function.func.name), function)
        if source.func.name in own or (source.structured_delegate or source.func.name) in served:
            names.add(f"aten::{function.func.name}")

    def has(op: str) -> bool:
        return op in names or op.startswith("higher_order::")

    return Declared(has, {}, f"no {key} kernel is declared for {{}}", device="meta", functional=False)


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
