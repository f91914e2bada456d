"""Writes into state, or into an input that the model mutates, where it lies. So a KV cache is never copied.

A functional graph spells `cache[a:b] = x` as a new tensor, which replaces the state at the end of the run.
`write_patches` makes that tensor a copy of the state followed by a write of the patch alone, as a scatter already is.
After fusion, `update_in_place` drops the copy if nothing reads the old contents any more.

A *draft* is that temporary copy while it is being patched. With several writes there is a chain of *versions* of it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from opcarve.native.ir.buffers import Buffer, Load, Shape
from opcarve.native.ir.building import add, assign, building, update
from opcarve.native.ir.index import Index, loops, positions
from opcarve.native.ir.lookups import Lookup
from opcarve.native.ir.program import Kernel, Map, Program, Serial, Step
from opcarve.native.ir.terms import rewrite, walk
from opcarve.native.ir.unfold import Definitions, copied
from opcarve.native.passes.dataflow import touched, writers_of

IndexMap = Callable[[Sequence[Index]], Shape]
"""Maps an index in a patch to the index in the tensor that it is written into."""


def _versions(write_back: Kernel, writers: dict[Buffer, list[Kernel]]) -> list[Buffer]:
    """Return the state buffer that `write_back` overwrites, and then the versions that lead to its new value.

    The list is empty if `write_back` writes no state, or if the new value is made in any other way.
    """
    versions = []
    version = copied(write_back) if write_back.out.role in ("state", "input") else None
    while (
        version and version.role == "temporary" and writers[version] and writers[version][0].region == write_back.region
    ):
        versions.append(version)
        version = version.patch.base if version.patch else copied(writers[version][0])
    return [write_back.out, *reversed(versions)] if version is write_back.out else []


def _write_window(draft: Buffer, place: IndexMap, values: Buffer) -> None:
    """Add the step that writes all of `values` into `draft`."""
    variables = loops(values.shape)
    element = Load(draft, place(positions(variables)))
    if any(isinstance(term, Lookup) for term in walk(element)):  # An alias cannot read memory to find its place.
        update(draft, values.shape, lambda *index: (place(index), values[index]))
    else:
        assign(Buffer(values.shape, draft.dtype, pinned=True, alias=(variables, element)), values)


class _Patcher:
    """A _Patcher adds the fewest writes that apply a patch to a draft, which is a copy of the patch's base."""

    def __init__(self, program: Program) -> None:
        self.writers = writers_of(program)
        self.definitions = Definitions(program)

    def _is_view_of(self, part: Buffer | None, whole: Buffer, place: IndexMap) -> bool:
        if part is None:
            return False
        index = positions(loops(part.shape))
        return self.definitions.behind_views(part[index]) is self.definitions.behind_views(whole[place(index)])

    def write(self, draft: Buffer, base: Buffer, place: IndexMap, values: Buffer) -> None:
        """Put `values` at `place` in `draft`, a copy of `base`.

        In `cache[layer][a:b] = x` the values are themselves that part of `base` with changes. Only those are made.
        """
        while values in self.definitions.loops and (source := copied(self.definitions.loops[values])):
            values = source
        inner, writers = values.patch, self.writers[values]
        updates = writers[1:]
        is_scattered = bool(updates) and all(isinstance(kernel, Serial) for kernel in updates)
        if inner and self._is_view_of(inner.base, base, place):
            self.write(draft, base, lambda index: place(inner.place(index)), inner.values)
        elif is_scattered and self._is_view_of(copied(writers[0]), base, place):

            def in_draft(term: object) -> object:
                return draft[place(term.index)] if isinstance(term, Load) and term.buffer is values else term

            for scatter in updates:
                store = scatter.store
                add(Serial(replace(store, out=draft, index=place(store.index), value=rewrite(store.value, in_draft))))
        else:
            _write_window(draft, place, values)


def write_patches(program: Program) -> None:
    """Turn each patched version of the state into a copy of the version before it, and a write of the patch."""
    patcher = _Patcher(program)
    drafts = {version for last in program.kernels for version in _versions(last, patcher.writers) if version.patch}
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


def _updates_elementwise(kernel: Kernel, old: Buffer) -> bool:
    """Return whether the kernel reads `old` only at the element that it writes, as `cache[a:b] += x` does."""
    _, written = kernel.out.locate(kernel.store.index)
    reads = (load.buffer.locate(load.index) for load in kernel.loads())
    return not isinstance(kernel, Serial) and all(offset == written for buffer, offset in reads if buffer is old)


def update_in_place(program: Program) -> None:
    """Make the drafts of a state buffer aliases of it, and drop their copies, wherever the old contents are dead."""
    writers = writers_of(program)
    users: defaultdict[Buffer, list[Step]] = defaultdict(list)
    for step in program.steps:
        for buffer in set(touched(step)):
            users[buffer].append(step)

    def can_take_over(old: Buffer, new: Buffer, last: Kernel) -> bool:
        copy, *changes = writers[new]
        if not new.pinned or copied(copy) is not old:
            return False
        later_users = [step for step in users[old][users[old].index(copy) + 1 :] if step is not last]
        return not later_users or (later_users == changes[:1] and _updates_elementwise(changes[0], old))

    dropped: set[Step] = set()
    for last in program.kernels:
        versions = _versions(last, writers)
        drafts = versions[1:]
        if drafts and all(can_take_over(old, new, last) for old, new in pairwise(versions)):
            for draft in drafts:
                draft.alias = last.store.variables, Load(last.out, positions(last.store.variables))
                dropped |= {writers[draft][0], last}
    program.steps = [step for step in program.steps if step not in dropped]
