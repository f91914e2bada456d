"""The passes, in their order."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from opcarve.native import arithmetic as formats
from opcarve.native.arithmetic import Arithmetic
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.program import Program
from opcarve.native.ir.weights import Weights
from opcarve.native.passes import fuse, in_place
from opcarve.native.passes import running_sums as small
from opcarve.native.passes.attention import simplify_attention
from opcarve.native.passes.column_sums import sum_by_bands
from opcarve.native.passes.int8_products import keep_own_levels, multiply_levels
from opcarve.native.passes.layouts import choose_layouts
from opcarve.native.passes.parts import write_in_parts
from opcarve.native.passes.recognise import recognise_steps
from opcarve.native.passes.schedule import schedule_loops
from opcarve.native.passes.select import select_drivers
from opcarve.native.passes.spelled_attention import join_attention
from opcarve.native.passes.transposes import transpose_by_tiles

Watcher = Callable[[str, Program], None]
Reviser = Callable[[Weights], None]
"""May give weights other formats than the first that suited them."""
_watchers: list[Watcher] = []


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Call `watcher(name of the pass, program)` after each pass of every build in this block."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


@dataclass(frozen=True, kw_only=True)
class Optimised:
    weights: Weights
    modules: dict[Buffer, str]
    """The module of the first call that reads each buffer, from before fusion mixed the calls."""
    kernels_before_fusion: int
    """Views apart."""


def _reading_modules(programs: Sequence[Program]) -> dict[Buffer, str]:
    kernels = [kernel for program in programs for kernel in program.kernels if kernel.origins]
    return {buffer: kernel.origins[0].site.module for kernel in reversed(kernels) for buffer in kernel.reads()}


def optimise(programs: Sequence[Program], arithmetic: Arithmetic, revise: Reviser | None = None) -> Optimised:
    """Take the programs of one build, in place, from typed steps to scheduled kernels."""

    def run(name: str, *changes: Callable[[Program], None]) -> None:
        for program in programs:
            for change in changes:
                change(program)
            for watcher in _watchers:
                watcher(name, program)

    run("lower")
    run("patches", in_place.write_patches)
    run("recognise", recognise_steps, fuse.remove_dead, join_attention, simplify_attention, fuse.remove_dead)
    weights = formats.find_weights(programs)
    formats.choose_formats(weights, arithmetic)
    if revise:
        revise(weights)
    keep_own_levels(programs, weights)
    if arithmetic.small:
        small.unpack_weights(weights)
    run("formats")
    run("levels", multiply_levels)
    select = partial(select_drivers, winograd=arithmetic.winograd, small=arithmetic.small)
    share = partial(formats.share_constants, weights=weights, narrow=arithmetic.constants)
    run("select", select, fuse.remove_dead, share)
    modules = _reading_modules(programs)
    run("views", fuse.inline_views)
    before_fusion = sum(len(program.kernels) for program in programs)
    run("producers", fuse.inline_producers)
    run("layouts", choose_layouts)
    if not arithmetic.small:
        run("parts", write_in_parts, sum_by_bands)
    run("epilogues", partial(fuse.fuse_epilogues, small=arithmetic.small))
    run("in place", in_place.update_in_place)
    if arithmetic.small:
        run("sums", small.fuse_sums)
    else:
        run("transposes", transpose_by_tiles)
    run("schedule", partial(schedule_loops, small=arithmetic.small))
    return Optimised(weights=weights, modules=modules, kernels_before_fusion=before_fusion)
