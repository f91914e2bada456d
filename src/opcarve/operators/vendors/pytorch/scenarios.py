"""Defines the inputs and settings that a model is traced with. Each may send a kernel down another path."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opcarve.capture.eager.resize import resized
from opcarve.common.torch_private.graphs import pytree

GIVEN = "the given inputs"
"""This is the label of the user's own inputs."""
BATCHES = (1, 2, 16)
"""Convolution changes kernel above a batch of 1, and again at 16."""


@dataclass(frozen=True)
class Inputs:
    """These are the arguments of one run, with the label that messages give it."""

    label: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def changed(self, label: str, change: Callable[[torch.Tensor], torch.Tensor]) -> "Inputs":
        """Return the inputs under a new label, with `change` applied to each tensor."""
        return Inputs(label, *pytree.tree_map_only(torch.Tensor, change, (self.args, dict(self.kwargs))))

    def tensors(self) -> list[torch.Tensor]:
        """Return the tensors among the arguments, at any depth."""
        return [leaf for leaf in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]


def _use_onednn(enabled: bool) -> None:
    """Switch oneDNN on or off. Assigning the flag would raise once torch's own test helpers have been imported."""
    torch.backends.mkldnn.set_flags(enabled, _fp32_precision=None)


@dataclass(frozen=True)
class Setting:
    """A setting holds the global switches of torch that choose between kernels."""

    label: str
    onednn: bool
    threads: int

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply the setting for the length of the block."""
        onednn, threads = bool(torch.backends.mkldnn.enabled), torch.get_num_threads()
        try:
            _use_onednn(self.onednn)
            torch.set_num_threads(self.threads)
            yield
        finally:
            _use_onednn(onednn)
            torch.set_num_threads(threads)


# The number of threads decides between convolution kernels, and the profiler does not see into worker threads.
SETTINGS = (
    Setting("oneDNN on", onednn=True, threads=2),
    Setting("oneDNN on, one thread", onednn=True, threads=1),
    Setting("oneDNN off", onednn=False, threads=1),
)


class AxisResize(NamedTuple):
    """A resize gives a new size to one axis of every tensor that has the old size there."""

    axis: int
    old: int
    new: int


def _with_axis(inputs: Inputs, label: str, axis: int, old: int, new: int) -> Inputs:
    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() <= axis or tensor.shape[axis] != old:
            return tensor
        shape = list(tensor.shape)
        shape[axis] = new
        return resized(tensor, shape)

    return inputs.changed(label, resize)


def _may_be_padded(tensor: torch.Tensor) -> bool:
    """Return whether a tensor could be tokens or their mask."""
    return not tensor.is_floating_point() and not tensor.is_complex() and tensor.dim() > 0 and tensor.shape[-1] > 1


def _padded(tensor: torch.Tensor) -> torch.Tensor:
    """Return such a tensor with the second half of each row zeroed."""
    if not _may_be_padded(tensor):
        return tensor
    tensor = tensor.clone()
    tensor[..., (tensor.shape[-1] + 1) // 2 :] = 0
    return tensor


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def other_inputs(
    given: Inputs, batches: Sequence[int], optional: Sequence[str] = (), resizes: Sequence[AxisResize] = ()
) -> Iterator[Inputs]:
    """Yield the given inputs at other sizes, padded, channels last, and without those that `optional` names."""
    tensors = given.tensors()
    batch = next((tensor.shape[0] for tensor in tensors if tensor.dim()), None)
    bases = [given]
    if batch is not None:
        yield from (_with_axis(given, f"batch {size}", 0, batch, size) for size in sorted({*batches} - {batch}))
        other_batch = 2 if batch == 1 else 1
        bases.append(_with_axis(given, f"batch {other_batch}", 0, batch, other_batch))
    for axis, old, new in resizes:
        yield _with_axis(given, f"size {new} on axis {axis}", axis, old, new)
    for base in bases:
        # Language models skip their mask when it is all ones.
        if any(map(_may_be_padded, tensors)):
            yield base.changed(f"{base.label}, padded with zeros", _padded)
        if any(tensor.dim() == 4 for tensor in tensors):
            yield base.changed(f"{base.label}, channels last", _channels_last)
        if optional:
            required = {name: value for name, value in base.kwargs.items() if name not in optional}
            yield Inputs(f"{base.label}, without optional inputs", base.args, required)
