"""Lets the loop over a step's rows read and write each recurrent state in its slot, without copies.

As it is lowered, an iteration copies the row's slot, computes the new state from the copy, and at its end writes that
to the slot. This pass runs after fusion, when no read can move any more.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from opcarve.native.ir.buffers import Buffer, Load, Shape
from opcarve.native.ir.index import positions
from opcarve.native.ir.program import DriverCall, Kernel, Map, PartialMap, Program
from opcarve.native.ir.terms import rewrite, substitute
from opcarve.native.passes.fuse import reader_variables


def _readers(body: Sequence[Kernel], buffer: Buffer) -> list[Kernel] | None:
    """Return the loops that read a buffer, or None if a driver or an alias needs it to stay where it is."""
    reads = [(kernel, read) for kernel in body for read in kernel.reads() if read.storage is buffer]
    if any(isinstance(kernel, DriverCall) or read is not buffer for kernel, read in reads):
        return None
    return list(dict.fromkeys(kernel for kernel, _ in reads))


def _redirect(readers: Sequence[Kernel], buffer: Buffer, to: Callable[[Shape], Load]) -> None:
    def rule(term: object) -> object:
        return to(term.index) if isinstance(term, Load) and term.buffer is buffer else term

    for reader in readers:
        reader.rewrite(lambda root: rewrite(root, rule))


def _compute_in_slot(body: list[Kernel], write: PartialMap) -> None:
    """Where the new state is a temporary that other loops read too, compute it in the slot and read it from there."""
    store = write.store
    if not isinstance(load := store.value, Load) or load.buffer.pinned or load.buffer.watched:
        return
    new = load.buffer
    producer = next((kernel for kernel in body if kernel.out is new), None)
    readers = _readers(body, new)
    if not isinstance(producer, Map) or readers is None or reader_variables(store, load, 0) is None:
        return

    def in_slot(index: Shape) -> Load:
        variables = reader_variables(store, load, new.locate(index)[1])
        assert variables is not None
        return Load(store.out, substitute(store.index, variables))

    _redirect([reader for reader in readers if reader is not write], new, in_slot)
    write.store = replace(store, value=producer.store.value_at(load.index))
    body.remove(write)
    body[body.index(producer)] = write


def _read_from_slot(body: list[Kernel], write: PartialMap) -> None:
    """Drop the copy of the old state, if every element of it is read before the slot's is overwritten."""
    copy = next((kernel for kernel in body if write.out in kernel.reads()), None)
    if not isinstance(copy, Map) or not copy.out.pinned or not isinstance(source := copy.store.value, Load):
        return
    old, readers = copy.out, _readers(body, copy.out)
    if readers is None or any(body.index(reader) > body.index(write) for reader in readers):
        return
    if any(load.buffer is old and load.index != positions(write.store.variables) for load in write.loads()):
        return
    _redirect(readers, old, lambda index: substitute(source, dict(zip(copy.store.variables, index, strict=True))))
    body.remove(copy)


def use_slots_in_place(program: Program) -> None:
    """Drop the copies of recurrent state wherever the order of the reads and the write allows."""
    for write in program.kernels:
        if isinstance(write, PartialMap) and write.out.role == "input":
            body = [kernel for kernel in program.kernels if kernel.region == write.region]
            start, length = program.steps.index(body[0]), len(body)
            _compute_in_slot(body, write)
            _read_from_slot(body, write)
            program.steps[start : start + length] = body
