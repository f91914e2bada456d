"""Which tensors of the programs in one `.pt2` file were one tensor before it was saved.

The file holds a copy for each program, and does not say. For tensors that are only read it makes no difference,
since equal weights are stored once. For those that a program writes, the names decide, and the user is told.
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
from opcarve.common.torch_private.programs import storage_of
from opcarve.errors import InputError, listed

log = logging.getLogger(__name__)

_REMEDY = "give a factory that returns the modules in a dict, where what they share is known"


@dataclass(frozen=True, eq=False)
class _Saved:
    entry: str
    path: tuple[str, ...]
    tensor: torch.Tensor
    written: bool
    """Its program writes to its memory, through this tensor or another."""

    def __str__(self) -> str:
        return f"{self.entry}'s {'.'.join(self.path)}"

    @cached_property
    def content(self) -> tuple[object, ...]:
        """The same for two copies of one tensor. A view is saved with all the memory that it lies in."""
        tensor = self.tensor
        memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage().cpu()).numpy()
        return (
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.storage_offset(),
            hashlib.sha256(memory.data).digest(),
        )


Pair = tuple[_Saved, _Saved]


def _saved_tensors(entry: str, program: ExportedProgram) -> list[_Saved]:
    written = {storage_of(tensor) for tensor in state_of(program)}
    return [
        _Saved(entry, tuple(name.split(".")), value, storage_of(value) in written)
        for name, value in {**program.state_dict, **program.constants}.items()
        if is_dense_tensor(value)
    ]


def _common_ending(first: _Saved, second: _Saved) -> int:
    """How many parts the names share at their ends. Each entry may hold a module under a name of its own."""
    pairs = zip(reversed(first.path), reversed(second.path), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _module_of(saved: _Saved, program: list[_Saved]) -> dict[tuple[str, ...], _Saved]:
    """The tensors of the module that holds `saved`, by their names within it."""
    prefix = saved.path[:-1]
    return {each.path[len(prefix) :]: each for each in program if each.path[: len(prefix)] == prefix}


def _namesakes(first: list[_Saved], second: list[_Saved]) -> tuple[list[Pair], list[Pair]]:
    """Pairs of one name and shape, of which one is written: those in modules that agree, and the others."""
    agreeing: list[Pair] = []
    differing: list[Pair] = []
    for one, other in itertools.product(first, second):
        if (one.written or other.written) and (one.path[-1], one.tensor.shape) == (other.path[-1], other.tensor.shape):
            ours, theirs = _module_of(one, first), _module_of(other, second)
            agree = all(ours[path].content == theirs[path].content for path in ours.keys() & theirs.keys())
            (agreeing if agree else differing).append((one, other))
    return agreeing, differing


def _memories(pair: Pair) -> list[object]:
    return [storage_of(each.tensor) for each in pair]


def _best_pairs(candidates: list[Pair], label: str) -> list[Pair]:
    """Each tensor is in one pair at most. Longer common names are paired first."""
    pairs = []
    while candidates:
        best = max(candidates, key=lambda pair: _common_ending(*pair))
        rivals = [pair for pair in candidates if {*pair} & {*best}]
        others = [pair for pair in rivals if _memories(pair) != _memories(best)]  # One tensor may have two names.
        if tied := [pair for pair in others if _common_ending(*pair) == _common_ending(*best)]:
            names = ", ".join(dict.fromkeys(map(str, (*best, *tied[0]))))
            raise InputError(f"{label} does not say which of {names} are one buffer; {_REMEDY}")
        pairs.append(best)
        candidates = [pair for pair in candidates if pair not in rivals]
    return pairs


def _join(kept: _Saved, other: _Saved, everything: list[torch.Tensor]) -> None:
    """Move `other` onto the memory of `kept`, and with it every tensor that shares its own."""
    memory = kept.tensor.untyped_storage()
    for tensor in [each for each in everything if storage_of(each) == storage_of(other.tensor)]:
        tensor.data = tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def share_written_buffers(programs: Mapping[str, ExportedProgram], label: str) -> None:
    """Give the copies of each written buffer one memory again, by which the compiler knows that they are one."""
    saved = [_saved_tensors(entry, program) for entry, program in programs.items()]
    shared: list[Pair] = []
    apart: list[Pair] = []
    for first, second in itertools.combinations(saved, 2):
        agreeing, differing = _namesakes(first, second)
        pairs = _best_pairs(agreeing, label)
        paired = {each for pair in pairs for each in pair}
        shared += pairs
        apart += [pair for pair in differing if paired.isdisjoint(pair)]
    everything = [each.tensor for program in saved for each in program]
    for one, other in shared:
        _join(one, other, everything)
    if shared:
        names = list(dict.fromkeys(".".join(one.path) for one, _ in shared))
        log.warning("the entries of %s are taken to share %s; if they do not, %s", label, listed(names), _REMEDY)
    if apart:
        log.warning("%s and %s are kept apart, since their modules differ; if they are one, %s", *apart[0], _REMEDY)
