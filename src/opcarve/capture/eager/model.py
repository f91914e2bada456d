"""A model before export: a module, its example inputs, and what is known of them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opcarve.common.torch_private.graphs import pytree


@dataclass(frozen=True)
class EagerModel:
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    defaults: Mapping[str, int] = field(default_factory=dict)
    """Inputs that a caller may leave out, with the value that then fills them."""
    linked: Sequence[str] = ()
    """Inputs that share their leading axes, such as tokens and their mask."""
    untrained: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Weights that a checkpoint lacked, and that hold random numbers."""

    def leaves(self) -> dict[str, Any]:
        return named_leaves(self.positional_names(), self.args, self.kwargs)

    def positional_names(self) -> list[str]:
        names: list[str] = []
        for parameter in inspect.signature(self.module.forward).parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                names += [f"{parameter.name}_{place}" for place in range(len(self.args) - len(names))]
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                names.append(parameter.name)
        return names[: len(self.args)]


def path_name(path: Sequence[Any]) -> str:
    """A pytree key path as a name: `batch["mask"][0]` is `batch_mask_0`."""
    return "_".join(str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", key)))) for key in path)


def unique(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)


def named_leaves(positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every leaf of the inputs by name, in the order that the exported graph takes them."""
    paths = pytree.tree_flatten_with_path({**dict(zip(positional, args, strict=False)), **kwargs})[0]
    return dict(zip(unique([path_name(path) for path, _ in paths]), (leaf for _, leaf in paths), strict=True))
