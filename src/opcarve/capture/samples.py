"""Inputs of other sizes than the examples', so that a dynamic axis is really exercised."""

from typing import Any

import torch
from torch.export import ExportedProgram

from opcarve.capture.signature import user_inputs
from opcarve.capture.sizes import resized


def _other_size(example: int, low: int, high: float, step: int) -> int:
    """A size near the example's. Export assumes two or more, whatever the range says."""
    return next((size for size in (example + step, example + 1, example - 1) if max(low, 2) <= size <= high), example)


def samples_of(program: ExportedProgram, leaves: list[Any]) -> list[list[Any]]:
    """The examples, and one more set with every dynamic axis resized."""
    values = [node.meta.get("val") for node in user_inputs(program)]
    shapes = [value.shape if isinstance(value, torch.Tensor) else () for value in values]
    sizes: dict[Any, int] = {}
    for shape, leaf in zip(shapes, leaves, strict=True):
        for axis, size in enumerate(shape):
            symbol = size.node.expr if isinstance(size, torch.SymInt) else None
            if symbol is not None and symbol.is_Symbol and symbol not in sizes:
                limits = program.range_constraints.get(symbol)
                low, high = (int(limits.lower), float(limits.upper)) if limits else (2, float("inf"))
                # Different steps keep apart two axes that are equal in the examples by chance.
                sizes[symbol] = _other_size(leaf.shape[axis], low, high, step=len(sizes) + 1)

    def resize(leaf: Any, shape: Any) -> Any:
        wanted = [size.node.expr.subs(sizes) if isinstance(size, torch.SymInt) else size for size in shape]
        known = [
            leaf.shape[axis] if getattr(size, "free_symbols", ()) else int(size) for axis, size in enumerate(wanted)
        ]
        return resized(leaf, known) if shape else leaf

    return [leaves, list(map(resize, leaves, shapes))] if sizes else [leaves]
