"""The order of the passes, and the two stages that run them: `recognise` and `schedule`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from opcarve.native.arithmetic import Arithmetic
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.program import Program
from opcarve.native.ir.weights import Weights
from opcarve.native.passes.attention import simplify_attention
from opcarve.native.passes.backends import Backend
from opcarve.native.passes.column_sums import sum_by_bands
from opcarve.native.passes.constants import ConstantStorage, link_weights, share_constants
from opcarve.native.passes.dataflow import remove_dead
from opcarve.native.passes.depthwise_blocks import fuse_depthwise_blocks
from opcarve.native.passes.fuse import fuse_epilogues, inline_producers, inline_views
from opcarve.native.passes.in_place import update_in_place, write_patches
from opcarve.native.passes.int8_products import multiply_codes
from opcarve.native.passes.layouts import choose_layouts
from opcarve.native.passes.parts import write_in_parts
from opcarve.native.passes.recognise import recognise_steps
from opcarve.native.passes.running_sums import fuse_sums
from opcarve.native.passes.schedule import schedule_loops
from opcarve.native.passes.select import select_drivers
from opcarve.native.passes.slots import use_slots_in_place
from opcarve.native.passes.spelled_attention import join_attention
from opcarve.native.passes.transposes import transpose_by_tiles

Rewrite = Callable[[Program], None]
Watcher = Callable[[str, Program], None]
_watchers: list[Watcher] = []


@dataclass(frozen=True, kw_only=True)
class Recognised:
    """This record holds a build's programs once all their typed steps are known, and what the later passes need."""

    programs: Sequence[Program]
    weights: Weights
    backend: Backend
    arithmetic: Arithmetic

    @property
    def constants(self) -> ConstantStorage:
        return ConstantStorage(self.weights, self.arithmetic.constant_dtype)


@dataclass(frozen=True, kw_only=True)
class Scheduled:
    """This record says what the passes did. The programs then hold only kernels, each with its loops."""

    constants: ConstantStorage
    """Where the loops read each constant from."""
    reading_modules: dict[Buffer, str]
    """The module of the first call that reads each buffer, noted before fusion mixed the calls."""
    kernels_before_fusion: int
    """The number of kernels before fusion, not counting views."""


def _passes(build: Recognised) -> list[tuple[str, list[Rewrite]]]:
    """Return every pass, in order, with the rewrites that it applies. A backend skips some of them."""
    backend = build.backend
    select = partial(select_drivers, drivers=backend.drivers, winograd=build.arithmetic.winograd)
    return [
        # Change nothing, and show a watcher the program as it was lowered.
        ("lower", []),
        # Turn an assignment to part of a tensor into a copy, and a write of that part alone.
        ("patches", [write_patches]),
        # Find the norms, rotary embeddings and attention that the model writes out in small operators.
        ("recognise", [recognise_steps, remove_dead, join_attention, simplify_attention, remove_dead]),
        # Show a watcher the formats, which `precision/` has chosen by now.
        ("formats", []),
        # Multiply quantised tensors in integers, without dequantising them.
        ("int8", [multiply_codes]),
        # Give each typed step to the first driver that suits it.
        ("select", [select, remove_dead, partial(share_constants, storage=build.constants)]),
        # Fold views into their readers' index arithmetic, and then inline the loops that have one reader.
        ("views", [inline_views]),
        ("producers", [inline_producers]),
        # Choose the order of each buffer's axes.
        ("layouts", [choose_layouts]),
        # Write concatenations and paddings straight to their places, and split long sums of columns.
        ("parts", [write_in_parts, sum_by_bands]),
        # Apply elementwise work to a driver's tiles while they are in cache.
        ("epilogues", [partial(fuse_epilogues, leaves_transposes=backend.runs("transposes"))]),
        # Update state, such as a KV cache, without a copy.
        ("in place", [update_in_place]),
        # Read and write a row's recurrent state in its slot.
        ("slots", [use_slots_in_place]),
        # On a microcontroller, add up a result that is only averaged, and never store it.
        ("sums", [fuse_sums]),
        # Send large transposes through tiles.
        ("transposes", [transpose_by_tiles]),
        # Compute a depthwise convolution and the pointwise ones around it row by row, in cache.
        ("depthwise blocks", [fuse_depthwise_blocks]),
        # Settle each loop nest: its order, its vectors, and how threads share it.
        ("schedule", [partial(schedule_loops, style=backend.loops)]),
    ]


def _run_passes(build: Recognised, first: str, last: str) -> None:
    """Apply the passes from `first` to `last` to every program, in place."""
    passes = _passes(build)
    names = [name for name, _ in passes]
    for name, rewrites in passes[names.index(first) : names.index(last) + 1]:
        if not build.backend.runs(name):
            continue
        for program in build.programs:
            for rewrite in rewrites:
                rewrite(program)
            for watcher in _watchers:
                watcher(name, program)


def recognise(programs: Sequence[Program], backend: Backend, arithmetic: Arithmetic) -> Recognised:
    """Find the typed steps that the model spells out in small operators, and link typed steps to their weights."""
    weights = Weights(programs[0].lineages)
    build = Recognised(programs=programs, weights=weights, backend=backend, arithmetic=arithmetic)
    _run_passes(build, "lower", "recognise")
    link_weights(programs, build.weights)
    return build


def schedule(build: Recognised) -> Scheduled:
    """Give each typed step a driver, fuse the kernels and settle their loops. The formats must be final."""
    _run_passes(build, "formats", "select")
    reading_modules = _reading_modules(build.programs)
    _run_passes(build, "views", "views")
    kernel_count = sum(len(program.kernels) for program in build.programs)
    _run_passes(build, "producers", "schedule")
    return Scheduled(constants=build.constants, reading_modules=reading_modules, kernels_before_fusion=kernel_count)


def _reading_modules(programs: Sequence[Program]) -> dict[Buffer, str]:
    kernels = [kernel for program in programs for kernel in program.kernels if kernel.origins]
    return {buffer: kernel.origins[0].site.module for kernel in reversed(kernels) for buffer in kernel.reads()}


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Call `watcher(name of the pass, program)` after each pass of every build in this block."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)
