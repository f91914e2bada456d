"""Calls in eager PyTorch by which capture tests what it has made, and inputs for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opcarve.capture.eager.layouts import is_strided
from opcarve.capture.sizes import resized
from opcarve.common.compare import RTOL, compare, dtype_name
from opcarve.common.torch_private.graphs import pytree

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's arguments and keywords."""


def clone_tensors(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


def call_repeatably(function: Callable[..., Any], inputs: Inputs) -> list[Any]:
    """The leaves of the result, then those of the inputs after the call. Every call draws the same random numbers."""
    args, kwargs = own = clone_tensors(inputs)
    given = pytree.tree_leaves(own)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return clone_tensors([*pytree.tree_leaves(function(*args, **kwargs)), *given])  # type: ignore[no-any-return]


def results_agree(firsts: Sequence[Any], seconds: Sequence[Any]) -> bool:
    """Whether two results differ by no more than rounding."""
    return len(firsts) == len(seconds) and all(map(_leaves_agree, firsts, seconds))


def _leaves_agree(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if not isinstance(first, torch.Tensor):
        return not isinstance(first, int | float | str) or repr(first) == repr(second)
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.is_meta or not is_strided(first) or first.is_quantized:
        return True
    if first.is_floating_point() and dtype_name(first) not in RTOL:
        first, second = first.float(), second.float()
    return compare(first.cpu(), second.cpu()).problem is None


def perturbed(inputs: Inputs, direction: int, *, integers: bool) -> Inputs:
    """Other values. Floats move up or down, as `direction` says; integers become zeros, which are safe as indices."""
    generator = torch.Generator().manual_seed(0)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if not is_strided(tensor) or tensor.is_meta or not tensor.numel():
            return tensor
        if tensor.is_floating_point():
            noise = torch.rand(tensor.shape, generator=generator).to(tensor.device)
            wide = tensor.detach().double()
            return (wide + direction * (noise + 0.5) * (float(wide.abs().max()) or 1)).to(tensor.dtype)
        return torch.full_like(tensor, 0 if tensor.any() else 1) if integers else tensor

    moved: Inputs = pytree.tree_map_only(torch.Tensor, move, inputs)
    return moved


def with_axes(inputs: Inputs, leaves: Mapping[str, Any], sizes: Mapping[tuple[str, int], int]) -> Inputs:
    """The inputs with some axes resized. `leaves` has their leaves by name."""

    def resize(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return resized(tensor, [sizes.get((name, axis), size) for axis, size in enumerate(tensor.shape)])

    changed = [resize(name, leaf) if isinstance(leaf, torch.Tensor) else leaf for name, leaf in leaves.items()]
    result: Inputs = pytree.tree_unflatten(changed, pytree.tree_structure(inputs))
    return result
