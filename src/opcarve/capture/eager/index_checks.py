"""Eager on invented inputs, where an operator would read stray memory instead of raising."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

_ON_REGIONS = tuple(f"torchvision.{name}" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"))


class _CheckingRegions(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if str(function).startswith(_ON_REGIONS) and len(args) > 1 and type(args[1]) is torch.Tensor:
            images, boxes = args[:2]
            if not ((boxes[:, 0] > -1) & (boxes[:, 0] < len(images))).all() or not torch.isfinite(boxes).all():
                raise IndexError("a box is not finite, or the number of its image is out of range")
        return function(*args, **(kwargs or {}))


def checking_indices(program: ExportedProgram) -> AbstractContextManager[Any]:
    """For runs of the module that `program` was exported from."""
    graphs = (each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
    needed = any(str(node.target).startswith(_ON_REGIONS) for graph in graphs for node in graph.nodes)
    return _CheckingRegions() if needed else nullcontext()
