"""Compile what torchgen generates for a small CNN's list and for every operator, and compare the objects."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import opcarve
from opcarve.operators.vendors.pytorch.torchgen import run_generator

FILES = ("RegisterBackendSelect.cpp", "RegisterSchema.cpp")
FLAGS = ("-std=c++20", "-Os", "-DAT_PER_OPERATOR_HEADERS", f"-I{Path(torch.__file__).parent / 'include'}")


def small_cnn():
    torch.manual_seed(0)
    features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(8, 4)).eval(), (torch.randn(1, 3, 16, 16),)


def object_bytes(source):
    target = source.with_suffix(".o")
    subprocess.run([os.environ.get("CXX", "g++"), *FLAGS, "-c", source, "-o", target], check=True)
    return target.stat().st_size


def main():
    with tempfile.TemporaryDirectory() as scratch:
        selected, full = Path(scratch, "selected"), Path(scratch, "full")
        selection = opcarve.select(*small_cnn(), runtime="pytorch", generate=selected)
        run_generator(full, None)
        counts = {each.name: each for each in selection.generated}
        print(f"{len(selection.operators)} operators, {sum(each.root for each in selection.operators)} of them roots\n")
        print("| File | Registrations, full | Selected | Object bytes, full | Selected |\n|---|--:|--:|--:|--:|")
        for name in FILES:
            figures = counts[name].total, counts[name].kept, object_bytes(full / name), object_bytes(selected / name)
            print(f"| {name} | {' | '.join(f'{figure:,}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
