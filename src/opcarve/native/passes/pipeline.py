"""The passes, in their order."""

from collections.abc import Sequence

from opcarve.native.ir.program import Program
from opcarve.native.passes import fuse, memory
from opcarve.native.passes.layouts import choose_layouts


def optimise(programs: Sequence[Program]) -> int:
    """Fuse and lay out the programs of one build in place. Returns how many kernels they had before fusion."""
    before = 0
    for program in programs:
        fuse.remove_dead(program)
        fuse.inline_views(program)
        before += len(program.kernels)
        fuse.inline_producers(program)
        choose_layouts(program)
        fuse.fuse_epilogues(program)
        memory.update_in_place(program)
    return before
