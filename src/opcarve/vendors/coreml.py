"""coremltools' converter. Only macOS can run what it makes."""

from typing import Any

import coremltools
from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
from coremltools.converters.mil.frontend.torch.utils import sanitize_op_kind
from torch.export import ExportedProgram


def convert(program: ExportedProgram) -> Any:
    """An ML program. The converter refuses the training dialect, which an empty decomposition leaves."""
    return coremltools.convert(program.run_decompositions({}), convert_to="mlprogram", skip_model_load=True)


def translates(op: str) -> bool:
    """Whether the converter lists `aten::name.overload`. It looks a name up without its overload."""
    namespace, _, name = op.partition(".")[0].partition("::")
    kind = name if namespace in ("aten", "python", "higher_order") else f"{namespace}::{name}"
    return _TORCH_OPS_REGISTRY.get_func(sanitize_op_kind(kind)) is not None
