"""A command against a bare `import torch`, in turns so that both meet the same load."""

import argparse
import statistics
import subprocess
import sys
import time


def seconds(arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def against_torch(command, target):
    """The exit code: 1 if `opcarve command` takes more than `target` times as long."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    commands = {"import torch": ["-c", "import torch"], f"opcarve {command}": ["-m", "opcarve", command]}
    rounds = [[seconds(each) for each in commands.values()] for _ in range(parser.parse_args().rounds + 1)]
    # The first round only fills the file cache.
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    for name, median in zip(commands, medians, strict=True):
        print(f"{name:15} {median:.2f} s")
    ratio = medians[1] / medians[0]
    print(f"ratio {ratio:.3f}, target at most {target}")
    return int(ratio > target)
