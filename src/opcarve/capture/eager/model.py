"""This module holds a model as it is before export, and names the leaves of its inputs."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opcarve.common.torch_private.graphs import pytree


@dataclass(frozen=True)
class EagerModel:
    """An eager model is a module with its example inputs, and what its source knows about them."""

    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    defaults: Mapping[str, int] = field(default_factory=dict)
    """The inputs that a caller may leave out, with the value that then fills them."""
    linked: Sequence[str] = ()
    """The inputs that share their leading axes, such as tokens and their mask."""
    untrained: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The weights that a checkpoint lacked, which hold random numbers."""

    def leaves(self) -> dict[str, Any]:
        """Return every leaf of the example inputs by name."""
        return named_leaves(self.positional_names(), self.args, self.kwargs)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the leaves that are tensors."""
        return {name: leaf for name, leaf in self.leaves().items() if isinstance(leaf, torch.Tensor)}

    def positional_names(self) -> list[str]:
        """Return the names that `forward` gives to the positional examples. Those in `*args` are numbered."""
        names: list[str] = []
        for parameter in inspect.signature(self.module.forward).parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                names += [f"{parameter.name}_{index}" for index in range(len(self.args) - len(names))]
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                names.append(parameter.name)
        return names[: len(self.args)]


def _key_name(key: Any) -> str:
    """Return the text of a dict's key, a sequence's index or an attribute's name in a pytree path."""
    for attribute in ("key", "idx", "name"):
        if hasattr(key, attribute):
            return str(getattr(key, attribute))
    return str(key)


def path_name(path: Sequence[Any]) -> str:
    """Return a pytree key path as a name: `batch["mask"][0]` becomes `batch_mask_0`."""
    return "_".join(map(_key_name, path))


def unique(names: Sequence[str]) -> list[str]:
    """Return the names, with underscores appended to any that repeats an earlier one."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)


def named_leaves(positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every leaf of the inputs by name, in the order in which the exported graph takes them."""
    arguments = {**dict(zip(positional, args, strict=False)), **kwargs}
    paths_and_leaves, _ = pytree.tree_flatten_with_path(arguments)
    names = unique([path_name(path) for path, _ in paths_and_leaves])
    return dict(zip(names, (leaf for _, leaf in paths_and_leaves), strict=True))
