"""Finds which of a model's stored tensors are learned, and so may have other values in the next build."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import takewhile

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from opcarve.capture.eager.layouts import is_dense_tensor
from opcarve.capture.graph.signature import placeholder_specs, weights
from opcarve.common.torch_private.programs import storage_of
from opcarve.native.ir.dtypes import bits_of
from opcarve.native.ir.lineage import Lineages

_Named = Mapping[str, torch.Tensor]


def _is_uniform(tensor: torch.Tensor) -> bool:
    first = tensor[(0,) * tensor.dim()]
    # The last element settles it for most, without a pass over the whole.
    return bool(tensor[(-1,) * tensor.dim()] == first) and bool((tensor == first).all())


def _learned_tensors(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """Return the parameters by name, and the saved buffers of floats that hold one value throughout.

    A buffer may be a statistic, which starts as zeros or ones, or a fixed table such as a mask, which many layers may
    repeat. Once trained, a statistic is taken for a table, but it then has no repeats to lose either.
    """
    stored, learned = weights(program), {}
    for node, spec in placeholder_specs(program):
        tensor = stored.get(node)
        if tensor is None or not is_dense_tensor(tensor) or not tensor.is_cpu or not tensor.numel():
            continue
        is_parameter = spec.kind is InputKind.PARAMETER or isinstance(tensor, torch.nn.Parameter)
        if is_parameter or (spec.persistent and tensor.is_floating_point() and _is_uniform(tensor)):
            learned[str(spec.target)] = tensor
    return learned


def _is_copy(tensor: torch.Tensor, original: torch.Tensor) -> bool:
    """Return whether two matrices that fill their storages are equal, and too varied to be so by initialisation."""
    layouts = {(x.dtype, x.shape, x.stride(), x.untyped_storage().nbytes()) for x in (tensor, original)}
    if tensor.dim() < 2 or tensor.is_complex() or len(layouts) > 1:
        return False
    fills_storage = tensor.nbytes == tensor.untyped_storage().nbytes()
    return fills_storage and torch.equal(bits_of(tensor), bits_of(original)) and not _is_uniform(tensor)


def _common_suffix_length(name: str, other: str) -> int:
    agreements = (a == b for a, b in zip(reversed(name), reversed(other), strict=False))
    return sum(takewhile(bool, agreements))


def _add_entry(lineages: Lineages, tensors: _Named, earlier: list[tuple[str, torch.Tensor]]) -> None:
    """Add an entry's learned tensors. One that copies an earlier entry's, as those of a `.pt2` file do, is that one."""
    taken = set(map(storage_of, tensors.values()))
    for name, tensor in tensors.items():
        if lineages.of(tensor):
            continue
        originals = {
            other_name: other
            for other_name, other in earlier
            if storage_of(other) not in taken and _is_copy(tensor, other)
        }
        # Of layers that are copies of one another, the one whose name ends most like this one's is meant.
        closest = max(originals, key=partial(_common_suffix_length, name), default="")
        lineages.add(tensor, originals.get(closest))
        taken.add(storage_of(originals.get(closest)))


def find_lineages(programs: Iterable[ExportedProgram]) -> Lineages:
    """Return the lineages of the learned tensors of all the programs of a build."""
    lineages = Lineages()
    earlier: list[tuple[str, torch.Tensor]] = []
    for program in programs:
        tensors = _learned_tensors(program)
        _add_entry(lineages, tensors, earlier)
        earlier += tensors.items()
    return lineages
