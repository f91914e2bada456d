"""This module makes the repeatable eager calls with which capture tests its programs, and varies their inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opcarve.capture.eager.layouts import is_strided
from opcarve.common.compare import RTOL, compare, dtype_name
from opcarve.common.torch_private.graphs import pytree

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""The inputs of a call are its positional and its keyword arguments."""


def clone_tensors(value: Any) -> Any:
    """Return a pytree with a detached copy of every tensor in it."""
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


def call_repeatably(function: Callable[..., Any], inputs: Inputs) -> list[Any]:
    """Call a function on a copy of the inputs, always with the same random numbers.

    Return the leaves of the result, followed by those of the inputs as the call left them.
    """
    args, kwargs = clone_tensors(inputs)
    input_leaves = pytree.tree_leaves((args, kwargs))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        leaves: list[Any] = clone_tensors([*pytree.tree_leaves(function(*args, **kwargs)), *input_leaves])
    return leaves


def results_agree(firsts: Sequence[Any], seconds: Sequence[Any]) -> bool:
    """Return whether the leaves of two results differ by no more than rounding."""
    return len(firsts) == len(seconds) and all(map(_leaves_agree, firsts, seconds))


def _leaves_agree(first: Any, second: Any) -> bool:
    """Compare two leaves. Values that cannot be read, such as those of an arbitrary object, are taken to agree."""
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
    """Return inputs with other values. Floats move up or down, as a `direction` of 1 or -1 says.

    With `integers`, those become zeros, which are safe as indices, or ones if they are all zeros already.
    """
    generator = torch.Generator().manual_seed(0)

    def perturb(tensor: torch.Tensor) -> torch.Tensor:
        if not is_strided(tensor) or tensor.is_meta or not tensor.numel():
            return tensor
        if tensor.is_floating_point():
            noise = torch.rand(tensor.shape, generator=generator).to(tensor.device)
            values = tensor.detach().double()
            magnitude = float(values.abs().max()) or 1
            return (values + direction * (noise + 0.5) * magnitude).to(tensor.dtype)
        if not integers:
            return tensor
        return torch.zeros_like(tensor) if tensor.any() else torch.ones_like(tensor)

    new_inputs: Inputs = pytree.tree_map_only(torch.Tensor, perturb, inputs)
    return new_inputs
