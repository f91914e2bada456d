"""LSTM, GRU and RNN. Each layer is one product for all its inputs, and then one `Recurrent` step."""

from collections.abc import Sequence

import torch

from opcarve.native.ir import dtypes, views
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import Unsupported, compute, result_of
from opcarve.native.ir.constants import known
from opcarve.native.ir.index import Index
from opcarve.native.ir.steps import Cell, Recurrent
from opcarve.native.ir.values import Value, branch, ordered
from opcarve.native.lowering.products import linear
from opcarve.native.lowering.registry import Result, aten, lowers
from opcarve.native.lowering.shapes import cat, slice_


def _joined(parts: Sequence[Buffer]) -> Buffer:
    """Along the first axis. Weights stay known, so that they are packed while building."""
    if len(parts) == 1:
        return parts[0]
    values = [part.known for part in parts if part.known is not None]
    if len(values) == len(parts):
        return known(torch.cat(values))
    first, *rest = parts[0].shape
    return cat(parts, 0, out=Result((len(parts) * first, *rest), parts[0].dtype))


def _stacked(parts: Sequence[Buffer]) -> Buffer:
    return views.reshape(_joined(parts), (len(parts), *parts[0].shape))


def _narrowed(x: Buffer, axis: int, start: Index, length: Index) -> Buffer:
    return slice_(x, axis, start, None, 1, out=Result(views.with_item(x.shape, axis, length), x.dtype))


def _layer(cell: Cell, x: Buffer, first: Sequence[Buffer], weights: Sequence[Buffer], has_biases: bool) -> Recurrent:
    """`x` is [times, sequences, features], and `weights` has torch's list for one direction and then for the other."""
    directions, dtype = first[0].shape[0], dtypes.computed_in(x.dtype)
    assert isinstance(directions, int)
    each = len(weights) // directions
    for_inputs, for_hidden, *rest = (weights[place::each] for place in range(each))
    gates = for_inputs[0].shape[0]
    zeros = views.filled((directions, gates), 0, dtype)
    input_bias, hidden_bias = (views.convert(_stacked(rest[n]), dtype) if has_biases else zeros for n in (0, 1))
    # A GRU's reset gate scales the recurrent bias of its last gate. Every other bias can be added beforehand.
    early = gates - gates // 3 if cell == "gru" else gates
    products = linear(x, _joined(for_inputs), None, out=Result((*x.shape[:2], directions * gates), dtype))

    def share(time: Index, sequence: Index, direction: Index, gate: Index) -> Value:
        bias = input_bias[direction, gate] + branch(ordered(early, gate), 0, hidden_bias[direction, gate])
        return products[time, sequence, direction * gates + gate] + bias

    return Recurrent(
        compute((*x.shape[:2], directions, gates), share),
        _stacked(for_hidden),
        first_hidden=first[0],
        first_cell=first[1] if cell == "lstm" else None,
        bias=_narrowed(hidden_bias, 1, early, gates - early) if cell == "gru" else None,
        projection=_stacked(rest[-1]) if len(rest) % 2 else None,
        cell=cell,
    )


def _last_states(result: Buffer, first: Sequence[Buffer]) -> list[Buffer]:
    """The hidden states, of which the backward direction's is at time 0, and the cells if there are any."""
    length = result.shape[0] - 1
    hidden = compute(first[0].shape, lambda way, row, unit: result[(1 - way) * (length - 1), row, way, unit])
    return [hidden, *(compute(each.shape, lambda way, row, unit: result[length, row, way, unit]) for each in first[1:])]


def _declare(cell: Cell, op: object) -> None:
    @lowers(op, dtypes=dtypes.FLOATS)
    def layers(
        x: Buffer,
        initial: Buffer | Sequence[Buffer],
        weights: Sequence[Buffer],
        has_biases: bool,
        layer_count: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Buffer]:
        if training and dropout and layer_count > 1:
            raise Unsupported("dropout between layers is not supported; call model.eval() first")
        states = [initial] if isinstance(initial, Buffer) else initial
        directions, each = 2 if bidirectional else 1, len(weights) // layer_count
        x = views.move_axis(x, 0, 1) if batch_first else x
        (length, sequences, _), width = x.shape, states[0].shape[2]
        last_states = []
        for layer in range(layer_count):
            first = [_narrowed(state, 0, layer * directions, directions) for state in states]
            result = result_of(_layer(cell, x, first, weights[layer * each : (layer + 1) * each], has_biases))
            last_states.append(_last_states(result, first))
            hidden = _narrowed(_narrowed(result, 0, 0, length), 3, 0, width)
            x = views.reshape(hidden, (length, sequences, directions * width))
        return [views.move_axis(x, 0, 1) if batch_first else x, *map(_joined, zip(*last_states, strict=True))]


_declare("lstm", aten.lstm.input)
_declare("gru", aten.gru.input)
_declare("tanh", aten.rnn_tanh.input)
_declare("relu", aten.rnn_relu.input)
