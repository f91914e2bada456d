"""Run PyTorch's OpInfo samples through the compiler. `make conformance` runs this.

An operator's samples share a library, and every tensor of a sample is a run-time input. A batch that cannot be
exported or run is split until the samples at fault stand alone.
"""

import argparse
import json
import math
import queue
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from opcarve.capture.pipeline import capture
from opcarve.common.compare import compare
from opcarve.common.worker import Worker, WorkerError
from opcarve.errors import InputError, first_line
from opcarve.native.compiler import generate_sources, generate_weights
from opcarve.native.frontend.decompose import decompose
from opcarve.native.frontend.lower import lower
from opcarve.native.ir.dtypes import HALVES
from opcarve.native.library import compile_library
from opcarve.native.settings import Settings
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import resolve_cpu
from opcarve.native.verify.random_numbers import BuildRandomNumbers
from opcarve.runtime import load

TOLERANCE = {
    torch.complex128: 1e-8,
    torch.complex64: 1e-4,
    torch.float64: 1e-8,
    torch.float32: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
"""Both rtol and atol, for every operator. Integers and bools must be equal."""
BATCH = 96
PICKS = {"topk": 1, "kthvalue": 1, "mode": 0}
"""The operators that pick values along an axis, and the position of that axis among their further arguments."""
KINDS = "match", "drawn", "refused", "unrounded", "wrong", "crash"
"""A sample of a random operator is `drawn` if it equals eager's given the build's numbers. That is not a match."""


@cache
def entries():
    """Return the OpInfo entries by name, without `empty` and its relatives, which have no defined values."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if "empty" not in op.name}


class Sample(torch.nn.Module):
    """One call of an operator, as a function of the tensors among its arguments."""

    def __init__(self, op, sample):
        super().__init__()
        self.function = op.op
        self.leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.text = sample.summary()
        position = PICKS.get(op.name)
        self.top_axis = None if position is None else (*sample.args, -1)[position]

    @property
    def tensors(self):
        """Fresh copies that keep their strides, since an operator may write to them."""
        return [leaf.detach().clone() for leaf in self.leaves if torch.is_tensor(leaf)]

    def forward(self, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return pytree.tree_leaves(self.function(*args, **kwargs))


class Batch(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        # Not submodules: export would take the tensors that they hold for constants.
        self.calls = [sample.forward for sample in samples]
        self.marks = torch.nn.ModuleList(Mark() for _ in samples)

    def forward(self, inputs):
        return [mark(call, tensors) for mark, call, tensors in zip(self.marks, self.calls, inputs, strict=True)]


class Mark(torch.nn.Module):
    """Gives a sample's calls a module path, by which a refusal is traced back to it."""

    def forward(self, call, tensors):
        return call(tensors)


def picks_the_same_values(sample, positions, values):
    """torch leaves open which of several equal values is pointed at, but it points at none twice."""
    x, positions, values = map(torch.atleast_1d, (sample.tensors[0], torch.tensor(positions), values))
    if positions.dim() < x.dim():
        positions, values = positions.unsqueeze(sample.top_axis), values.unsqueeze(sample.top_axis)
    distinct = positions.sort(sample.top_axis).values.diff(dim=sample.top_axis).all()
    return distinct and torch.equal(x.gather(sample.top_axis, positions), values)


def comparison(sample, actual, expected):
    """Return "match" or "wrong", and what is wrong."""
    if sample.top_axis is not None and picks_the_same_values(sample, actual[1], expected[0]):
        actual, expected = actual[:1], expected[:1]
    if len(actual) != len(expected):
        return "wrong", f"{len(actual)} results for {len(expected)}: {sample.text}"
    for got, want in zip(actual, expected, strict=True):
        if not torch.is_tensor(want):
            problem = None if got == want or str(got) == str(want) else f"{got} for {want}"
        else:
            tolerance = TOLERANCE.get(want.dtype, 0)
            problem = compare(got, want, rtol=tolerance, atol=tolerance).problem
        if problem:
            return "wrong", f"{problem}: {sample.text}"
    return "match", ""


def outcome(sample, actual, expected):
    """Compare a sample's results, and count a wrong one as "unrounded" if it is eager's on float32 copies.

    16-bit floats are computed in float32, while some of eager's kernels round on the way.
    """
    kind, detail = comparison(sample, actual, expected)
    if kind == "wrong" and any(tensor.dtype in HALVES for tensor in sample.tensors):
        exact = sample([tensor.float() if tensor.dtype in HALVES else tensor for tensor in sample.tensors])
        rounded = [a.to(b.dtype) if torch.is_tensor(b) else a for a, b in zip(exact, expected, strict=True)]
        if comparison(sample, actual, rounded)[0] == "match":
            return "unrounded", detail
    return kind, detail


def outcomes_in_batches(samples, expected, size):
    batches = (samples[start : start + size] for start in range(0, len(samples), size))
    return [result for batch in batches for result in outcomes(batch, expected)]


def outcomes(samples, expected):
    """Build the samples as one library, and return one of KINDS and a detail for each of them."""

    def split(kind, detail):
        if len(samples) == 1:
            return [(kind, detail if kind == "refused" else f"{detail}: {samples[0].text}")]
        # Samples tend to fail together, and then halving would try each of them many times.
        return outcomes_in_batches(samples, expected, 1 if len(samples) <= 16 else math.ceil(len(samples) / 8))

    if not samples:
        return []
    try:
        captured = capture(Batch(samples).eval(), ([sample.tensors for sample in samples],))
    except InputError:
        return split("refused", "torch.export cannot capture it")
    try:
        lowered = lower(captured, decompose(captured.program, captured.calls))
    except InputError as error:
        return split("refused", first_line(error))
    except Exception as error:
        return split("crash", first_line(error))
    if lowered.refusals:
        paths = {call and re.match(r"marks\.(\d+)", call.site.module): why for call, why in lowered.refusals.items()}
        if None in paths:
            return split("refused", paths[None])
        refused = {int(path[1]): ("refused", why) for path, why in reversed(paths.items())}
        others = iter(outcomes([sample for number, sample in enumerate(samples) if number not in refused], expected))
        return [refused.get(number) or next(others) for number in range(len(samples))]
    try:
        with tempfile.TemporaryDirectory() as folder:
            settings = Settings(toolchain=find_toolchain(), cpu=resolve_cpu("native"))
            sources = generate_sources({"run": lowered}, Path(folder), settings)
            generate_weights(sources, Path(folder))
            compile_library(sources, Path(folder), library_only=True)
            with load(folder, threads=1) as network:
                results = network([sample.tensors for sample in samples])
    except Exception as error:
        return split("crash", first_line(error))
    if lowered.generator:
        with BuildRandomNumbers().run(), mock.patch.object(torch, "manual_seed"):  # OpInfo seeds each call.
            pairs = zip(samples, results, strict=True)
            compared = [comparison(sample, actual, sample(sample.tensors)) for sample, actual in pairs]
        return [("drawn" if kind == "match" else kind, detail) for kind, detail in compared]
    return [outcome(sample, actual, expected[sample]) for sample, actual in zip(samples, results, strict=True)]


def run_entry(name, dtype_name, limit=None):
    """Return the outcome of each sample that eager itself runs, or of a seeded choice of `limit` of them."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    op, dtype = entries()[name], getattr(torch, dtype_name)
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    samples = [Sample(op, sample) for sample in op.sample_inputs("cpu", dtype)]
    if limit and len(samples) > limit:
        samples = random.Random(0).sample(samples, limit)
    expected = {}
    for sample in samples:
        try:
            expected[sample] = sample(sample.tensors)
        except Exception:
            continue
    return outcomes_in_batches(list(expected), expected, BATCH)


def sweep(pairs, limit, jobs, results, save):
    """Run each (entry, dtype) pair in a worker, which may crash, and put its outcomes in `results`."""
    idle = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(Worker())

    def run(pair):
        worker = idle.get()
        try:
            entry_outcomes = worker.call("native.lowering.conformance:run_entry", *pair, limit, timeout=1800)
        except WorkerError as error:
            entry_outcomes = [("crash", str(error))]
        idle.put(worker)
        return entry_outcomes

    with ThreadPoolExecutor(jobs) as pool:
        for (name, dtype), entry_outcomes in zip(pairs, pool.map(run, pairs), strict=True):
            results[f"{name} {dtype}"] = entry_outcomes
            counts = Counter(kind for kind, _ in entry_outcomes)
            if entry_outcomes:
                print(
                    f"{name:50} {dtype:9}",
                    *(f"{counts[k]:4} {k}" for k in KINDS),
                    flush=True,
                )
            save()
    for _ in range(jobs):
        idle.get().close()


def summarise(results):
    """Print the totals, and return whether nothing was wrong."""
    for dtype in dict.fromkeys(key.split()[1] for key in results):
        of_dtype = [
            entry_outcomes for key, entry_outcomes in results.items() if key.endswith(f" {dtype}") and entry_outcomes
        ]
        whole = sum(all(kind == "match" for kind, _ in entry_outcomes) for entry_outcomes in of_dtype)
        counts = Counter(kind for entry_outcomes in of_dtype for kind, _ in entry_outcomes)
        print(f"\n{dtype}: {whole} of {len(of_dtype)} entries match on every sample; samples: {dict(counts)}")
        reasons = [
            next((why for kind, why in entry_outcomes if kind == "refused"), None) for entry_outcomes in of_dtype
        ]
        causes = Counter(re.sub(r"^needs \S+ ", "", why)[:70] for why in reasons if why)
        for cause, count in causes.most_common():
            print(f"  {count:4} entries refused: {cause}")
    faults = [
        (key, kind, why)
        for key, entry_outcomes in results.items()
        for kind, why in entry_outcomes
        if kind in ("wrong", "crash")
    ]
    for fault in faults:
        print(*fault, sep="  ")
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="OpInfo entries; all by default")
    parser.add_argument("--dtypes", default="float32,float64,int64,int32,int16,int8,uint8,bool,float16,bfloat16")
    parser.add_argument("--limit", type=int, help="a seeded choice of this many samples for each entry")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--json", type=Path, help="save the outcomes here; a sweep that was cut short resumes from it")
    options = parser.parse_args()
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    pairs = [(name, dtype) for dtype in options.dtypes.split(",") for name in options.names or entries()]
    pairs = [pair for pair in pairs if options.names or " ".join(pair) not in results]
    sweep(
        pairs,
        options.limit,
        options.jobs,
        results,
        lambda: options.json and options.json.write_text(json.dumps(results)),
    )
    sys.exit(0 if summarise(results) else 1)


if __name__ == "__main__":
    main()
