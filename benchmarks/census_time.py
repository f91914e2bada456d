"""This script times `opcarve census` against a bare `import torch`."""

import sys

from startup import against_torch

if __name__ == "__main__":
    sys.exit(against_torch("census", target=1.5))
