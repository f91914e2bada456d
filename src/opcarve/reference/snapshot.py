"""Eager runs advance the user's own model, which must be left as it was found."""

from collections.abc import Callable, Iterable

import torch
from torch.export import ExportedProgram

from opcarve.capture.state.containers import Snapshot, StateContainer, TensorContents, is_dense_tensor
from opcarve.capture.state.tracking import changeable


def checkpoint(models: Iterable[tuple[ExportedProgram, torch.nn.Module]]) -> Callable[[], None]:
    """A function that puts back all that a run of these programs or modules may change."""
    holders: list[StateContainer] = []
    attributes: list[tuple[torch.nn.Module, str, torch.Tensor]] = []
    for program, module in models:
        holders += changeable(program)
        # A module that acts otherwise while it is traced may replace tensors that the trace did not.
        for owner in module.modules():
            held = [*owner.named_buffers(recurse=False), *vars(owner).items()]
            attributes += [(owner, name, value) for name, value in held if isinstance(value, torch.Tensor)]
    known = {id(each.tensor) for each in holders if isinstance(each, TensorContents)}
    others = {value for _, _, value in attributes if id(value) not in known and is_dense_tensor(value)}
    snapshot = Snapshot([*holders, *(TensorContents("", each) for each in others)])

    def restore() -> None:
        snapshot.restore()
        for owner, name, value in attributes:
            setattr(owner, name, value)

    return restore
