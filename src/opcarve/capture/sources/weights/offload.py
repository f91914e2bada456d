"""This module keeps out of memory the weights that no file holds as they are: decoded, stacked or merged ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from opcarve.common.scratch import Scratch
from opcarve.common.torch_private.graphs import pytree
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.common.torch_private.programs import storage_of

MIN_MAPPED_ELEMENTS = 1 << 16
_CHUNK_ELEMENTS = 1 << 20


def is_large_matrix(tensor: Tensor) -> bool:
    """Return whether a weight is worth keeping in a file."""
    return tensor.dim() > 1 and tensor.numel() >= MIN_MAPPED_ELEMENTS and tensor.is_floating_point()


def _narrowest(tensor: Tensor) -> Tensor:
    """Return the tensor in 16 bits if that loses nothing, and otherwise as it is."""
    if tensor.dtype == torch.float32:
        chunks = tensor.reshape(-1).split(_CHUNK_ELEMENTS)
        for dtype in (torch.bfloat16, torch.float16):
            if all(torch.equal(chunk.to(dtype).float(), chunk) for chunk in chunks):
                return tensor.to(dtype)
    return tensor


class DiskOffload:
    """A DiskOffload moves one model's computed weights into a temporary file, from which they are mapped."""

    def __init__(self) -> None:
        self._scratch = Scratch(0)
        self._deferred: set[object] = set()
        """The storages of the tensors that are joined from their parts whenever they are read."""

    def spill(self, tensor: Tensor) -> Tensor:
        """Return a tensor with the same values that takes no memory, or the tensor itself if it is small or mapped."""
        is_mapped = isinstance(tensor, MappedTensor)
        if not is_large_matrix(tensor) or tensor.is_meta:
            return tensor
        if isinstance(tensor, MappedTensor) and not tensor.is_written and storage_of(tensor) not in self._deferred:
            return tensor
        stored = tensor.detach().stored() if is_mapped else tensor.detach()  # type: ignore[attr-defined]
        return self._scratch.spill(_narrowest(stored), tensor.dtype)

    def spill_weights(self, module: nn.Module) -> None:
        """Replace each large parameter or buffer that takes memory. Those that were tied within `module` stay tied."""
        replacements: dict[Tensor, Tensor] = {}
        for layer in module.modules():
            options = {"recurse": False, "remove_duplicate": False}
            for name, weight in [*layer.named_parameters(**options), *layer.named_buffers(**options)]:  # type: ignore[arg-type]
                if weight not in replacements and (spilled := self.spill(weight)) is not weight:
                    is_parameter = isinstance(weight, nn.Parameter)
                    replacements[weight] = nn.Parameter(spilled, weight.requires_grad) if is_parameter else spilled
                if weight in replacements:
                    setattr(layer, name, replacements[weight])

    def defer_join(self, join: Callable[[Sequence[Tensor]], Tensor], parts: Sequence[Tensor]) -> Tensor:
        """Return a stack or a concatenation without computing it, since the next step may join it to another."""

        def compute() -> Tensor:
            return join([part.stored() if isinstance(part, MappedTensor) else part for part in parts]).contiguous()

        header = join([torch.empty(part.shape, dtype=part.dtype, device="meta") for part in parts])
        joined = MappedTensor.of(compute, header.shape, header.dtype)
        self._deferred.add(storage_of(joined))
        return joined

    @contextmanager
    def converting(self) -> Iterator[None]:
        """Keep out of memory what a loader makes of mapped tensors. Its model must then go to `spill_weights`."""
        with _Converting(self):
            yield


class _Converting(TorchFunctionMode):
    """transformers stacks a layer's experts as it loads them, and fuses, splits or transposes some other weights."""

    def __init__(self, offload: DiskOffload) -> None:
        super().__init__()
        self._offload = offload

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = pytree.tree_leaves((args, kwargs))
        if not any(isinstance(argument, MappedTensor) for argument in arguments):
            return func(*args, **kwargs)
        if func in (torch.stack, torch.cat) and args and "out" not in kwargs:
            parts, *others = args
            return self._offload.defer_join(partial(_join, func, others, kwargs), list(parts))
        result = func(*args, **kwargs)
        is_new = type(result) is Tensor and not any(result is argument for argument in arguments)
        return self._offload.spill(result) if is_new else result


def _join(func: Callable[..., Tensor], args: Sequence[Any], kwargs: Any, parts: Sequence[Tensor]) -> Tensor:
    return func(parts, *args, **kwargs)
