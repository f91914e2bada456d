"""This script embeds corpora of short rows: their memory, their speed beside `net.embed`, and a job that is killed.

A job's time is that of its whole process, from its start to the finished Parquet file. `net.embed` is timed alone, on
rows that are in memory, before and after each job. The rows are one or two words long, which is the worst case for the
cost of reading and writing them.
"""

import argparse
import filecmp
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from shared import run, seconds_of, sentences, table_header, table_row

MODEL = "hf:sentence-transformers/all-MiniLM-L6-v2"
OPCARVE = [sys.executable, "-m", "opcarve"]
MAX_GROWTH_MB = 150
MIN_SHARE_OF_SPEED = 0.9
KILLS = 3
POLL_SECONDS = 0.005


def in_child(function, *args):
    """Call a function in another process. A job's peak memory starts from its parent's, so this one must stay small."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def short_texts(count):
    words = sorted(set(re.findall(r"\b[a-z]{2,6}\b", " ".join(sentences()))))
    seeded = random.Random(0)
    return [" ".join(seeded.choices(words, k=seeded.randint(1, 2))) for _ in range(count)]


def write_corpus(path, count):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"id": range(count), "text": short_texts(count)}), path)


def embed_speed(build, threads, count):
    """Return the rows a second of `net.embed`."""
    import opcarve

    network, texts = opcarve.load(build, threads), short_texts(count)
    network.embed(texts[:500])
    return count / seconds_of(network.embed, texts)


def start_job(options, corpus, output):
    arguments = ["run", options.build, "--input", corpus, "--output", output, "--threads", options.threads]
    return subprocess.Popen([*OPCARVE, *map(str, arguments)], stdout=subprocess.DEVNULL)


def finish_job(options, corpus, output):
    """Run a job to its end, and return its seconds and its peak memory in MB."""
    started = time.perf_counter()
    job = start_job(options, corpus, output)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"the job on {corpus} failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def kill_job(options, corpus, output, journal_bytes):
    """Start or resume a job, and kill it when its journal has this size."""
    journal = Path(f"{output}.partial", "answers")
    job = start_job(options, corpus, output)
    while not journal.exists() or journal.stat().st_size < journal_bytes:
        if job.poll() is not None:
            sys.exit("the job ended before it could be killed; give more --rows")
        time.sleep(POLL_SECONDS)
    job.kill()
    job.wait()


def measure(options, scratch):
    """Print the figures, and return whether they meet the targets."""
    print(table_header(["Rows", "Seconds", "Rows a second", "`net.embed`", "Share", "Peak memory"], left=0))
    peaks = []
    speed_before = in_child(embed_speed, options.build, options.threads, options.embed_rows)
    for count in options.rows:
        in_child(write_corpus, scratch / f"{count}.parquet", count)
        seconds, peak = finish_job(options, scratch / f"{count}.parquet", scratch / f"{count}.whole.parquet")
        speed_after = in_child(embed_speed, options.build, options.threads, options.embed_rows)
        reference = (speed_before + speed_after) / 2
        share = count / seconds / reference
        speeds = f"{count / seconds:,.0f}", f"{reference:,.0f}"
        print(table_row([f"{count:,}", f"{seconds:.1f}", *speeds, f"{share:.0%}", f"{peak:.0f} MB"]), flush=True)
        peaks.append(peak)
        speed_before = speed_after
    growth = peaks[-1] - peaks[0]
    print(f"\nMemory grows by {growth:.0f} MB, against a target of at most {MAX_GROWTH_MB} MB.")
    print(f"The larger job has {share:.1%} of the speed, against a target of {MIN_SHARE_OF_SPEED:.0%}.", flush=True)

    count = options.rows[-1 if options.kill_larger else 0]
    corpus, whole, resumed = (scratch / f"{count}{kind}.parquet" for kind in ("", ".whole", ".resumed"))
    for kill in range(1, KILLS + 1):
        kill_job(options, corpus, resumed, whole.stat().st_size * kill / (KILLS + 2))
    finish_job(options, corpus, resumed)
    is_same = filecmp.cmp(whole, resumed, shallow=False)
    print(f"Killed {KILLS} times and resumed, {count:,} rows give {'the same' if is_same else 'OTHER'} bytes.")
    return is_same and growth <= MAX_GROWTH_MB and share >= MIN_SHARE_OF_SPEED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, metavar="DIR", help="an embedder; by default all-MiniLM-L6-v2 in int8")
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000], metavar=("SMALLER", "LARGER"))
    parser.add_argument("--embed-rows", type=int, default=50_000, metavar="N", help="time net.embed on so many")
    parser.add_argument("--kill-larger", action="store_true", help="kill the larger job, and not the smaller")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.build is None:
            options.build = Path(scratch, "build")
            run(*OPCARVE, "build", MODEL, "--task", "embed", "--precision", "int8", "-o", options.build)
        sys.exit(0 if measure(options, Path(scratch)) else 1)


if __name__ == "__main__":
    main()
