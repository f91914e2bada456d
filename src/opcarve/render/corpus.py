"""This module prints the result of `run` over a corpus."""

from opcarve.common.records.run import CorpusResult
from opcarve.render.formatting import counted, duration
from opcarve.render.terminal import print_indented, print_title


def print_corpus(result: CorpusResult) -> None:
    """Print what was written, and why the first rows that failed did."""
    resumed = f", {result.resumed:,} of them from an earlier run" if result.resumed else ""
    print_title(f"wrote {counted(result.rows, 'row')} to {result.output} in {duration(1000 * result.seconds)}{resumed}")
    print_indented([f"new: {', '.join(result.columns)}"])
    if result.failed:
        print_title(f"{counted(result.failed, 'row')} failed")
        lines = [f"row {error.row:,}: {error.message}" for error in result.errors]
        unlisted = result.failed - len(lines)
        print_indented([*lines, f"and {unlisted:,} more"] if unlisted else lines)
