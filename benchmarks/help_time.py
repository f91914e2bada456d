"""This script times `opcarve --help` against a bare `import torch`."""

import sys

from startup import against_torch

if __name__ == "__main__":
    sys.exit(against_torch("--help", target=0.1))
