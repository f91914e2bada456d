"""These helpers serve several of the benchmark scripts."""

import subprocess
import sys
import time
from pathlib import Path

import platformdirs

FOLDER = Path(__file__).parent
CACHE = platformdirs.user_cache_path("opcarve-benchmarks")
"""This folder keeps what is slow to make: the peers' environments, their programs, and converted models."""


def sentences():
    """Return the sentences of sentences.txt, which are model-written."""
    return (FOLDER / "sentences.txt").read_text(encoding="utf-8").splitlines()


def run(*command, env=None):
    """Run a program and return the finished process. If it fails, exit with the end of what it printed."""
    arguments = list(map(str, command))
    process = subprocess.run(arguments, capture_output=True, text=True, errors="replace", env=env)
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{process.stdout[-2000:]}{process.stderr[-2000:]}")
    return process


def seconds_of(call, *args, **kwargs):
    """Return how long one call takes."""
    start = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - start


def table_row(cells):
    """Return one row of a Markdown table."""
    return f"| {' | '.join(map(str, cells))} |"


def table_header(headings, left=1):
    """Return the first two lines of a Markdown table, whose first `left` columns are text and the others figures."""
    alignments = ["---"] * left + ["--:"] * (len(headings) - left)
    return f"{table_row(headings)}\n{table_row(alignments)}"


def ratio_text(ratio):
    return f"{ratio:.2f}×"


def range_text(ratios):
    """Return the lowest and the highest of the rounds' ratios."""
    return f"{min(ratios):.2f}–{max(ratios):.2f}"
