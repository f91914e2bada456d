"""Reads a build's buffers between the steps of a run, through the C API's observer."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from opcarve.common.scratch import Scratch
from opcarve.errors import InputError
from opcarve.native.emit.build import GeneratedSources
from opcarve.native.emit.tables import Row
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import evaluate
from opcarve.runtime import Network

Recorded = Mapping[Buffer, Sequence[torch.Tensor]]
"""What each buffer of rounded activations held, every time that it was written."""


def read_buffer(buffer: Buffer, shape: Sequence[int], address: int) -> torch.Tensor:
    """Return a copy of the buffer that lies at an address."""
    tensor = torch.empty_permuted(shape, buffer.order or tuple(range(buffer.rank)), dtype=buffer.dtype)
    ctypes.memmove(tensor.data_ptr(), address, tensor.nbytes)
    return tensor


def size_set_by(sources: GeneratedSources, row: Row, addresses: Sequence[int]) -> dict[int, int]:
    """Return the data-dependent size that a step has just set, by its slot, or nothing."""
    if row.kernel is None or row.kernel.out.role != "size":
        return {}
    cell = row.kernel.out
    programs = (lowered.program for lowered in sources.graphs.values())
    (slot,) = (program.size_slots[cell] for program in programs if cell in program.size_slots)
    return {slot: ctypes.c_int64.from_address(addresses[row.buffers.index(cell)]).value}


def _activation_buffers(sources: GeneratedSources) -> dict[Buffer, str]:
    """Return the buffers in which the build keeps rounded activations, each with its entry."""
    entry_of: dict[Buffer, str] = {}
    for key, lowered in sources.graphs.items():
        steps = (use.step for use in lowered.constant_uses)
        buffers: list[Buffer | None] = [step.quantized_input.buffer for step in steps if step and step.quantized_input]
        buffers += [point.step.stored_codes for point in lowered.quantization_points]
        for attention in lowered.program.bfloat16_attention.values():
            buffers += [*attention.operands, attention.result]
        entry_of |= dict.fromkeys(filter(None, buffers), lowered.variant_of or key)
    return entry_of


@contextmanager
def recording_activations(sources: GeneratedSources, network: Network) -> Iterator[Recorded]:
    """Record the rounded activations of the runs inside the block."""
    entry_of = _activation_buffers(sources)
    recorded: dict[Buffer, list[torch.Tensor]] = defaultdict(list)
    data_sizes: dict[int, int] = {}
    unread: set[Buffer] = set()
    scratch = Scratch()
    failures: list[InputError] = []

    @cache
    def read_by(step: int) -> set[Buffer]:
        kernel = sources.tables.rows[step].kernel
        return {buffer.storage for buffer in kernel.reads()} if kernel else set()

    def after_step(step: int, addresses: Any) -> None:
        row = sources.tables.rows[step]
        data_sizes.update(size_set_by(sources, row, addresses))
        if row.kernel is None:
            return
        unread.difference_update(read_by(step))
        buffer = row.kernel.out.storage
        if buffer not in entry_of:
            return
        sizes = {**data_sizes, **network.entries[entry_of[buffer]].sizes}
        shape = [evaluate(size, sizes) for size in buffer.shape]
        if buffer in unread and row.kernel.out.alias:  # A padded image is written part by part.
            recorded[buffer].pop()
        try:
            recorded[buffer].append(scratch.spill(read_buffer(buffer, shape, addresses[row.buffers.index(buffer)])))
        except InputError as error:  # No exception passes through the library's C.
            failures.append(error)
            return
        unread.add(buffer)

    network.observe(after_step)
    try:
        yield recorded
    finally:
        network.observe(None)
    if failures:
        raise failures[0]
