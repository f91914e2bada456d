"""This module lets LSTM, GRU and RNN layers be traced at a dynamic length."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from opcarve.common.torch_private.graphs import OpOverload, named_arguments, pytree
from opcarve.common.torch_private.tracing import exporting

aten = torch.ops.aten

_LAYERS = aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _fake_results(op: OpOverload, unrolled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return fake results of the right shapes and strides, without unrolling the layer."""
    arguments = named_arguments(op, args, kwargs)
    x = arguments["input"]
    states = pytree.tree_leaves(arguments["hx"])
    if not is_fake(x) or get_proxy_mode():  # Values are wanted, or a graph that computes them.
        return unrolled(*args, **kwargs)
    time_axis = 1 if arguments["batch_first"] else 0
    width = states[0].shape[-1] * (2 if arguments["bidirectional"] else 1)
    # Eager's result has time as its slowest axis in memory, whichever comes first in its shape.
    output = x.new_empty(x.shape[time_axis], x.shape[1 - time_axis], width).transpose(0, time_axis)
    return output, *(state.new_empty(state.shape) for state in states)


@contextmanager
def recurrent_layers_whole() -> Iterator[None]:
    """Trace recurrent layers as single calls. torch unrolls them to find shapes, which is slow and fixes the length."""

    def use(op: OpOverload, kernel: Callable[..., Any]) -> None:
        op.py_kernels[_COMPOSITE] = decomposition_table[op] = kernel
        op._dispatch_cache.clear()

    with exporting:
        originals = {op: op.py_kernels[_COMPOSITE] for op in _LAYERS}
        try:
            for op, unrolled in originals.items():
                use(op, partial(_fake_results, op, unrolled))
            yield
        finally:
            for op, unrolled in originals.items():
                use(op, unrolled)
