"""Wraps coremltools' converter. Only macOS can run what it makes."""

import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import coremltools
from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
from torch.export import ExportedProgram


def convert(program: ExportedProgram, folder: Path, ios: int) -> Any:
    """Return the program as an ML program for a version of iOS. Temporary files go in `folder`."""
    # The converter removes its temporary folders only at exit, which a worker never reaches.
    with patch.object(tempfile, "tempdir", str(folder)):
        return coremltools.convert(
            program.run_decompositions({}),  # This ends the training dialect, which the converter refuses.
            convert_to="mlprogram",
            minimum_deployment_target=coremltools.target[f"iOS{ios}"],
            skip_model_load=True,
        )


def translates(op: str) -> bool:
    """Return whether the converter lists `aten::name.overload`, under the name that it derives from an FX node."""
    namespace, _, name = op.partition("::")
    kind = name if namespace in ("aten", "higher_order") else op
    return _TORCH_OPS_REGISTRY.get_func(kind) is not None
