"""This module saves and restores the state of the user's own model, which eager runs advance."""

from collections.abc import Callable, Iterable

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.layouts import is_dense_tensor
from opcarve.capture.state.containers import Snapshot, StateContainer, TensorContents
from opcarve.capture.state.tracking import mutable_weights


def save_state(
    models: Iterable[tuple[ExportedProgram, torch.nn.Module]], python_state: Iterable[StateContainer] = ()
) -> Callable[[], None]:
    """Save all that a run of these programs or modules may change, and return the function that restores it.

    `python_state` comes from the notes of their captures. A module that was made from a program has none.
    """
    containers = list(dict.fromkeys(python_state))
    attributes: list[tuple[torch.nn.Module, str, torch.Tensor]] = []
    for program, module in models:
        containers += [TensorContents("", weight) for weight in mutable_weights(program)]
        # A module that acts otherwise while it is traced may replace tensors that the trace did not.
        for layer in module.modules():
            members = [*layer.named_buffers(recurse=False), *vars(layer).items()]
            attributes += [(layer, name, value) for name, value in members if isinstance(value, torch.Tensor)]
    saved_ids = {id(container.tensor) for container in containers if isinstance(container, TensorContents)}
    unsaved = {tensor for _, _, tensor in attributes if id(tensor) not in saved_ids and is_dense_tensor(tensor)}
    snapshot = Snapshot([*containers, *(TensorContents("", tensor) for tensor in unsaved)])

    def restore() -> None:
        snapshot.restore()
        for layer, name, tensor in attributes:
            setattr(layer, name, tensor)

    return restore
