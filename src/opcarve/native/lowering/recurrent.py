"""LSTM, GRU and RNN. Each layer is one linear layer for all its inputs, and then one `Recurrent` step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from opcarve.native.ir import dtypes
from opcarve.native.ir.buffers import Buffer
from opcarve.native.ir.building import result_of
from opcarve.native.ir.steps import Cell, Recurrent
from opcarve.native.lowering.registry import aten, lowers, own_operator, rewrites


def _empty_result(inputs: Tensor, _weights: Tensor, hidden: Tensor, cells: Tensor | None, *_rest: Any) -> Tensor:
    return inputs.new_empty(inputs.shape[0] + 1, *inputs.shape[1:3], (hidden if cells is None else cells).shape[2])


@own_operator("recurrent", like=_empty_result)
def _in_eager(
    inputs: Tensor,
    weights: Tensor,
    hidden: Tensor,
    cells: Tensor | None,
    bias: Tensor | None,
    projection: Tensor | None,
    cell: str,
) -> Tensor:
    """What the `Recurrent` step computes."""

    def with_second_reversed(by_time: Tensor) -> Tensor:
        return torch.cat([by_time[:, :, :1], by_time[:, :, 1:].flip(0)], 2)

    cells = torch.zeros_like(hidden) if cells is None else cells
    history = []
    for given in with_second_reversed(inputs).transpose(1, 2):
        recurring = hidden @ weights.mT
        if cell == "lstm":
            admit, keep, fresh, show = (given + recurring).chunk(4, -1)
            cells = keep.sigmoid() * cells + admit.sigmoid() * fresh.tanh()
            hidden = show.sigmoid() * cells.tanh()
        elif cell == "gru":
            assert bias is not None
            reset, keep, _ = (given + recurring).sigmoid().chunk(3, -1)
            fresh = (given.chunk(3, -1)[2] + reset * (recurring.chunk(3, -1)[2] + bias[:, None])).tanh()
            hidden = (hidden - fresh) * keep + fresh
        else:
            hidden = (given + recurring).tanh() if cell == "tanh" else (given + recurring).relu()
        hidden = hidden if projection is None else hidden @ projection.mT
        history.append(pad(hidden, (0, cells.shape[2] - hidden.shape[2])))
    return torch.cat([with_second_reversed(torch.stack(history).transpose(1, 2)), cells.transpose(0, 1)[None]])


@lowers(torch.ops.opcarve.recurrent.default, dtypes=dtypes.FLOATS)
def recurrent(
    inputs: Buffer,
    weights: Buffer,
    hidden: Buffer,
    cells: Buffer | None,
    bias: Buffer | None,
    projection: Buffer | None,
    cell: Cell,
) -> Buffer:
    return result_of(
        Recurrent(inputs, weights, first_hidden=hidden, first_cell=cells, bias=bias, projection=projection, cell=cell)
    )


def _layer(cell: Cell, x: Tensor, first: Sequence[Tensor], weights: Sequence[Tensor], has_biases: bool) -> Tensor:
    """`x` is [times, sequences, features], and `weights` has torch's list for one direction and then for the other."""
    directions = first[0].shape[0]
    each = len(weights) // directions
    for_inputs, for_hidden, *rest = (torch.stack(list(weights[place::each])) for place in range(each))
    gates = for_inputs.shape[1]
    input_bias, hidden_bias = rest[:2] if has_biases else x.new_zeros(2, directions, gates)
    # A GRU's reset gate scales the recurrent bias of its last gate. Every other bias can be added beforehand.
    late = gates // 3 if cell == "gru" else 0
    early_bias = input_bias + pad(hidden_bias[:, : gates - late], (0, late))
    result: Tensor = torch.ops.opcarve.recurrent(
        linear(x, for_inputs.flatten(0, 1), early_bias.flatten()).unflatten(2, (directions, gates)),
        for_hidden,
        first[0],
        first[1] if cell == "lstm" else None,
        hidden_bias[:, gates - late :] if late else None,
        rest[-1] if len(rest) % 2 else None,
        cell,
    )
    return result


def _declare(cell: Cell, op: object) -> None:
    @rewrites(op)
    def layers(
        x: Tensor,
        initial: Tensor | Sequence[Tensor],
        weights: Sequence[Tensor],
        has_biases: bool,
        layer_count: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> Any:
        if training and dropout and layer_count > 1:
            return NotImplemented
        states = [initial] if isinstance(initial, Tensor) else initial
        directions, each = 2 if bidirectional else 1, len(weights) // layer_count
        x = x.transpose(0, 1) if batch_first else x
        last_hidden: list[Tensor] = []
        last_cells: list[Tensor] = []
        for layer in range(layer_count):
            first = [state.narrow(0, layer * directions, directions) for state in states]
            result = _layer(cell, x, first, weights[layer * each : (layer + 1) * each], has_biases)
            hidden = result[:-1, :, :, : states[0].shape[2]]
            last_hidden += [hidden[-1, :, 0], hidden[0, :, 1]] if bidirectional else [hidden[-1, :, 0]]
            last_cells += result[-1].unbind(1)
            x = hidden.flatten(2).contiguous()
        last = [last_hidden, last_cells] if cell == "lstm" else [last_hidden]
        return x.transpose(0, 1) if batch_first else x, *map(torch.stack, last)


_declare("lstm", aten.lstm.input)
_declare("gru", aten.gru.input)
_declare("tanh", aten.rnn_tanh.input)
_declare("relu", aten.rnn_relu.input)
