"""This module divides a build's bytes into the leaves that treemap.js arranges."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opcarve.common.records.metrics import KernelCost
from opcarve.common.records.report import Report

_FAMILIES = {
    "matmul": ("matmul", "linear", "mm", "quantize", "multiply", "tile"),
    "convolution": ("conv", "depthwise", "winograd"),
    "attention": ("atten",),
    "reduction": ("norm", "softmax", "reduction"),
}
"""A kernel, a C function or an operator belongs to the first family of which its name holds a fragment."""
_KERNEL_MARK = "\0"
"""The script tells a kernel from the modules around it by this character before its name."""


class Leaf(NamedTuple):
    """A leaf is some bytes, with its path from the root in both groupings. The script reads the fields by position."""

    by_module: tuple[str, ...]
    by_kernel: tuple[str, ...]
    module: str | None
    kernel: str | None
    family: str
    bytes: float


def family(name: str, otherwise: str = "other") -> str:
    """Return the family that a name belongs to. A family has one colour throughout the page."""
    for family_name, fragments in _FAMILIES.items():
        if any(fragment in name for fragment in fragments):
            return family_name
    return otherwise


def main_first(operators: Iterable[str], kind: str) -> list[str]:
    """Return the operators that give a kernel its kind, followed by those that were fused into it."""
    return sorted(operators, key=lambda op: family(op) != family(kind))


def _kernel_leaf(kernel: KernelCost, module: str, by_kernel: tuple[str, ...], size: float) -> Leaf:
    by_module = *filter(None, module.split(".")), _KERNEL_MARK + kernel.name
    return Leaf(by_module, by_kernel, module, kernel.name, family(kernel.kind), size)


def _shared_leaf(path: tuple[str, ...], family_name: str, size: float) -> Leaf:
    """Return a leaf for bytes that belong to no kernel and no module."""
    return Leaf(by_module=path, by_kernel=path, module=None, kernel=None, family=family_name, bytes=size)


def _weight_leaves(report: Report) -> Iterator[Leaf]:
    for kernel in report.kernels:
        for module, size in kernel.weight_bytes.items():
            yield _kernel_leaf(kernel, module, (kernel.name, module or "(top level)"), size)


def _code_leaves(report: Report) -> Iterator[Leaf]:
    """Yield the leaves of the code. A kernel's code is divided evenly among the modules that share it."""
    for kernel in report.kernels:
        modules = list(dict.fromkeys(site.module for site in kernel.sites)) or [""]
        for module in modules:
            yield _kernel_leaf(kernel, module, (kernel.name,), kernel.code_bytes / len(modules))
    for function, size in report.shared_code.items():
        family_name = family(function, otherwise="runtime")
        group = "runtime" if family_name == "runtime" else "shared by kernels"
        yield _shared_leaf((group, function.removeprefix("oc_")), family_name, size)


def _with_remainder(leaves: list[Leaf], file_bytes: int, name: str) -> list[Leaf]:
    """Add a leaf for the bytes of the file that no other has, and drop the empty ones."""
    remainder = _shared_leaf((name,), "runtime", round(file_bytes - sum(leaf.bytes for leaf in leaves)))
    return [leaf for leaf in (*leaves, remainder) if leaf.bytes > 0]


def of_report(report: Report) -> dict[str, list[Leaf]]:
    """Return the leaves of the `weights` and of the `code`. Each list adds up to the size of its file."""
    if report.build is None:
        return {}
    return {
        "weights": _with_remainder(list(_weight_leaves(report)), report.build.weight_bytes, "header and padding"),
        "code": _with_remainder(list(_code_leaves(report)), report.build.code_bytes, "tables and padding"),
    }
