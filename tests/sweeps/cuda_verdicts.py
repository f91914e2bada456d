"""The declared verdicts of `check -t cuda` against a real GPU, for each operator and dtype: make gpu."""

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
from opcarve.operators.catalog.samples import TensorSpec, specs_in, with_tensors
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
    try:
        worker().call("opcarve.operators.vendors.devices:run_call", op, pickle.dumps(arguments), device, timeout=120)
    except WorkerError as error:
        if "CUDA error" in str(error):  # The device's context is spoilt.
            worker().close()
        return str(error).splitlines()[0]
    return None


def judge(op, dtype, device):
    """Whether the call is declared to run, and the device's refusal. None if the CPU or export does not take it."""
    warnings.simplefilter("ignore")
    sample = sample_calls(op)[0]
    if not (outlines := specs_in(sample)):
        return None
    sample = pytree.tree_map_only(
        TensorSpec,
        lambda outline: replace(outline, dtype=dtype) if outline.dtype == outlines[0].dtype else outline,
        sample,
    )
    arguments = (), with_tensors(sample, [outline.filled() for outline in specs_in(sample)])
    if refusal(op, arguments, "cpu"):
        return None
    try:
        model = OneCall(op, sample)
        calls = capture(model, model.examples).calls
    except opcarve.OpcarveError:
        return None
    return all(call_verdict("CUDA", call).ok for call in calls), refusal(op, arguments, device)


def judge_each_dtype(op, device):
    return {(op, dtype): found for dtype in DTYPES if (found := judge(op, dtype, device))}


def main(device="cuda"):
    ops = [row.op for row in opcarve.ops().operators if row.op.startswith("aten::") and sample_calls(row.op)]
    with ProcessPoolExecutor(min(os.cpu_count(), 12), multiprocessing.get_context("spawn")) as pool:
        judged = {
            key: each for part in pool.map(judge_each_dtype, ops, [device] * len(ops)) for key, each in part.items()
        }
    wrong = {key: reason for key, (declared, reason) in judged.items() if declared == bool(reason)}
    for (op, dtype), reason in wrong.items():
        print(f"{op} {dtype}: {reason or 'it runs, and was declared not to'}")
    refused, missed = sum(bool(reason) for _, reason in judged.values()), sum(map(bool, wrong.values()))
    print(f"Of {len(judged)} calls that the CPU takes, the device refuses {refused}; {missed} of those were passed.")
    print(f"{len(wrong) - missed} that it takes were declared gaps.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
