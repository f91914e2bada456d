"""Compare cells of the support table, drawn by seed, with the real exporters and runtimes.

    make reds [ARGS="--count 200 --seed 0"]    every sample call of a red cell must be refused
    make green [ARGS="--count 100 --seed 0"]   the ONNX exporters must take a green cell's calls, unless it is partial

A cell is drawn only if it can be tried here: some call of its operator must run on the CPU, and a device's column
needs that device. The others are counted.
"""

import argparse
import os
import random
import sys
import tempfile
from collections import Counter
from types import SimpleNamespace

import torch

import speedups
from opcarve.common.worker import ForkedWorker, Worker, WorkerError
from opcarve.operators.catalog.opinfo import sample_calls
from opcarve.operators.catalog.samples import sample_text, specs_in
from opcarve.operators.catalog.support_table import declared_support, forward_schemas, table_names
from opcarve.operators.checking.targets import named_handlers
from sweeps import real_tools

TARGETS = (
    *("native", "onnx:18", "onnx:20", "onnx:23", "onnxruntime", "onnx-legacy:11", "onnx-legacy:17", "onnx-legacy:20"),
    *("executorch", "coreml", "core-aten", "inductor", "cuda", "mps"),
)
_TAKE_SCRIPTS = ("onnx-legacy", "coreml")
_DEVICES = {"cuda": torch.cuda.is_available, "mps": torch.backends.mps.is_available}
_TIME_LIMIT = 600


def _service(handlers):
    torch.set_num_threads(1)
    return SimpleNamespace(
        verdict=lambda target, op: declared_support(handlers[target], op),
        can_script=lambda op: real_tools.scripted(op) is not None,
    )


def _refusal(worker, job, *arguments):
    """Return why the tool refuses a call, or None. A tool that aborts has refused."""
    try:
        return worker.call(job, *arguments, timeout=_TIME_LIMIT)
    except WorkerError as error:
        if error.kind != "died":
            raise
        return str(error)


def _red_is_wrong(tools, job, target, op):
    """Describe a call that the tool takes, with its later tensors as inputs or as weights, or return None."""
    if not sample_calls(op):
        return None if _refusal(tools, f"{job}scripted_refusal", target, op) else "in a scripted module"
    for sample in sample_calls(op):
        input_counts = (None, 1) if len(specs_in(sample)) > 1 else (None,)
        for inputs in input_counts:
            if not _refusal(tools, f"{job}refusal", target, op, sample, inputs):
                return f"takes ({sample_text(sample)})"
    return None


def _green_is_wrong(tools, job, target, op):
    """Describe a call that the tool refuses, or return None."""
    for sample in sample_calls(op):
        if reason := _refusal(tools, f"{job}refusal", target, op, sample):
            return f"refuses ({sample_text(sample)}): {reason}"
    return None


def _colour(verdict):
    if verdict.status == "unsupported":
        return "red"
    return "green" if verdict.ok and not verdict.partial else None


def sweep(colour, count, seed, targets):
    """Return the cells that were tried, each with how it is wrong or None, and by target the number that were not."""
    handlers = named_handlers(targets)
    cells = [(target, op) for op in table_names(forward_schemas()) for target in targets]
    random.Random(seed).shuffle(cells)
    tried, untried = {}, Counter()

    def real_tools_alone(_):
        torch.set_num_threads(1)
        return real_tools

    # The table and the tools get a process each, so that neither sees what the other has patched. A device does
    # not survive a fork.
    with (
        ForkedWorker(lambda _: _service(handlers)) as table,
        ForkedWorker(real_tools_alone) as forked,
        Worker() as fresh,
    ):
        for target, op in cells:
            verdict = table.call("verdict", target, op, timeout=_TIME_LIMIT)
            if _colour(verdict) != colour:
                continue
            is_scripted = colour == "red" and target.startswith(_TAKE_SCRIPTS) and "scripted model" in verdict.reason
            has_call = sample_calls(op) or (is_scripted and table.call("can_script", op))
            if not has_call or (target in _DEVICES and not _DEVICES[target]()):
                untried[target] += 1
                continue
            tools, job = (fresh, "sweeps.real_tools:") if target in _DEVICES else (forked, "")
            if all(target != earlier for earlier, _ in tried):  # A tool that refused everything would prove any red.
                control = _refusal(tools, f"{job}refusal", target, "aten::relu", sample_calls("aten::relu")[0])
                assert control is None, f"{target} refuses relu: {control}"
            is_wrong = _red_is_wrong if colour == "red" else _green_is_wrong
            tried[target, op] = is_wrong(tools, job, target, op)
            if len(tried) == count:
                break
    return tried, untried


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("colour", choices=("red", "green"))
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", "-t", action="append")
    options = parser.parse_args()
    speedups.collect_garbage_rarely()
    targets = options.target or (TARGETS if options.colour == "red" else ["onnx:20", "onnx-legacy:17"])
    with tempfile.TemporaryDirectory() as objects:
        os.environ[speedups.OBJECTS] = objects
        speedups.apply()
        tried, untried = sweep(options.colour, options.count, options.seed, targets)
    wrong = {cell: how for cell, how in tried.items() if how}
    for (target, op), how in wrong.items():
        print(f"{op} on {target} {how}")
    print(f"Tried: {dict(Counter(target for target, _ in tried))}\nDrawn, but cannot be tried here: {dict(untried)}")
    print(f"{len(tried) - len(wrong)} of {len(tried)} {options.colour} cells are right.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
