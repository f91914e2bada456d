"""Eager runs advance the user's own model, which must be left as it was found."""

from collections.abc import Callable, Iterable

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.layouts import is_dense_tensor
from opcarve.capture.state.containers import Snapshot, StateContainer, TensorContents
from opcarve.capture.state.tracking import mutable_state


def save_state(
    models: Iterable[tuple[ExportedProgram, torch.nn.Module]], python_state: Iterable[StateContainer] = ()
) -> Callable[[], None]:
    """A function that puts back all that a run of these programs or modules may change."""
    holders: list[StateContainer] = list(python_state)
    attributes: list[tuple[torch.nn.Module, str, torch.Tensor]] = []
    for program, module in models:
        holders += mutable_state(program, ())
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
