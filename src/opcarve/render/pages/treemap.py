"""A build's bytes as the leaves that treemap.js arranges."""

from typing import NamedTuple

from opcarve.records.report import Report

_FAMILIES = {
    "matmul": ("matmul", "matmul_int8", "quantize"),
    "convolution": ("convolution", "depthwise", "winograd"),
    "attention": ("attention",),
    "reduction": ("layer_norm", "softmax", "reduction"),
}


class Leaf(NamedTuple):
    module: str | None
    """None for what belongs to no kernel."""
    kernel: str
    family: str
    bytes: float


def family(kind: str) -> str:
    """Kernels of one family share a colour throughout the page."""
    return next((name for name, kinds in _FAMILIES.items() if kind in kinds), "other")


def _with_rest(leaves: list[Leaf], total: int, name: str) -> list[Leaf]:
    rest = Leaf(None, name, "runtime", round(total - sum(leaf.bytes for leaf in leaves)))
    return [leaf for leaf in (*leaves, rest) if leaf.bytes > 0]


def of_report(report: Report) -> dict[str, list[Leaf]]:
    """Each list adds up to its file's size. A kernel's code is divided evenly among the modules that share it."""
    if report.build is None:
        return {}
    weights, code = [], []
    for kernel in report.kernels:
        colour = family(kernel.kind)
        weights += [Leaf(module, kernel.name, colour, size) for module, size in kernel.weight_bytes.items()]
        modules = dict.fromkeys(site.module for site in kernel.sites) or [""]
        code += [Leaf(module, kernel.name, colour, kernel.code_bytes / len(modules)) for module in modules]
    return {
        "weights": _with_rest(weights, report.build.weight_bytes, "header and padding"),
        "code": _with_rest(code, report.build.code_bytes, "runtime, shared code and tables"),
    }
