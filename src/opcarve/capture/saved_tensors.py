"""Which tensors of the programs in one `.pt2` file were one tensor before it was saved.

The file holds a copy for each program, and does not say. For tensors that are only read it makes no difference,
since equal weights are stored once. For those that a program writes, the names decide, and the user is told.
"""

import hashlib
import itertools
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from opcarve.capture.export import quiet_torch
from opcarve.errors import InputError, first_line

log = logging.getLogger(__name__)

_REMEDY = "give a factory that returns the modules in a dict, where what they share is known"


@dataclass(frozen=True, eq=False)
class _Saved:
    entry: str
    path: tuple[str, ...]
    tensor: torch.Tensor
    content: tuple[object, ...]
    """The same for equal tensors."""
    written: bool

    def __str__(self) -> str:
        return f"{self.entry}'s {'.'.join(self.path)}"


def _content(tensor: torch.Tensor) -> tuple[object, ...]:
    raw = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).view(-1).view(torch.uint8).numpy()
    return tensor.shape, tensor.dtype, hashlib.sha256(raw.data).digest()


def _saved_tensors(entry: str, program: ExportedProgram) -> list[_Saved]:
    try:
        with torch.no_grad(), quiet_torch():
            signature = program.run_decompositions({}).graph_signature
    except Exception as error:
        raise InputError(f"torch cannot tell what the entry {entry} writes: {first_line(error)}; {_REMEDY}") from error
    stored = {
        name: value
        for name, value in {**program.state_dict, **program.constants}.items()
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and value.is_cpu
    }
    changed = {*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()}
    storages = {stored[name].untyped_storage().data_ptr() for name in changed & stored.keys()}
    return [
        _Saved(entry, tuple(name.split(".")), value, _content(value), value.untyped_storage().data_ptr() in storages)
        for name, value in stored.items()
    ]


def _common_ending(first: _Saved, second: _Saved) -> int:
    """How many parts the names share at their ends. Each entry may hold a module under a name of its own."""
    pairs = zip(reversed(first.path), reversed(second.path), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _module_of(saved: _Saved, program: list[_Saved]) -> dict[tuple[str, ...], tuple[object, ...]]:
    """The tensors of the module that holds `saved`, by their names within it."""
    prefix = saved.path[:-1]
    return {each.path[len(prefix) :]: each.content for each in program if each.path[: len(prefix)] == prefix}


def _same_buffers(first: list[_Saved], second: list[_Saved], label: str) -> list[tuple[_Saved, _Saved]]:
    """Pairs with one name in modules that agree, of which one is written. Longer common names are paired first."""
    candidates = []
    for one, other in itertools.product(first, second):
        if (one.written or other.written) and one.path[-1] == other.path[-1]:
            ours, theirs = _module_of(one, first), _module_of(other, second)
            if all(ours[path] == theirs[path] for path in ours.keys() & theirs.keys()):
                candidates.append((one, other))
            elif one.path == other.path:
                log.warning("%s and %s are kept apart, since their modules differ; if not, %s", one, other, _REMEDY)
    pairs = []
    while candidates:
        best = max(candidates, key=lambda pair: _common_ending(*pair))
        rivals = [pair for pair in candidates if {*pair} & {*best}]
        if tied := [pair for pair in rivals if pair != best and _common_ending(*pair) == _common_ending(*best)]:
            names = ", ".join(dict.fromkeys(map(str, (*best, *tied[0]))))
            raise InputError(f"{label} does not say which of {names} are one buffer; {_REMEDY}")
        pairs.append(best)
        candidates = [pair for pair in candidates if pair not in rivals]
    return pairs


def _join(kept: _Saved, other: _Saved, program: list[_Saved]) -> None:
    """Move `other` onto the memory of `kept`, and with it the views of the same memory in its program."""
    ours, theirs = kept.tensor.untyped_storage(), other.tensor.untyped_storage()
    views = [each.tensor for each in program if each.tensor.untyped_storage().data_ptr() == theirs.data_ptr()]
    if len(views) == 1 or ours.nbytes() != theirs.nbytes():
        other.tensor.data = kept.tensor.data
        return
    for view in views:
        view.data = view.new_empty(0).set_(ours, view.storage_offset(), view.shape, view.stride())


def reunite(programs: Mapping[str, ExportedProgram], label: str) -> None:
    """Give the copies of each written buffer one memory again, by which the compiler knows that they are one."""
    saved = [_saved_tensors(entry, program) for entry, program in programs.items()]
    shared: dict[str, None] = {}
    for first, second in itertools.combinations(saved, 2):
        for one, other in _same_buffers(first, second, label):
            _join(one, other, second)
            shared[".".join(one.path)] = None
    if shared:
        log.warning("the entries of %s are taken to share %s; if not, %s", label, ", ".join(shared), _REMEDY)
