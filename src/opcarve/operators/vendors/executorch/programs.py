"""Wraps ExecuTorch's lowering, with no delegate, and the runtime in its wheel."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from executorch import exir
from executorch.exir.dialects.edge.op.api import to_variant
from executorch.exir.tracer import _default_decomposition_table
from executorch.exir.verification.verifier import EXIRATenDialectVerifier, SpecViolationError
from executorch.runtime import Runtime
from torch.export import ExportedProgram
from torchgen.model import SchemaKind

from opcarve.capture.graph.calls import op_name
from opcarve.operators.vendors.reasons import tidy

_LOG_LINE = re.compile(r"\[\w+\.(cpp|h):\d+\]")
_CHATTER = re.compile(r"\[(cpuinfo_utils|threadpool|program)\.cpp")


def lower(program: ExportedProgram) -> Any:
    """Return an `ExecutorchProgramManager`, whose `.buffer` is the `.pte` file and `.exported_program()` its graph."""
    return exir.to_edge(program).to_executorch()


def load(buffer: bytes) -> Any:
    """Return the `forward` method of a `.pte` file, with fresh state."""
    program = Runtime.get().load_program(buffer)
    method = program.load_method("forward")
    method.owners = buffer, program  # The method points into both, and keeps neither alive.
    return method


def _dense_copy(value: Any) -> Any:
    """Copy a tensor into one of the two layouts that the runtime takes. The runtime may write to its inputs."""
    if not isinstance(value, torch.Tensor):
        return value
    channels_last = not value.is_contiguous() and value.is_contiguous(memory_format=torch.channels_last)
    return value.detach().clone(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def run(method: Any, inputs: Sequence[Any]) -> list[Any]:
    """Run on every leaf of the inputs. Inputs that the model modifies come back first, before its outputs."""
    return list(method.execute([_dense_copy(value) for value in inputs]))


def split_results(results: list[Any], output_count: int) -> tuple[list[Any], list[Any]]:
    """Split a run's results into the modified inputs and the model's own outputs."""
    boundary = len(results) - output_count
    return results[:boundary], results[boundary:]


def kernels() -> frozenset[str]:
    """Return the out-variants and primitives that the runtime has."""
    return frozenset(Runtime.get().operator_registry.operator_names)


@cache
def decompositions() -> dict[Any, Any]:
    """Return the table that `to_edge` applies."""
    return dict(_default_decomposition_table().materialize())


def out_variant(op: Any) -> str | None:
    """Return the name of the kernel that a functional operator is lowered to."""
    try:
        return op_name(to_variant(op, SchemaKind.out))
    except Exception:  # It raises several kinds, for schemas that torchgen cannot parse or that have no out-variant.
        return None


def passes_verifier(op: Any) -> bool:
    """Return whether `to_edge` lets the operator through: it is in core ATen, or among the exceptions."""
    try:
        EXIRATenDialectVerifier().check_valid_op(op)
    except SpecViolationError:
        return False
    return True


def explain(error: Exception, log: str) -> str:
    """Return the cause of a failure from the runtime's log, since what it raises has only an error code."""
    if missing := re.findall(r"Missing operator: \[\d+\] (\S+)", log):
        return f"the runtime has no kernel {', '.join(dict.fromkeys(missing))}"
    causes = [line for line in log.splitlines() if _LOG_LINE.match(line) and not _CHATTER.match(line)]
    return tidy(causes[0] if causes else str(error))
