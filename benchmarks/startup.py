"""This times a command against a bare `import torch`, in turns so that both meet the same load."""

import argparse
import statistics
import sys

from shared import run, seconds_of


def against_torch(command, target):
    """Print both times, and return the exit code: 1 if `opcarve command` takes more than `target` times as long."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    commands = {"import torch": ["-c", "import torch"], f"opcarve {command}": ["-m", "opcarve", command]}
    for arguments in commands.values():  # These runs only fill the page cache.
        run(sys.executable, *arguments)
    times = {name: [] for name in commands}
    for _ in range(rounds):
        for name, arguments in commands.items():
            times[name].append(seconds_of(run, sys.executable, *arguments))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, median in medians.items():
        print(f"{name:15} {median:.2f} s")
    torch_seconds, our_seconds = medians.values()
    ratio = our_seconds / torch_seconds
    print(f"ratio {ratio:.3f}, target at most {target}")
    return int(ratio > target)
