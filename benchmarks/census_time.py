"""`opcarve census` against a bare `import torch`, in turns so that both meet the same load."""

import argparse
import statistics
import subprocess
import sys
import time

TARGET = 1.5
COMMANDS = {
    "import torch": [sys.executable, "-c", "import torch"],
    "opcarve census": [sys.executable, "-m", "opcarve", "census"],
}


def seconds(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = [[seconds(command) for command in COMMANDS.values()] for _ in range(parser.parse_args().rounds + 1)]
    # The first round only fills the file cache.
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    for name, median in zip(COMMANDS, medians, strict=True):
        print(f"{name:15} {median:.2f} s")
    ratio = medians[1] / medians[0]
    print(f"ratio {ratio:.2f}, target at most {TARGET}")
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
