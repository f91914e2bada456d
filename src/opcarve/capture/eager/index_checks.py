"""This module makes eager raise on synthetic inputs with which an operator would otherwise read stray memory."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

_ROI_OPERATORS = tuple(f"torchvision.{name}" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"))


class _RoiChecks(TorchFunctionMode):
    """This mode checks the boxes of torchvision's RoI operators, whose first column is an index into the batch."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if str(function).startswith(_ROI_OPERATORS) and len(args) > 1 and type(args[1]) is torch.Tensor:
            images, boxes = args[:2]
            image_indices = boxes[:, 0]
            if not ((image_indices > -1) & (image_indices < len(images))).all() or not torch.isfinite(boxes).all():
                raise IndexError("a box is not finite, or the number of its image is out of range")
        return function(*args, **(kwargs or {}))


def checking_indices(program: ExportedProgram) -> AbstractContextManager[Any]:
    """Return the scope in which to run the module that `program` was exported from."""
    graphs = (module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    has_roi_calls = any(str(node.target).startswith(_ROI_OPERATORS) for graph in graphs for node in graph.nodes)
    return _RoiChecks() if has_roi_calls else nullcontext()
