"""Which operators have a kernel on a device, as torchgen's native_functions.yaml declares."""

from functools import cache
from pathlib import Path

import torchgen
from torchgen.gen import parse_native_yaml
from torchgen.model import DispatchKey

from opcarve.catalog.declared import Declared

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
