"""Prints the bodies of the small functions through which the runtime asks about sizes (see program.h's oc_entry)."""

import functools
import operator
from collections.abc import Iterable, Mapping

import torch

from opcarve.native.emit.body import Bindings, Body
from opcarve.native.emit.tables import Tables
from opcarve.native.frontend.domain import Domain
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.index import Index, depends_on_data
from opcarve.native.ir.program import DriverCall, Program
from opcarve.native.ir.values import constant
from opcarve.native.memory.arena import Arena
from opcarve.native.memory.plan import FLOAT_BYTES, MemoryPlan, scratch_floats

_NO_VARIANT = (
    "the build has no code for these sizes; "
    'the model itself refuses them, unless they are among the "holes" in manifest.json'
)


def _new_body() -> Body:
    return Body(Bindings(), sizes="sizes")


def _product_text(body: Body, factors: Iterable[Index]) -> str:
    """Return a product in doubles, which cannot overflow whatever sizes a caller sets."""
    return " * ".join(f"(double)({body.index(factor)})" for factor in factors)


def choose_body(domains: Mapping[int, Domain], faults: list[str]) -> str | None:
    """Return the body that picks an entry's variant, or None if there is nothing to choose or refuse.

    The C returns the number of the first domain that has the sizes. Otherwise it returns -1 less the position of a
    message, which this function adds to `faults`.
    """
    (first_number, first), *further = domains.items()
    if not first.conditions:
        return None
    body = _new_body()

    def refusal(message: str) -> str:
        faults.append(message)
        return f"return {-len(faults)};"

    for condition in first.conditions:
        is_common = all(condition.text in {shared.text for shared in domain.conditions} for _, domain in further)
        if is_common:
            message = f"the model was traced for sizes where {condition.text}; {condition.remedy}"
            body.line(f"if (!{body.scalar(condition.holds)}) {refusal(message)}")
    if not further:
        body.line(f"return {first_number};")
        return body.text()
    for number, domain in domains.items():
        tests = (condition.holds for condition in domain.conditions)
        all_hold = functools.reduce(operator.and_, tests, constant(True, torch.bool))
        body.line(f"if ({body.scalar(all_hold)}) return {number};")
    body.line(refusal(_NO_VARIANT))
    return body.text()


def measure_body(program: Program, arena: Arena) -> str:
    """Return the body that sets `bytes` to the size of each dynamic slot, and last to that of a thread's scratch."""
    body = _new_body()
    needs = [[(buffer.dtype.itemsize, *buffer.shape) for buffer in slot] for slot in arena.slots]
    needs.append([(FLOAT_BYTES, floats) for floats in scratch_floats(program)])
    for number, products in enumerate(needs):
        body.line(f"bytes[{number}] = 0;")
        for factors in dict.fromkeys(products):
            size = body.let("double", _product_text(body, factors), "need")
            body.line(f"if ({size} > bytes[{number}]) bytes[{number}] = {size};")
    return body.text()


def shape_body(io: list[Buffer]) -> str:
    """Return the body that writes the `shape` of the output at position `io` among an entry's inputs and outputs."""
    body = _new_body()
    for position, buffer in enumerate(io):
        if buffer.role == "output" and buffer.rank:
            with body.block(f"if (io == {position})"):
                for axis, size in enumerate(buffer.shape):
                    body.line(f"shape[{axis}] = {body.index(size)};")
    return body.text()


def room_body(tables: Tables, steps: range, arena: Arena) -> str | None:
    """Return the body that tells data_dependent.h what a step needs, or None if no step's needs depend on the data.

    The C sets the bytes of the step's result and of its scratch, and returns the result's slot or -1.
    """
    slots = arena.data_dependent_slot_numbers()
    cases: dict[tuple[Buffer, Index], list[str]] = {}
    for number in steps:
        if (kernel := tables.rows[number].kernel) is None:
            continue
        scratch = kernel.scratch if isinstance(kernel, DriverCall) and depends_on_data(kernel.scratch) else 0
        if kernel.out.storage in slots or scratch != 0:
            cases.setdefault((kernel.out.storage, scratch), []).append(f"case {number}:")
    if not cases:
        return None
    body = _new_body()
    with body.block("switch (step)"):
        for (out, scratch), labels in cases.items():
            with body.block(" ".join(labels), sealed=True):
                body.line(f"bytes[0] = {_product_text(body, (out.dtype.itemsize, *out.shape))};")
                if scratch != 0:
                    body.line(f"bytes[1] = {_product_text(body, (FLOAT_BYTES, scratch))};")
                body.line(f"return {slots.get(out, -1)};")
    return body.text()


def place_bytes_body(memory: MemoryPlan, tables: Tables) -> str:
    """Return the body that tells sanitize.h the size of the buffer at each place, but for the caller's own buffers."""
    callers = {buffer for layout in memory.layouts.values() for buffer in layout.io.values()}
    cases: dict[Index, list[str]] = {}
    for place, buffer in enumerate(buffer for row in tables.rows for buffer in row.buffers):
        if buffer not in callers and buffer.role != "size":
            cases.setdefault(buffer.count * buffer.dtype.itemsize, []).append(f"case {place}:")
    body = _new_body()
    with body.block("switch (place)"):
        for size, labels in cases.items():
            with body.block(" ".join(labels), sealed=True):
                body.line(f"return {body.index(size)};")
    return body.text()
