"""Says what to tell each runtime's build, so that a list takes effect."""

import shlex
from pathlib import Path

from opcarve.operators.oplists.lists import OpList


def cmake_path(out: Path) -> Path:
    """Return where the ExecuTorch list at `out` goes in the form that its CMake reads."""
    return out.with_name(f"{out.stem}.cmake.yaml")


def kernel_names(oplist: OpList) -> list[str]:
    """Return the names in an ExecuTorch list without the primitives, which are registered apart from the kernels."""
    from opcarve.operators.vendors.executorch.selection import is_primitive

    return [name for name in oplist.entries if not is_primitive(name)]


def build_settings(oplist: OpList, out: Path | None) -> tuple[str, ...]:
    """Return the build's arguments, quoted for a shell. `out` is where the list was written, if anywhere."""
    path = shlex.quote(str(out.absolute())) if out else "FILE"
    if oplist.runtime == "pytorch":
        # Without TRACING_BASED, the build never gives the list to torchgen.
        return f"-DSELECTED_OP_LIST={path}", "-DTRACING_BASED=ON"
    if oplist.runtime == "onnxruntime":
        return f"--include_ops_by_config {path}", "--enable_reduced_operator_type_support"
    if out:
        return (f"-DEXECUTORCH_SELECT_OPS_YAML={shlex.quote(str(cmake_path(out).absolute()))}",)
    return (f"-DEXECUTORCH_SELECT_OPS_LIST={shlex.quote(','.join(kernel_names(oplist)))}",)
