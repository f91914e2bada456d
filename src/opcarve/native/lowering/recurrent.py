"""Lowerings of LSTM, GRU and RNN. A layer becomes one linear layer for all its inputs, and one `Recurrent` step."""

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
    times, sequences, directions, _ = inputs.shape
    units = (hidden if cells is None else cells).shape[2]
    return inputs.new_empty(times + 1, sequences, directions, units)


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
    """Compute in PyTorch what the `Recurrent` step computes."""

    def with_second_reversed(by_time: Tensor) -> Tensor:
        return torch.cat([by_time[:, :, :1], by_time[:, :, 1:].flip(0)], 2)

    cells = torch.zeros_like(hidden) if cells is None else cells
    history = []
    for from_input in with_second_reversed(inputs).transpose(1, 2):
        from_hidden = hidden @ weights.mT
        gates = from_input + from_hidden
        if cell == "lstm":
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
            cells = forget_gate.sigmoid() * cells + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * cells.tanh()
        elif cell == "gru":
            assert bias is not None
            reset_gate, update_gate, _ = gates.sigmoid().chunk(3, -1)
            new_from_input, new_from_hidden = from_input.chunk(3, -1)[2], from_hidden.chunk(3, -1)[2]
            candidate = (new_from_input + reset_gate * (new_from_hidden + bias[:, None])).tanh()
            hidden = (hidden - candidate) * update_gate + candidate
        else:
            hidden = gates.tanh() if cell == "tanh" else gates.relu()
        if projection is not None:
            hidden = hidden @ projection.mT
        history.append(pad(hidden, (0, cells.shape[2] - hidden.shape[2])))
    hidden_by_time = with_second_reversed(torch.stack(history).transpose(1, 2))
    return torch.cat([hidden_by_time, cells.transpose(0, 1)[None]])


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


def _layer(cell: Cell, x: Tensor, initial: Sequence[Tensor], weights: Sequence[Tensor], has_biases: bool) -> Tensor:
    """Run one layer on [times, sequences, features]. `weights` has torch's list for one direction, then the other."""
    directions = initial[0].shape[0]
    per_direction = len(weights) // directions
    stacked = [torch.stack(list(weights[position::per_direction])) for position in range(per_direction)]
    input_weights, hidden_weights, *optional = stacked  # Two biases may follow, and then a projection.
    gate_rows = input_weights.shape[1]
    input_bias, hidden_bias = optional[:2] if has_biases else x.new_zeros(2, directions, gate_rows)
    projection = optional[-1] if len(optional) % 2 else None
    # A GRU's reset gate scales the recurrent bias of its last gate. Every other bias can be added beforehand.
    gated_rows = gate_rows // 3 if cell == "gru" else 0
    folded_bias = input_bias + pad(hidden_bias[:, : gate_rows - gated_rows], (0, gated_rows))
    result: Tensor = torch.ops.opcarve.recurrent(
        linear(x, input_weights.flatten(0, 1), folded_bias.flatten()).unflatten(2, (directions, gate_rows)),
        hidden_weights,
        initial[0],
        initial[1] if cell == "lstm" else None,
        hidden_bias[:, gate_rows - gated_rows :] if gated_rows else None,
        projection,
        cell,
    )
    return result


def _rewrite_layers(cell: Cell, op: object) -> None:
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
        directions = 2 if bidirectional else 1
        per_layer = len(weights) // layer_count
        width = states[0].shape[2]
        x = x.transpose(0, 1) if batch_first else x
        last_hidden: list[Tensor] = []
        last_cells: list[Tensor] = []
        for layer in range(layer_count):
            layer_states = [state.narrow(0, layer * directions, directions) for state in states]
            result = _layer(cell, x, layer_states, weights[layer * per_layer : (layer + 1) * per_layer], has_biases)
            hidden = result[:-1, :, :, :width]
            last_hidden.append(hidden[-1, :, 0])
            if bidirectional:  # The second direction ends at the first time.
                last_hidden.append(hidden[0, :, 1])
            last_cells += result[-1].unbind(1)
            x = hidden.flatten(2).contiguous()
        last = [last_hidden, last_cells] if cell == "lstm" else [last_hidden]
        return x.transpose(0, 1) if batch_first else x, *map(torch.stack, last)


_rewrite_layers("lstm", aten.lstm.input)
_rewrite_layers("gru", aten.gru.input)
_rewrite_layers("tanh", aten.rnn_tanh.input)
_rewrite_layers("relu", aten.rnn_relu.input)
