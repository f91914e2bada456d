"""Compare the declared verdicts of `check -t cuda` with a real GPU, for each operator and dtype: make gpu."""

import multiprocessing
import os
import pickle
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache

import torch
from torch.utils import _pytree as pytree

import opcarve
from opcarve.capture.pipeline import capture
from opcarve.common.worker import Worker, WorkerError
from opcarve.operators.catalog.opinfo import sample_calls
from opcarve.operators.catalog.samples import TensorSpec, filled_tensors, first_spec, with_tensors
from opcarve.operators.catalog.targets.devices import call_verdict
from sweeps.real_tools import OneCall

DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)
worker = cache(Worker)


def refusal(op, arguments, device):
    """Return why the device refuses the call, or None if it runs."""
    try:
        worker().call("opcarve.operators.vendors.devices:run_call", op, pickle.dumps(arguments), device, timeout=120)
    except WorkerError as error:
        if "CUDA error" in str(error):  # The process can no longer use the device.
            worker().close()
        return str(error).splitlines()[0]
    return None


def try_dtype(op, dtype, device):
    """Return whether the call is declared to run, and the device's refusal; or None if the CPU or export refuses."""
    warnings.simplefilter("ignore")
    sample = sample_calls(op)[0]
    first = first_spec(sample)
    if first is None:
        return None
    sample = pytree.tree_map_only(
        TensorSpec,
        lambda spec: replace(spec, dtype=dtype) if spec.dtype == first.dtype else spec,
        sample,
    )
    arguments = (), with_tensors(sample, filled_tensors(sample))
    if refusal(op, arguments, "cpu"):
        return None
    try:
        model = OneCall(op, sample)
        calls = capture(model, model.examples).calls
    except opcarve.OpcarveError:
        return None
    return all(call_verdict("CUDA", call).ok for call in calls), refusal(op, arguments, device)


def try_every_dtype(op, device):
    outcomes = {(op, dtype): try_dtype(op, dtype, device) for dtype in DTYPES}
    return {key: outcome for key, outcome in outcomes.items() if outcome}


def main(device="cuda"):
    ops = [row.op for row in opcarve.ops().operators if row.op.startswith("aten::") and sample_calls(row.op)]
    with ProcessPoolExecutor(min(os.cpu_count(), 12), multiprocessing.get_context("spawn")) as pool:
        outcomes = {}
        for by_dtype in pool.map(try_every_dtype, ops, [device] * len(ops)):
            outcomes |= by_dtype
    wrong = {key: reason for key, (declared, reason) in outcomes.items() if declared == bool(reason)}
    for (op, dtype), reason in wrong.items():
        print(f"{op} {dtype}: {reason or 'it runs, and was declared not to'}")
    refused = sum(bool(reason) for _, reason in outcomes.values())
    missed = sum(map(bool, wrong.values()))
    print(f"Of {len(outcomes)} calls that the CPU takes, the device refuses {refused}; {missed} of those were passed.")
    print(f"{len(wrong) - missed} that it takes were declared gaps.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
