"""Green rows of the support table, drawn by seed, against the real ONNX exporter: make green [ARGS="COUNT SEED"]."""

import random
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import opcarve
from opcarve.capture.export import quiet_torch
from opcarve.catalog.declared import overload_named
from opcarve.catalog.onnx_support import LIMITS
from opcarve.catalog.opinfo import TensorOutline, sample_arguments
from opcarve.vendors.onnx import exporters
from opcarve.vendors.reasons import reason_for


class OneCall(torch.nn.Module):
    def __init__(self, op, arguments):
        super().__init__()
        self.op, self.arguments = overload_named(op), arguments

    def forward(self, *tensors):
        given = iter(tensors)
        args, kwargs = pytree.tree_map_only(TensorOutline, lambda _: next(given).clone(), self.arguments)
        return self.op(*args, **kwargs)


def refusal(op, arguments):
    outlines = [each for each in pytree.tree_leaves(arguments) if isinstance(each, TensorOutline)]
    tensors = tuple(torch.ones(each.shape, dtype=each.dtype) for each in outlines)
    try:
        with quiet_torch(), tempfile.TemporaryDirectory() as folder:
            exporters.export(torch.export.export(OneCall(op, arguments), tensors), Path(folder, "call.onnx"))
    except Exception as error:
        return reason_for(error)
    return None


def main(count=100, seed=0):
    rows = {row.op: row.support["onnx:20"] for row in opcarve.ops(targets="onnx:20", supported=True).operators}
    green = sorted(rows)
    drawn = random.Random(seed).sample(green, min(count, len(green)))
    sampled = {op: arguments for op in drawn if (arguments := sample_arguments(op))}
    refused = {op: reason for op, arguments in sampled.items() if (reason := refusal(op, arguments))}
    unforetold = [op for op in refused if rows[op].reason not in LIMITS.values()]
    for op, reason in refused.items():
        print(f"{op} ({rows[op].reason}): {reason}")
    print(f"Of {len(drawn)} of {len(green)} green rows, {len(sampled)} have a sample.")
    print(f"The exporter refuses {len(refused)}, and {len(unforetold)} of those rows state no limit.")
    return int(bool(unforetold))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
