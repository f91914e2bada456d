"""This module finds which tensors of the programs in one `.pt2` file were one tensor before it was saved.

The file holds a copy for every program, and does not say. For tensors that are only read it matters little,
since the compiler stores equal matrices of different entries once. For those that a program writes, the names decide,
and the user is told.
"""

import hashlib
import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.export import ExportedProgram

from opcarve.capture.eager.layouts import is_dense_tensor
from opcarve.capture.graph.signature import state_of
from opcarve.common.torch_private.mapped import MappedTensor
from opcarve.common.torch_private.programs import storage_of
from opcarve.errors import InputError, listed

log = logging.getLogger(__name__)

_REMEDY = "give a factory that returns the modules in a dict, where what they share is known"


@dataclass(frozen=True, eq=False)
class _SavedTensor:
    entry: str
    path: tuple[str, ...]
    """The parts of its dotted name."""
    tensor: torch.Tensor
    is_written: bool
    """Whether its program writes to its storage, through this tensor or another."""

    def __str__(self) -> str:
        return f"{self.entry}'s {'.'.join(self.path)}"

    @cached_property
    def fingerprint(self) -> tuple[object, ...]:
        """Return a value that is the same for two copies of one tensor. A view is saved with its whole storage."""
        tensor = self.tensor
        storage = (tensor.stored() if isinstance(tensor, MappedTensor) else tensor).untyped_storage()
        storage_bytes = torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy()
        layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return *layout, hashlib.sha256(storage_bytes.data).digest()


_Pair = tuple[_SavedTensor, _SavedTensor]


def _saved_tensors(entry: str, program: ExportedProgram) -> list[_SavedTensor]:
    written = {storage_of(tensor) for tensor in state_of(program)}
    return [
        _SavedTensor(entry, tuple(name.split(".")), value, storage_of(value) in written)
        for name, value in {**program.state_dict, **program.constants}.items()
        if is_dense_tensor(value)
    ]


def _common_suffix_length(pair: _Pair) -> int:
    """Return how many parts the names share at their ends. An entry may hold a module under a name of its own."""
    left, right = pair
    length = 0
    for left_part, right_part in zip(reversed(left.path), reversed(right.path), strict=False):
        if left_part != right_part:
            break
        length += 1
    return length


def _module_tensors(member: _SavedTensor, tensors: list[_SavedTensor]) -> dict[tuple[str, ...], _SavedTensor]:
    """Return the tensors of the module that holds `member`, by their names within it."""
    prefix = member.path[:-1]
    return {saved.path[len(prefix) :]: saved for saved in tensors if saved.path[: len(prefix)] == prefix}


def _candidate_pairs(lefts: list[_SavedTensor], rights: list[_SavedTensor]) -> tuple[list[_Pair], list[_Pair]]:
    """Pair two programs' tensors of one name and shape, of which at least one is written.

    Return the pairs whose modules hold the same values, and then the others.
    """
    agreeing: list[_Pair] = []
    differing: list[_Pair] = []
    for left, right in itertools.product(lefts, rights):
        is_alike = left.path[-1] == right.path[-1] and left.tensor.shape == right.tensor.shape
        if is_alike and (left.is_written or right.is_written):
            left_module, right_module = _module_tensors(left, lefts), _module_tensors(right, rights)
            common_names = left_module.keys() & right_module.keys()
            agree = all(left_module[name].fingerprint == right_module[name].fingerprint for name in common_names)
            (agreeing if agree else differing).append((left, right))
    return agreeing, differing


def _storages(pair: _Pair) -> list[object]:
    return [storage_of(saved.tensor) for saved in pair]


def _best_pairs(candidates: list[_Pair], label: str) -> list[_Pair]:
    """Choose pairs so that no tensor is in two, longest common name first. A tie is refused."""
    pairs = []
    while candidates:
        best = max(candidates, key=_common_suffix_length)
        rivals = [pair for pair in candidates if not set(pair).isdisjoint(best)]
        for rival in rivals:
            # A rival on the same storages is the same tensor under another name.
            if _storages(rival) != _storages(best) and _common_suffix_length(rival) == _common_suffix_length(best):
                names = ", ".join(dict.fromkeys(map(str, (*best, *rival))))
                raise InputError(f"{label} does not say which of {names} are one buffer; {_REMEDY}")
        pairs.append(best)
        candidates = [pair for pair in candidates if pair not in rivals]
    return pairs


def _share_storage(kept: _SavedTensor, moved: _SavedTensor, all_tensors: list[torch.Tensor]) -> None:
    """Put `moved` on the storage of `kept`, and with it every tensor that shares its own."""
    storage = kept.tensor.untyped_storage()
    views = [tensor for tensor in all_tensors if storage_of(tensor) == storage_of(moved.tensor)]
    for view in views:
        view.data = view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())


def share_written_buffers(programs: Mapping[str, ExportedProgram], label: str) -> None:
    """Give the copies of every written buffer one storage again, by which the compiler knows that they are one."""
    by_program = [_saved_tensors(entry, program) for entry, program in programs.items()]
    shared: list[_Pair] = []
    separate: list[_Pair] = []
    for lefts, rights in itertools.combinations(by_program, 2):
        agreeing, differing = _candidate_pairs(lefts, rights)
        pairs = _best_pairs(agreeing, label)
        paired = {saved for pair in pairs for saved in pair}
        shared += pairs
        separate += [pair for pair in differing if paired.isdisjoint(pair)]
    all_tensors = [saved.tensor for tensors in by_program for saved in tensors]
    for kept, moved in shared:
        _share_storage(kept, moved, all_tensors)
    if shared:
        names = list(dict.fromkeys(".".join(kept.path) for kept, _ in shared))
        log.warning("the entries of %s are taken to share %s; if they do not, %s", label, listed(names), _REMEDY)
    if separate:
        log.warning("%s and %s are kept apart, since their modules differ; if they are one, %s", *separate[0], _REMEDY)
