"""The C readers of .npy and weights files, on damaged files, under the address and undefined-behaviour sanitizers."""

import io
import random
import shutil
import struct
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from native.csrc.sanitized import OUTLINED_CHECKS
from opcarve.native.toolchain.compilers import KERNEL_FLAGS

GOOD = np.arange(12, dtype=np.float32).reshape(3, 4)
FRAGMENTS = [
    b"0",
    b"-1",
    b",",
    b"(",
    b")",
    b":",
    b"'",
    b"\0",
    b"L",
    b"True",
    b"b1",
    b">f8",
    b"9" * 19,
    b"1," * 70,
    b"\xff",
]


class Net(nn.Module):
    """A model whose weights hold indices as well as numbers, so damage to them could lead a kernel astray."""

    def __init__(self):
        super().__init__()
        self.linear, self.positions = nn.Linear(4, 4), nn.Embedding(6, 4)
        self.register_buffer("order", torch.tensor([3, 1, 0, 2]))
        self.register_buffer("places", torch.arange(6))
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        self.total += x.sum(0)
        x = self.linear(x)[:, self.order] + self.positions(self.places[: x.shape[0]])
        return x.index_add(1, self.order, x) + self.total


def compile_harness(folder, *compiler):
    torch.manual_seed(0)
    opcarve.build(Net(), (torch.from_numpy(GOOD),), out=folder, dynamic=["x:0=1..5"])
    np.save(folder / "good.npy", GOOD)
    shutil.copy(Path(__file__).with_name("fuzz_readers.c"), folder)
    flags = "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", *KERNEL_FLAGS, "-O1"
    files = "fuzz_readers.c", "model.c", "model_kernels.c"
    subprocess.run([*compiler, *flags, *files, "-lm", "-pthread", "-o", "harness"], cwd=folder, check=True)


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def arrays():
    variants = GOOD.astype(">i8"), np.asfortranarray(GOOD), GOOD > 3, GOOD[:0], np.array(1.5), GOOD.astype("f2")
    return [saved(GOOD), saved(GOOD, (2, 0)), saved(GOOD, (3, 0)), *map(saved, variants)]


def with_header(descr="'<f4'", order="False", shape="(3, 4)"):
    header = f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + GOOD.tobytes()


def mutated(data, rng):
    """Return the data with a few bytes replaced, inserted or cut off, often in the header."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        offset = rng.randrange(min(len(data), rng.choice((80, 1 << 20))) + 1)
        fragment = rng.choice((rng.randbytes(1), rng.choice(FRAGMENTS)))
        data[offset : offset + rng.choice((len(fragment), len(fragment), len(fragment), 0, 1, 1 << 20))] = fragment
    return bytes(data)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")
    compile_harness(folder, "cc", OUTLINED_CHECKS)
    return folder


def read_all(folder, files):
    """Return each file as C read it, or None if C refused it, and all that the runner printed on stderr."""
    names = [f"case{number}" for number in range(len(files))]
    for name, data in zip(names, files, strict=True):
        (folder / name).write_bytes(data)
        (folder / f"{name}.read").unlink(missing_ok=True)
    # The sanitizers' shadow memory collides with the widest address randomisation.
    done = subprocess.run(["setarch", "-R", "./harness", *names], cwd=folder, capture_output=True)
    stderr_text = done.stderr.decode(errors="replace")
    assert done.returncode == 0, f"{files[len(done.stdout.split()) - 1]!r}\n{stderr_text[-4000:]}"
    copies = [folder / f"{name}.read" for name in names]
    return [copy.read_bytes() if copy.exists() else None for copy in copies], stderr_text


def by_numpy(data):
    with warnings.catch_warnings(action="ignore"):
        try:
            return np.load(io.BytesIO(data))
        except Exception:
            return None


def test_what_is_read_of_a_damaged_array_is_what_numpy_reads(folder):
    rng = random.Random(0)
    files = [*arrays(), *(mutated(seed, rng) for seed in arrays() for _ in range(300))]
    copies, _ = read_all(folder, files)
    assert None not in copies[: len(arrays())] and copies.count(None) > 1000
    for data, copy in zip(files, copies, strict=True):
        if copy is not None and (expected := by_numpy(data)) is not None:
            actual = by_numpy(copy)
            assert actual is not None and actual.dtype == expected.dtype.newbyteorder("<"), data
            np.testing.assert_array_equal(actual, expected, repr(data), strict=False)


def test_headers_at_the_edges_are_refused(folder):
    files = [
        with_header(shape=f"({2**62}, 4)"),
        with_header(shape=f"({'9' * 30}, 4)"),
        with_header(shape=f"({'1,' * 65})"),
        with_header(shape="(3, -4)"),
        with_header(descr="[('a', '<f4')]"),
        with_header(descr="'<U1'"),
        with_header(descr="'<b4'"),
        with_header(order="1"),
        with_header()[:-1],
        b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
        b"",
    ]
    assert read_all(folder, files)[0] == [None] * len(files)


def test_damaged_weights_are_refused_or_run_within_bounds(folder):
    rng = random.Random(0)
    weights = (folder / "model.weights").read_bytes()
    flipped = [
        weights[:offset] + bytes([weights[offset] ^ 0x80]) + weights[offset + 1 :] for offset in range(len(weights))
    ]
    cut = [weights[:length] for length in (0, 1, 63, 64, 65, len(weights) - 1)]
    _, stderr_text = read_all(folder, [*flipped, *cut, weights + b"\0", *(mutated(weights, rng) for _ in range(500))])
    for message in ("is truncated, damaged or no weights file", "is from another build", "is out of range"):
        assert message in stderr_text
