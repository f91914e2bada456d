"""This script samples 500 replies under the 25 schemas of schemas.json, validates each, and times the masks.

    python benchmarks/grammar.py out/chat [--threads 2]

The cost of a token is the time in the engine's hook. The script fails if a reply that says `stop` is not valid.
"""

import argparse
import json
import sys
import time

import jsonschema
import numpy as np
from shared import FOLDER, seconds_of, table_header, table_row

import opcarve
from opcarve.runtime.tasks.generate.grammar import Constraint

REPLIES_PER_SCHEMA = 20


def time_the_hook():
    """Return the list to which every call of the hook now adds its seconds."""
    seconds, hook = [], Constraint.__call__
    Constraint.__call__ = lambda *arguments: seconds.append(seconds_of(hook, *arguments))
    return seconds


def is_valid(text, schema):
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="a build with --task generate")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    arguments = parser.parse_args()
    network = opcarve.load(arguments.folder, arguments.threads)
    schemas = json.loads((FOLDER / "schemas.json").read_text(encoding="utf-8"))

    # A stream compiles its grammar at once, and computes nothing until it is read.
    first_use = seconds_of(network.stream, "JSON:", json_schema={})
    compiling = [seconds_of(network.stream, "JSON:", json_schema=schema) for schema in schemas.values()]
    hook_seconds = time_the_hook()
    totals = np.zeros(3, int)
    start = time.perf_counter()
    print(table_header(["Schema", "Valid", "Length", "Invalid", "µs a token"]))
    for name, schema in schemas.items():
        text = f"Give an example of JSON for this schema: {json.dumps(schema, ensure_ascii=False)}\n"
        earlier_calls = len(hook_seconds)
        replies = network.reply(
            [{"role": "user", "content": text}] if network.settings["chat"] else text,
            json_schema=schema,
            temperature=1.0,
            seed=0,
            num_beams=1,
            num_return_sequences=REPLIES_PER_SCHEMA,
            max_new_tokens=arguments.max_new_tokens,
        )
        whole = [reply.text for reply in replies if reply.finish_reason != "length"]
        valid = sum(is_valid(text, schema) for text in whole)
        counts = valid, len(replies) - len(whole), len(whole) - valid
        totals += counts
        print(table_row([name, *counts, f"{1e6 * np.mean(hook_seconds[earlier_calls:]):.0f}"]), flush=True)
    share = sum(hook_seconds) / (time.perf_counter() - start)
    print(table_row(["all", *totals, f"{1e6 * np.mean(hook_seconds):.0f}"]))
    median, slow = 1e6 * np.percentile(hook_seconds, [50, 99])
    print(f"\nOver {len(hook_seconds):,} tokens the median is {median:.0f} µs and the 99th percentile {slow:.0f} µs.")
    print(f"The masks take {share:.1%} of the time.")
    print(f"The first use takes {first_use:.2f} s, and then a schema compiles in {1e3 * np.median(compiling):.1f} ms.")
    return 1 if totals[-1] else 0


if __name__ == "__main__":
    sys.exit(main())
