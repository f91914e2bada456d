"""The operators of a lite-interpreter model, in its zip or its flatbuffer form."""

from pathlib import Path

from torch.jit.mobile import _export_operator_list, _load_for_lite_interpreter


def mobile_operators(path: Path) -> list[str]:
    """What the bytecode names. The mobile optimiser may make that differ from the code stored beside it."""
    return sorted(_export_operator_list(_load_for_lite_interpreter(str(path), map_location="cpu")))
