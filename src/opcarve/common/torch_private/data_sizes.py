"""This module makes library code traceable where the data decides whether a batch is empty."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses.fake_impls import op_implementations_dict

from opcarve.common.torch_private.symbolic_sizes import depends_on_data
from opcarve.common.torch_private.tracing import exporting

_BATCH_NORM = torch.ops.aten.batch_norm.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _batch_norm(x: torch.Tensor, *others: Any) -> Any:
    """Skip the test for an empty batch, which tracing cannot answer for a data-dependent size."""
    weight, bias, mean, variance, training, momentum, epsilon, _cudnn = others
    if training or not depends_on_data(x.numel()):
        return _BATCH_NORM._op_dk(_COMPOSITE, x, *others)
    return torch.ops.aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, epsilon)[0]


def _batched_nms(boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> Any:
    """Move the classes apart, as torchvision does for up to 1,000 boxes. This runs with torchvision's globals."""
    span = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)]).max() + 1
    return torch.ops.torchvision.nms(boxes + (idxs.to(boxes.dtype) * span)[:, None], scores, iou_threshold)


def _any_size(context: FakeImplCtx, *, min: int = 0, max: int | None = None) -> torch.SymInt:
    """Return a size from 0 up. torch's starts at 2, so a traced `nms` would refuse to keep fewer boxes."""
    return context.new_dynamic_size(min=min, max=max)


def _corrected_fake_kernels() -> dict[Any, Any]:
    """Return fake kernels that mend two faults of torch's.

    It bounds `masked_select` by the tensor before it is broadcast, and mishandles a negative axis of
    `unique_consecutive`.
    """
    aten = torch.ops.aten
    originals = dict(op_implementations_dict)

    def masked_select(mode: Any, op: Any, x: torch.Tensor, mask: torch.Tensor) -> Any:
        with mode:
            x, mask = torch.broadcast_tensors(x, mask)
        return originals[aten.masked_select.default](mode, op, x, mask)

    def unique_consecutive(
        mode: Any, op: Any, x: torch.Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
    ) -> Any:
        return originals[aten.unique_consecutive.default](mode, op, x, inverse, counts, dim and dim % max(x.dim(), 1))

    return {aten.masked_select.default: masked_select, aten.unique_consecutive.default: unique_consecutive}


@contextmanager
def batches_may_be_empty() -> Iterator[None]:
    """Trace batch norm, NMS and selections, within the block, so that they hold for results of any size."""
    with exporting, ExitStack() as stack:
        stack.callback(_BATCH_NORM._dispatch_cache.clear)
        stack.enter_context(patch.dict(_BATCH_NORM.py_kernels, {_COMPOSITE: _batch_norm}))
        _BATCH_NORM._dispatch_cache.clear()
        stack.enter_context(patch.object(FakeImplCtx, "create_unbacked_symint", _any_size))
        stack.enter_context(patch.dict(op_implementations_dict, _corrected_fake_kernels()))
        if module := sys.modules.get("torchvision.ops.boxes"):
            # Models import the function by name, so only a change to the function itself reaches them all.
            function = module.batched_nms
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = _batched_nms.__code__
        yield
