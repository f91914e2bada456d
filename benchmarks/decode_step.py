"""This script says where the time of decoding one token goes, beside the time that reading the weights once takes."""

import argparse
import ctypes
import itertools
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from language_models import CACHED_TOKENS, DECODE_TOKENS, MODELS, build_folder, paragraphs, weight_bytes
from shared import FOLDER, run, seconds_of, table_header, table_row

import opcarve
from opcarve.benchmarking.roofline import RooflineProbe
from opcarve.runtime.library import Observer

PARTS = {"matmul_blocks": "Layers' products", "attention": "Attention", "quantize_blocks": "Quantising"}
"""These kinds of kernel have a column of their own."""
HEAD, OTHER_KERNELS, ENGINE, BINDING = "Head", "Other kernels", "Sampling and scheduling", "Python"
COLUMNS = [*PARTS.values(), HEAD, OTHER_KERNELS, ENGINE, BINDING]


def compile_clock(folder):
    library = folder / "libstep_clock.so"
    run("cc", "-O2", "-shared", "-fPIC", FOLDER / "step_clock.c", "-o", library)
    return ctypes.CDLL(str(library))


class StepTimer:
    """A step timer times a build's kernels, and around them the engine's steps and the calls from Python."""

    def __init__(self, folder, threads, clock):
        self._network = opcarve.load(folder, threads=threads)
        self._tokens = self._network.tokenize(" ".join(paragraphs()))
        kinds = {kernel["name"]: kernel["kind"] for kernel in self._network.manifest["kernels"]}
        self._parts = [PARTS.get(kinds[name], OTHER_KERNELS) for name in self._network.manifest["steps"]]
        self._parts[-1] = HEAD
        self._step_seconds = (ctypes.c_double * len(self._parts)).in_dll(clock, "step_seconds")
        self._engine_seconds = []
        context = self._network.context
        context.observe(ctypes.cast(clock.observe_step, Observer))
        step = context.functions["step"]

        def timed_step(*arguments):
            statuses = []
            self._engine_seconds.append(seconds_of(lambda: statuses.append(step(*arguments))))
            return statuses[0]

        context.functions["step"] = timed_step

    def milliseconds(self, cached_tokens):
        """Return the milliseconds a token of each part."""
        length = DECODE_TOKENS + 1
        options = {"min_new_tokens": length, "max_new_tokens": length, "prompt_lookup_num_tokens": 0}
        reply = self._network.generate_tokens(self._tokens[: max(cached_tokens, 2)], do_sample=False, **options)
        next(reply)  # The first token takes the prefill.
        self._step_seconds[:] = [0] * len(self._parts)
        self._engine_seconds.clear()
        whole = seconds_of(list, reply)
        seconds = Counter()
        for part, taken in zip(self._parts, self._step_seconds, strict=True):
            seconds[part] += taken
        seconds[ENGINE] = sum(self._engine_seconds) - seconds.total()
        seconds[BINDING] = whole - sum(self._engine_seconds)
        return {part: 1e3 * seconds[part] / DECODE_TOKENS for part in COLUMNS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=MODELS, default="135M")
    parser.add_argument("--builds", nargs="+", choices=["int8", "int4"], default=["int8", "int4"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep our builds here, and reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        clock, probe = compile_clock(scratch), RooflineProbe(scratch / "roofline")
        print(table_header(["Build", "Threads", "Cached", *COLUMNS, "In all", "Reading the weights"]))
        for build, threads in itertools.product(options.builds, options.threads):
            folder = build_folder(options.size, build, options.keep or scratch)
            timer, size = StepTimer(folder, threads, clock), weight_bytes(folder)
            for cached in (0, CACHED_TOKENS):
                rounds = [timer.milliseconds(cached) for _ in range(options.rounds)]
                parts = [statistics.median(times[part] for times in rounds) for part in COLUMNS]
                floor = size / probe.read_gb_per_s(threads, size) / 1e6
                print(table_row([build, threads, f"{cached:,}", *(f"{ms:.2f}" for ms in (*parts, sum(parts), floor))]))


if __name__ == "__main__":
    main()
