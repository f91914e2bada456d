"""Build and verify every architecture of transformers and timm that can be made small: `make zoo`.

Models are taken in a seeded random order, so a sweep that is cut short is a fair sample.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from importlib import import_module
from pathlib import Path

import torch

import opcarve
from opcarve.capture.pipeline import capture
from opcarve.common.worker import Worker, WorkerError
from opcarve.errors import first_line

LIBRARIES = "transformers", "timm"
KINDS = {
    "not made": "cannot be made small, or eager does not run it on the inputs that the sweep knows",
    "not captured": "torch.export does not capture it",
    "verified": "builds and verifies",
    "refused": "has a call that the compiler refuses",
    "unverified": "builds, and verification refuses the build",
    "crash": "fails in another way",
}


def _library(name):
    return import_module(f"sweeps.small_{name}")


def _enliven(model):
    """Randomise the weights that start at zero or nearly so, which would hide whole branches from verification."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel() and weight.abs().max() < 1e-3:
            weight.normal_(std=0.1)


def small_model(library, name):
    """Return a model, and keyword inputs on which eager runs it."""
    problem = None
    for make in _library(library).candidates(name):
        torch.manual_seed(0)
        try:
            model, choices = make()
        except Exception as error:
            problem = problem or first_line(error)
            continue
        with torch.no_grad():
            _enliven(model.eval())
            tried = False
            for inputs in choices:
                tried = True
                try:
                    model(**inputs)
                    return model, inputs
                except Exception as error:
                    problem = problem or first_line(error)
        if not tried:
            raise LookupError("it takes none of the usual inputs")
    raise LookupError(problem)


def outcome(key):
    """Return one of KINDS for `LIBRARY:NAME`, and its causes."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    try:
        model, inputs = small_model(*key.split(":"))
    except LookupError as error:
        return "not made", [str(error)]
    try:
        captured = capture(model, (), inputs)
    except opcarve.InputError as error:
        return "not captured", [str(error)[:600]]
    try:
        with tempfile.TemporaryDirectory() as folder:
            opcarve.build(captured, out=Path(folder, "out"))
    except opcarve.UnservedError as error:
        return "refused", sorted({f"{gap.op}: {gap.reason}" for gap in error.gaps})
    except opcarve.VerificationError as error:
        return "unverified", [str(error)]
    except opcarve.InputError as error:
        return "crash", [str(error)[:600]]
    return "verified", []


def summarise(results):
    for library in LIBRARIES:
        counts = Counter(kind for key, (kind, _) in results.items() if key.startswith(f"{library}:"))
        print(f"\n{library}: {counts.total()} tried")
        for kind, meaning in KINDS.items():
            print(f"  {counts[kind]:4}  {meaning}")
    models = defaultdict(list)
    for key, (kind, causes) in results.items():
        if kind not in ("refused", "unverified", "crash"):
            continue
        for cause in causes:
            models[kind, re.sub(r"\d+(\.\d+)?(e[-+]\d+)?", "N", cause)[:150]].append(key)
    print()
    for (kind, cause), keys in sorted(models.items(), key=lambda item: -len(item[1])):
        print(f"{len(keys):4} {kind}: {cause}\n       {' '.join(keys)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as transformers:bert or timm:resnet; all by default")
    parser.add_argument("--json", type=Path, help="save the outcomes here; a sweep that was cut short resumes from it")
    parser.add_argument("--again", action="append", default=[], choices=KINDS, help="repeat saved outcomes of a kind")
    parser.add_argument("--summary", action="store_true", help="print what is saved, and build nothing")
    options = parser.parse_args()
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    keys = options.names or [key for key, (kind, _) in results.items() if kind in options.again]
    # A process for each library: transformers acts otherwise once it can find timm and torchvision.
    with Worker() as transformers_worker, Worker() as timm_worker:
        workers = {"transformers": transformers_worker, "timm": timm_worker}
        if not (keys or options.again or options.summary):
            for library, worker in workers.items():
                keys += [f"{library}:{name}" for name in worker.call(f"sweeps.small_{library}:names")]
            random.Random(0).shuffle(keys)
            keys = [key for key in keys if key not in results]
        for key in keys:
            start = time.monotonic()
            try:
                results[key] = workers[key.partition(":")[0]].call("sweeps.zoo:outcome", key, timeout=1800)
            except WorkerError as error:
                results[key] = "crash", [str(error)]
            kind, causes = results[key]
            print(f"{key:45} {time.monotonic() - start:4.0f} s  {kind}  {'; '.join(causes)[:300]}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=0))
    summarise(results)
    sys.exit(any(kind in ("unverified", "crash") for kind, _ in results.values()))


if __name__ == "__main__":
    main()
