"""Offsets and sizes past 4 GiB. The weights file gets there by a hole before its tensors, which takes no disk."""

import os
import re
import shutil
import struct
import subprocess
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from cases.edge_cases import Fn
from native.harness import assert_equal
from opcarve.capture.pipeline import capture
from opcarve.errors import InputError
from opcarve.native.emit import build, weights_file
from opcarve.native.frontend.cache import FrontendCache
from opcarve.native.memory.plan import WEIGHTS_HEADER_BYTES
from opcarve.native.partitions import write_library
from opcarve.native.support import lower_or_refuse
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.cpus import resolve_cpu

HOLE_BYTES = (1 << 32) + (1 << 20)
X = torch.linspace(-1, 1, 48).view(3, 16)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(16, 16)
        self.register_buffer("total", torch.randn(3, 16))

    def forward(self, x):
        self.total += self.linear(x)
        return self.total.clone()


def put_hole_before_tensors(monkeypatch, *, has_checksum):
    def moved(layout, distance):
        offsets = {buffer: offset + distance for buffer, offset in layout.offsets.items()}
        return replace(layout, offsets=offsets, size=layout.size + distance)

    def write(path, layout, identity):
        weights_file.write_weights(path, moved(layout, -HOLE_BYTES), identity)
        header, tensors = path.read_bytes()[:WEIGHTS_HEADER_BYTES], path.read_bytes()[WEIGHTS_HEADER_BYTES:]
        checksum, zeros = 0, bytes(1 << 20)
        for _ in range(HOLE_BYTES // len(zeros) if has_checksum else 0):
            checksum = zlib.crc32(zeros, checksum)
        with path.open("wb") as file:
            file.write(header[:16] + struct.pack("<QQ", layout.size, zlib.crc32(tensors, checksum)) + header[32:])
            file.seek(WEIGHTS_HEADER_BYTES + HOLE_BYTES)
            file.write(tensors)

    monkeypatch.setattr(
        build, "lay_out_weights", lambda buffers: moved(weights_file.lay_out_weights(buffers), HOLE_BYTES)
    )
    monkeypatch.setattr(build, "write_weights", write)


def kilobytes_mapped(path):
    """Return what /proc says of this process's mappings of a file, each as a dict by field."""
    mappings = re.findall(rf"{re.escape(str(path))}\n(.*?)VmFlags", Path("/proc/self/smaps").read_text(), re.DOTALL)
    return [{name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", mapping)} for mapping in mappings]


def test_weights_past_4_gib_are_mapped_shared_and_read_at_their_offsets(tmp_path, monkeypatch):
    put_hole_before_tensors(monkeypatch, has_checksum=False)
    graphs = lower_or_refuse({"run": capture(Stateful(), (X,))}, FrontendCache())
    write_library(graphs, tmp_path, find_toolchain(), resolve_cpu("native"))
    path = tmp_path / "model.weights"
    with opcarve.load(tmp_path, check_weights=False) as first, opcarve.load(tmp_path, check_weights=False) as second:
        for network in (first, second):
            assert_equal(network(X), Stateful()(X).detach())
        mappings = kilobytes_mapped(path)
        assert len(mappings) == 2
        for mapping in mappings:
            assert mapping["Size"] > HOLE_BYTES >> 10 and mapping["Anonymous"] == 0
            assert 0 < mapping["Pss"] < mapping["Rss"] < 64 << 10
    os.truncate(path, path.stat().st_size - (1 << 32))  # Its length in 32 bits stays the same.
    with pytest.raises(InputError, match="truncated"):
        opcarve.load(tmp_path, check_weights=False)


@pytest.mark.sweep
def test_a_kernel_indexes_past_2_to_the_32_elements(tmp_path):
    rows, width = (1 << 16) + 2, 1 << 16
    example = torch.zeros(4, width, dtype=torch.uint8), torch.tensor([1, 2])
    table = np.zeros((rows, width), np.uint8)  # Only the pages that are touched take memory.
    table[-1, -4:] = 1, 2, 3, 4
    program = torch.export.export(
        Fn(lambda table, ids: table[ids]), example, dynamic_shapes=(({0: torch.export.Dim.DYNAMIC}, None),)
    )
    opcarve.build(program, out=tmp_path)
    assert opcarve.load(tmp_path)(table, np.array([rows - 1, 1]))[:, -4:].tolist() == [[1, 2, 3, 4], [0] * 4]


def test_webassembly_refuses_weights_that_it_could_not_hold(tmp_path, monkeypatch):
    put_hole_before_tensors(monkeypatch, has_checksum=False)
    with pytest.raises(InputError, match="past the limit of 2 GiB for WebAssembly"):
        opcarve.build(Stateful(), (X,), out=tmp_path, target="wasm32")


@pytest.mark.sweep
def test_a_build_past_4_gib_is_checked_run_and_packaged(tmp_path, monkeypatch):
    """The wheel really takes that much disk."""
    put_hole_before_tensors(monkeypatch, has_checksum=True)
    folder = tmp_path / "build"
    try:
        result = opcarve.build(Stateful(), (X,), out=folder, cpu="x86-64-v2")
        np.save(tmp_path / "x.npy", X.numpy())
        command = [folder / "model_run", tmp_path / "x.npy", tmp_path / "y.npy"]
        subprocess.run(command, check=True)
        assert_equal(np.load(tmp_path / "y.npy"), Stateful()(X).detach())
        with zipfile.ZipFile(opcarve.package(folder, format="wheel", out=tmp_path).path) as wheel:
            assert wheel.getinfo("model/build/model.weights").file_size == result.weight_bytes > HOLE_BYTES
            assert wheel.testzip() is None
            assert f",{result.weight_bytes}\n" in wheel.read("model-0.1.0.dist-info/RECORD").decode()
        with (folder / "model.weights").open("r+b") as file:
            file.seek((1 << 32) + 4096)
            file.write(b"x")
        assert "damaged" in subprocess.run(command, capture_output=True, text=True).stderr
    finally:
        shutil.rmtree(tmp_path)
