"""ExecuTorch's lowering, with no delegate, and the runtime in its wheel."""

from collections.abc import Sequence
from typing import Any

import torch
from executorch import exir
from executorch.runtime import Runtime
from torch.export import ExportedProgram


def lower(program: ExportedProgram) -> Any:
    """The `ExecutorchProgramManager`: `.buffer` is the `.pte` file and `.exported_program()` its graph."""
    return exir.to_edge(program).to_executorch()


def load(buffer: bytes) -> Any:
    """The `forward` method of a `.pte` file, with fresh state."""
    return Runtime.get().load_program(buffer).load_method("forward")


def _dense(value: Any) -> Any:
    """The runtime takes two layouts only, and may write to its inputs."""
    if not isinstance(value, torch.Tensor):
        return value
    channels_last = not value.is_contiguous() and value.is_contiguous(memory_format=torch.channels_last)
    return value.detach().clone(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def run(method: Any, inputs: Sequence[Any]) -> list[Any]:
    """Run on every leaf of the inputs. Inputs that the model modifies come back first, before its outputs."""
    return list(method.execute([_dense(value) for value in inputs]))


def kernels() -> frozenset[str]:
    """The out-variants and primitives that the runtime has."""
    return frozenset(Runtime.get().operator_registry.operator_names)
