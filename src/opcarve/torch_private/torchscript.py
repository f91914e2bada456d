"""TorchScript files, whose loader torch 2.16 no longer exports, and the operators of a lite-interpreter model."""

from pathlib import Path
from typing import Any

from torch.jit._serialization import jit_module_from_flatbuffer, load
from torch.jit.mobile import _export_operator_list, _load_for_lite_interpreter


def load_script(path: Path, *, flatbuffer: bool) -> Any:
    return jit_module_from_flatbuffer(path) if flatbuffer else load(path, map_location="cpu")


def mobile_operators(path: Path) -> list[str]:
    """What the bytecode names. The mobile optimiser may make that differ from the code stored beside it."""
    return sorted(_export_operator_list(_load_for_lite_interpreter(str(path), map_location="cpu")))
