"""Eager runs advance the user's own model, which must be left as it was found."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch.export import ExportedProgram

from opcarve.capture.calls import overwritten_nodes
from opcarve.capture.signature import weights


def _changeable(program: ExportedProgram) -> Iterator[torch.Tensor]:
    """A parameter is copied only if the program writes to it, since parameters are most of a model."""
    overwritten = overwritten_nodes(program.graph_module)
    written = program.graph_signature.parameters_to_mutate.values()
    yield from (program.state_dict[name] for name in written)
    for node, value in weights(program).items():
        if isinstance(value, torch.Tensor) and (node in overwritten or not isinstance(value, torch.nn.Parameter)):
            yield value


def checkpoint(models: Iterable[tuple[ExportedProgram, torch.nn.Module]]) -> Callable[[], None]:
    """A function that puts back every tensor that a run of these programs or modules may change or replace."""
    tensors: list[torch.Tensor] = []
    attributes: list[tuple[torch.nn.Module, str, torch.Tensor]] = []
    for program, module in models:
        tensors += _changeable(program)
        for owner in module.modules():
            held = [*owner.named_buffers(recurse=False), *vars(owner).items()]
            attributes += [(owner, name, value) for name, value in held if isinstance(value, torch.Tensor)]
    tensors += [value for _, _, value in attributes]
    # An expanded or sparse tensor cannot be written in place.
    saved = {each: each.detach().clone() for each in tensors if each.layout == torch.strided and 0 not in each.stride()}

    def restore() -> None:
        for tensor, before in saved.items():
            if not torch.equal(tensor, before):
                tensor.data.copy_(before)
        for owner, name, value in attributes:
            setattr(owner, name, value)

    return restore


@contextmanager
def replaced(values: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """Inside the block each weight holds another value, such as its quantised form, for eager and its program alike."""
    originals = {weight: weight.data for weight in values}
    try:
        for weight, value in values.items():
            weight.data = value
        yield
    finally:
        for weight, original in originals.items():
            weight.data = original
