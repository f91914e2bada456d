"""Fuzz the C readers of .npy and weights files with libFuzzer, under sanitizers. It needs clang.

    make fuzz [ARGS="--seconds N"]

A file that breaks them is saved in the current folder; add it to tests/native/csrc/test_readers.py.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from native.csrc.test_readers import arrays, compile_harness


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, default=120)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        compile_harness(folder, "clang", "-fsanitize=fuzzer", "-DWITH_LIBFUZZER")
        corpus = folder / "corpus"
        corpus.mkdir()
        shutil.copy(folder / "model.weights", corpus)
        for number, data in enumerate(arrays()):
            (corpus / str(number)).write_bytes(data)
        options = f"-max_total_time={seconds}", "-close_fd_mask=2", "-timeout=10", f"-artifact_prefix={Path.cwd()}/"
        return subprocess.run(["setarch", "-R", "./harness", *options, corpus], cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main())
