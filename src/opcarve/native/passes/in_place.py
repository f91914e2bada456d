"""Write into state where it lies, so that a key-value cache is never copied.

A functional graph spells `cache[a:b] = x` as a new tensor, which replaces the state at the end of the run.
`write_patches` makes that tensor a copy of the state followed by a write of the patch alone, as a scatter already is.
After fusion, `update_in_place` drops the copy if nothing reads the old contents any more.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from opcarve.native.ir.buffers import Buffer, Load, Shape
from opcarve.native.ir.building import add, assign, building, update
from opcarve.native.ir.index import Index, loops, positions
from opcarve.native.ir.program import Kernel, Map, Program, Serial, Step
from opcarve.native.ir.terms import rewrite, walk
from opcarve.native.ir.unfold import Definitions, copied
from opcarve.native.ir.values import Lookup
from opcarve.native.memory.arena import touched

Place = Callable[[Sequence[Index]], Shape]


def _writers(program: Program) -> defaultdict[Buffer, list[Kernel]]:
    writers = defaultdict(list)
    for kernel in program.kernels:
        writers[kernel.out.storage].append(kernel)
    return writers


def _versions(last: Kernel, writers: dict[Buffer, list[Kernel]]) -> list[Buffer]:
    """The tensors that lead from a buffer of the state to what `last` stores in it, each a changed copy of the one
    before. Empty if the new contents are made in any other way."""
    versions, newer = [], copied(last) if last.out.role == "state" else None
    while newer and newer.role == "temporary" and writers[newer] and writers[newer][0].region == last.region:
        versions.append(newer)
        newer = newer.patch.base if newer.patch else copied(writers[newer][0])
    return [last.out, *reversed(versions)] if newer is last.out else []


class _Patcher:
    def __init__(self, program: Program) -> None:
        self.writers, self.definitions = _writers(program), Definitions(program)

    def _is_part(self, part: Buffer | None, whole: Buffer, place: Place) -> bool:
        if part is None:
            return False
        index = positions(loops(part.shape))
        return self.definitions.behind_views(part[index]) is self.definitions.behind_views(whole[place(index)])

    def write(self, draft: Buffer, base: Buffer, place: Place, values: Buffer) -> None:
        """Put `values` at `place` in `draft`, a copy of `base`.

        In `cache[layer][a:b] = x` the values are themselves that part of `base` with changes. Only those are made.
        """
        while values in self.definitions.loops and (source := copied(self.definitions.loops[values])):
            values = source
        writers, inner = self.writers[values], values.patch
        scatters = writers[1:] if all(isinstance(each, Serial) for each in writers[1:]) else []
        if inner and self._is_part(inner.base, base, place):
            self.write(draft, base, lambda index: place(inner.place(index)), inner.values)
        elif scatters and self._is_part(copied(writers[0]), base, place):

            def moved(term: object) -> object:
                return draft[place(term.index)] if isinstance(term, Load) and term.buffer is values else term

            for store in (each.store for each in scatters):
                add(Serial(replace(store, out=draft, index=place(store.index), value=rewrite(store.value, moved))))
        else:
            _write_window(draft, place, values)


def _write_window(draft: Buffer, place: Place, values: Buffer) -> None:
    variables = loops(values.shape)
    element = Load(draft, place(positions(variables)))
    if any(isinstance(term, Lookup) for term in walk(element)):  # An alias cannot read memory to find its place.
        update(draft, values.shape, lambda *index: (place(index), values[index]))
    else:
        assign(Buffer(values.shape, draft.dtype, pinned=True, alias=(variables, element)), values)


def write_patches(program: Program) -> None:
    patcher = _Patcher(program)
    drafts = {each for last in program.kernels for each in _versions(last, patcher.writers) if each.patch}
    steps, program.steps = program.steps, []
    with building(program) as builder:
        for step in steps:
            if isinstance(step, Map) and step.out in drafts and (patch := step.out.patch):
                builder.inherit_from(step)
                step.out.pinned, step.out.patch = True, None
                del patcher.definitions.loops[step.out]
                assign(step.out, patch.base)
                patcher.write(step.out, patch.base, patch.place, patch.values)
            else:
                program.steps.append(step)


def _changes_each_element_alone(kernel: Kernel, old: Buffer) -> bool:
    """Whether the kernel reads `old` only at the element that it writes, as `cache[a:b] += x` does."""
    offset = kernel.out.locate(kernel.store.index)[1]
    reads = (load.buffer.locate(load.index) for load in kernel.loads())
    return not isinstance(kernel, Serial) and all(at == offset for buffer, at in reads if buffer is old)


def update_in_place(program: Program) -> None:
    writers = _writers(program)
    users: defaultdict[Buffer, list[Step]] = defaultdict(list)
    for step in program.steps:
        for buffer in set(touched(step)):
            users[buffer].append(step)

    def can_take_over(old: Buffer, new: Buffer, last: Kernel) -> bool:
        copy, *changes = writers[new]
        if not new.pinned or copied(copy) is not old:
            return False
        later = [step for step in users[old][users[old].index(copy) + 1 :] if step is not last]
        return not later or (later == changes[:1] and _changes_each_element_alone(changes[0], old))

    dropped: set[Step] = set()
    for last in program.kernels:
        versions = _versions(last, writers)
        if versions[1:] and all(can_take_over(old, new, last) for old, new in pairwise(versions)):
            for draft in versions[1:]:
                draft.alias = last.store.variables, Load(last.out, positions(last.store.variables))
                dropped |= {writers[draft][0], last}
    program.steps = [step for step in program.steps if step not in dropped]
