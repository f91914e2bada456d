"""Lower `torch.cond` and `while_loop` to jumps and labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from opcarve.native.frontend.operands import as_buffer, traced_result
from opcarve.native.frontend.sizes import Sizes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, add, assign, derive_from, origin, pinned_copy
from opcarve.native.ir.data_sizes import new_size, require_equal, set_size
from opcarve.native.ir.index import UNBOUNDED, DataSize
from opcarve.native.ir.pairs import Complex
from opcarve.native.ir.program import Jump, Label
from opcarve.native.ir.values import count

RunGraph = Callable[[GraphModule, Sequence[Any]], list[Any]]
"""Lowers a subgraph on some arguments, and returns the leaves of its result."""


def _require_tensors(values: Sequence[Any]) -> None:
    if not all(isinstance(value, torch.Tensor | Buffer | Complex) for value in values):
        raise Unsupported("control flow that carries anything but tensors is not supported")


def _as_buffers(values: Sequence[Any], sizes: Sizes) -> list[Buffer]:
    _require_tensors(values)
    return [as_buffer(value, sizes) for value in values]


def _jump_unless(predicate: Any, target: Label, sizes: Sizes) -> None:
    add(Jump(target, pinned_copy(as_buffer(predicate, sizes), torch.bool)))


def lower_cond(
    run: RunGraph, sizes: Sizes, traced: Any, predicate: Any, then: GraphModule, otherwise: GraphModule, operands: Any
) -> list[Buffer]:
    """Lower both branches, each of which ends by copying its values to the results."""
    cond_origin = origin()
    _require_tensors(traced)
    # Where the branches' shapes differ, torch traces a new symbol, which the branch that runs must set.
    branch_sizes = {symbol: new_size(0, UNBOUNDED) for tensor in traced for symbol in sizes.unbound_symbols(tensor)}
    sizes.symbols |= branch_sizes
    results = [Buffer(traced_result(tensor, sizes).shape, tensor.dtype, pinned=True) for tensor in traced]

    def lower_branch(body: GraphModule) -> None:
        with sizes.branch():
            values = _as_buffers(run(body, operands), sizes)
        derive_from(cond_origin)
        for result, value in zip(results, values, strict=True):
            for size, length in zip(result.shape, value.shape, strict=True):
                if isinstance(size, DataSize) and size in branch_sizes.values():
                    set_size(size, count(length), check=False)
                else:
                    require_equal(size, length)
            assign(result, value)

    otherwise_start, end = Label(), Label()
    _jump_unless(predicate, otherwise_start, sizes)
    lower_branch(then)
    add(Jump(end))
    add(otherwise_start)
    lower_branch(otherwise)
    add(end)
    return results


def lower_while(
    run: RunGraph, sizes: Sizes, condition: GraphModule, body: GraphModule, initial: Any, operands: Any
) -> list[Buffer]:
    """Lower a loop whose carried values live in pinned buffers, and return those."""
    loop_origin = origin()
    carried = [pinned_copy(value) for value in _as_buffers(initial, sizes)]
    start, end = Label(), Label()
    add(start)
    (proceeds,) = run(condition, [*carried, *operands])
    _jump_unless(proceeds, end, sizes)
    with sizes.branch():
        values = _as_buffers(run(body, [*carried, *operands]), sizes)
    derive_from(loop_origin)
    overwrite(dict(zip(carried, values, strict=True)))
    add(Jump(start))
    add(end)
    return carried


def overwrite(new_contents: Mapping[Buffer, Buffer]) -> None:
    """Give each target its new value. All are computed first, since one may depend on another's old value."""
    staged = {
        target: value if value.pinned and value not in new_contents else pinned_copy(value)
        for target, value in new_contents.items()
        if value is not target
    }
    for target, value in staged.items():
        assign(target, value)
