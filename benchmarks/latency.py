"""This script measures opcarve's latency on the benchmark models, beside ONNX Runtime's and the fastest peer's."""

import argparse
import logging
import sys
from pathlib import Path

from latency_chart import chart
from latency_results import Results
from latency_tables import markdown, summary
from models import CASES

import opcarve
from opcarve.common.files import write_text
from opcarve.render.bench import print_bench
from opcarve.render.document import json_value


def thread_counts(text):
    counts = [int(part) for part in text.split(",")]
    if min(counts) < 1:
        raise ValueError(text)
    return counts


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--threads", type=thread_counts, default=[1, 2], metavar="1,2")
    parser.add_argument("--against", default="all", metavar="P,Q", help="default: all five peers")
    parser.add_argument("--rounds", type=int, default=6, metavar="N")
    parser.add_argument("--precision", default="float32", choices=["float32", "float16", "bfloat16", "int8"])
    parser.add_argument("--json", type=Path, metavar="FILE", help="merge the results into this file after each model")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the peers' artifacts here, and reuse them")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the tables of all that the JSON holds")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write their SVG chart")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--prepare-only", action="store_true", help="fill --keep and measure nothing")
    only.add_argument("--report-only", action="store_true", help="read --json and measure nothing")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"there is no model {unknown[0]}; choose from {', '.join(CASES)}")
    if options.prepare_only and not options.keep:
        parser.error("--prepare-only needs --keep DIR")
    if options.report_only and not (options.json and options.json.is_file()):
        parser.error("--report-only needs --json with the file of an earlier run")
    return options


def run_case(name, options, results):
    """Return whether opcarve was measured on a model, or with --prepare-only whether every peer took it."""
    model, shapes = CASES[name]
    ok = True
    with opcarve.Benchmark(
        model, shapes=shapes, against=options.against, precision=options.precision, keep=options.keep
    ) as benchmark:
        for threads in options.threads:
            if options.prepare_only:
                for peer, reason in benchmark.prepare(threads).items():
                    print(f"{name}  threads={threads}  {peer}: {reason or 'ready'}", flush=True)
                    ok &= reason is None
            else:
                result = benchmark.measure(threads, options.rounds)
                print_bench(result)
                print(flush=True)
                results.add(name, json_value(result))
                ok &= result.ok
    return ok


def show_progress():
    log = logging.getLogger("opcarve")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def run_cases(options, results):
    """Return whether every case succeeded. One that fails does not stop the others."""
    ok = True
    for name in options.names or CASES:
        try:
            ok &= run_case(name, options, results)
        except opcarve.OpcarveError as error:
            print(f"{name}: {error}", file=sys.stderr)
            ok = False
    return ok


def main():
    options = parse_arguments()
    results = Results(options.json)
    show_progress()
    ok = options.report_only or run_cases(options, results)
    if not options.prepare_only:
        groups = results.groups()
        print(summary(groups))
        if options.markdown:
            write_text(options.markdown, markdown(groups))
        if options.chart:
            write_text(options.chart, chart(groups))
    return 0 if ok else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except opcarve.OpcarveError as error:
        print(f"latency.py: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
