"""This script compiles what torchgen generates for a small CNN's list and for every operator, and compares sizes."""

import os
import subprocess
import tempfile
from pathlib import Path

import torch
from shared import table_header, table_row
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
        counts = {file.name: file for file in selection.generated}
        roots = sum(operator.root for operator in selection.operators)
        print(f"{len(selection.operators)} operators, {roots} of them roots\n")
        print(table_header(["File", "Registrations, full", "Selected", "Object bytes, full", "Selected"]))
        for name in FILES:
            figures = counts[name].total, counts[name].kept, object_bytes(full / name), object_bytes(selected / name)
            print(table_row([name, *(f"{figure:,}" for figure in figures)]), flush=True)


if __name__ == "__main__":
    main()
