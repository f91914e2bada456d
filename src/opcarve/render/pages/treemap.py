"""A build's bytes as the leaves that treemap.js arranges."""

from collections.abc import Iterable
from typing import NamedTuple

from opcarve.common.records.report import Report

_FAMILIES = {
    "matmul": ("matmul", "linear", "mm", "quantize", "multiply", "tile"),
    "convolution": ("conv", "depthwise", "winograd"),
    "attention": ("atten",),
    "reduction": ("norm", "softmax", "reduction"),
}
"""Parts of the names of kernels, C functions and operators."""


class Leaf(NamedTuple):
    by_module: tuple[str, ...]
    by_kernel: tuple[str, ...]
    module: str | None
    kernel: str | None
    family: str
    bytes: float


def family(name: str, otherwise: str = "other") -> str:
    """Kernels of one family share a colour throughout the page."""
    return next((found for found, parts in _FAMILIES.items() if any(part in name for part in parts)), otherwise)


def main_first(operators: Iterable[str], kind: str) -> list[str]:
    """The operators that give a kernel its kind, then those that were fused into it."""
    return sorted(operators, key=lambda op: family(op) != family(kind))


def _module_path(module: str, kernel: str) -> tuple[str, ...]:
    """The script knows a kernel among modules by the NUL before its name."""
    return *filter(None, module.split(".")), f"\0{kernel}"


def _unowned(path: tuple[str, ...], colour: str, size: float) -> Leaf:
    return Leaf(by_module=path, by_kernel=path, module=None, kernel=None, family=colour, bytes=size)


def _with_rest(leaves: list[Leaf], total: int, name: str) -> list[Leaf]:
    rest = _unowned((name,), "runtime", round(total - sum(leaf.bytes for leaf in leaves)))
    return [leaf for leaf in (*leaves, rest) if leaf.bytes > 0]


def of_report(report: Report) -> dict[str, list[Leaf]]:
    """Each list adds up to its file's size. A kernel's code is divided evenly among the modules that share it."""
    if report.build is None:
        return {}
    weights, code = [], []
    for kernel in report.kernels:
        name, colour = kernel.name, family(kernel.kind)
        for module, size in kernel.weight_bytes.items():
            weights.append(
                Leaf(
                    by_module=_module_path(module, name),
                    by_kernel=(name, module or "(top level)"),
                    module=module,
                    kernel=name,
                    family=colour,
                    bytes=size,
                )
            )
        modules = dict.fromkeys(site.module for site in kernel.sites) or [""]
        share = kernel.code_bytes / len(modules)
        code += [
            Leaf(
                by_module=_module_path(module, name),
                by_kernel=(name,),
                module=module,
                kernel=name,
                family=colour,
                bytes=share,
            )
            for module in modules
        ]
    for function, size in report.shared_code.items():
        colour = family(function, "runtime")
        group = "runtime" if colour == "runtime" else "shared by kernels"
        code.append(_unowned((group, function.removeprefix("oc_")), colour, size))
    return {
        "weights": _with_rest(weights, report.build.weight_bytes, "header and padding"),
        "code": _with_rest(code, report.build.code_bytes, "tables and padding"),
    }
