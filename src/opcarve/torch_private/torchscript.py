"""The operators of a lite-interpreter model."""

from pathlib import Path

from torch.jit.mobile import _get_model_ops_and_info


def mobile_operators(path: Path) -> list[str]:
    """What the bytecode names. The mobile optimiser may make that differ from the code stored beside it."""
    return sorted(_get_model_ops_and_info(str(path)))
