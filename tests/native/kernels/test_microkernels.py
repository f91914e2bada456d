"""Every instruction set's microkernels, at the edges of their tiles, against the portable ones, bit for bit."""

import itertools
import os
import subprocess

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

import opcarve
from native.harness import SideBySide, kinds
from native.kernels import driver_cases
from native.kernels.driver_cases import CPUS
from opcarve.native.kernels.formats import BLOCKS
from opcarve.native.kernels.formats.int8 import Int8Panels

FORMATS = *BLOCKS.values(), Int8Panels()
SIZES = [(1, 64), (2, 100), (3, 200), (4, 64), (5, 130), (6, 1100), (7, 64), (13, 192)]
"""These are rows around every height of tile, by depths of whole, odd and partial blocks, and of two unpackings."""
FIRST_COLUMNS, COLUMNS_STEP = 65, 17
"""A layer's number of columns says which of the formats it is to have."""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def quantised_convolution(x, filters, groups):
    """Convolve as a model that arrives quantised does. The scale of 1/64 takes a weight of -2 to -128."""
    x = torch.fake_quantize_per_tensor_affine(x, 0.02, 120, 0, 255)
    y = F.conv2d(x, torch.fake_quantize_per_tensor_affine(filters, 1 / 64, 0, -128, 127), padding="same", groups=groups)
    return torch.fake_quantize_per_tensor_affine(y, 0.5, 128, 0, 255)


class Integers(nn.Module):
    """A model with products in each integer format, and convolutions whose filters are in each range of isa.h."""

    def __init__(self):
        super().__init__()
        shapes = itertools.product(range(len(FORMATS)), SIZES)
        self.layers = nn.ModuleList(
            nn.Linear(depth, FIRST_COLUMNS + COLUMNS_STEP * format_index) for format_index, (_, depth) in shapes
        )
        filters = itertools.product((0.9, 1.98, 2), ((70, 24, 1, 1), (33, 24, 3, 3), (24, 1, 3, 3)))
        self.filters = nn.ParameterList((2 * randn(shape)).clamp(-largest, largest) for largest, shape in filters)

    def forward(self, rows, image):
        products = [layer(rows[:count, :depth]) for layer, (count, depth) in zip(self.layers, itertools.cycle(SIZES))]
        images = [quantised_convolution(image, filters, 24 // filters.shape[1]) for filters in self.filters]
        return torch.cat([result.flatten() for result in (*products, *images)])


@pytest.fixture
def formats_by_columns(monkeypatch):
    def choose(weight, _offered):
        format_index = (weight.columns - FIRST_COLUMNS) // COLUMNS_STEP
        return FORMATS[format_index] if weight.tensor.dim() == 3 else None

    monkeypatch.setattr("opcarve.native.precision.formats.first_format", choose)


def build_integers(folder, **options):
    inputs = randn(13, 1100), randn(1, 24, 3, 5)
    result = opcarve.build(Integers(), inputs, out=folder, precision="float16", **options)
    assert {weight.format for weight in result.weights} == {stored_as.name for stored_as in FORMATS}
    for name, tensor in zip(("rows", "image"), inputs, strict=True):
        np.save(folder / f"{name}.npy", tensor)


def run_command(command, folder, **environment):
    subprocess.run([*command, "rows.npy", "image.npy", "out.npy"], cwd=folder, env=os.environ | environment, check=True)
    return np.load(folder / "out.npy")


def make_library_portable(folder):
    """Link the build's own kernels to a runtime that reports no optional instruction."""
    sources = "model.c", "-Wl,--whole-archive", "libmodel.a", "-Wl,--no-whole-archive,--allow-multiple-definition"
    flags = "-Os", "-shared", "-fPIC", "-DOC_ALLOWED_FEATURES=0"
    subprocess.run(["cc", *flags, *sources, "-lm", "-pthread", "-o", "portable.so"], cwd=folder, check=True)
    (folder / "portable.so").replace(folder / "libmodel.so")


@pytest.mark.usefixtures("formats_by_columns")
def test_x86_dot_products_give_the_portable_sums(tmp_path):
    cpus = [cpu for cpu in CPUS if cpu != "x86-64-v2"] or CPUS  # v2 has only the portable microkernels.
    build_integers(tmp_path, cpu=",".join(cpus))
    inputs = np.load(tmp_path / "rows.npy"), np.load(tmp_path / "image.npy")
    fastest = {cpu: opcarve.load(tmp_path, cpu=cpu)(*inputs) for cpu in cpus}
    make_library_portable(tmp_path)
    for cpu in cpus:
        assert np.array_equal(opcarve.load(tmp_path, cpu=cpu)(*inputs), fastest[cpu])


@pytest.mark.usefixtures("formats_by_columns")
def test_arm_dot_products_and_matrix_products_give_the_portable_sums(tmp_path):
    build_integers(tmp_path, target="aarch64-linux", static=True)
    command = "qemu-aarch64", "./model_run"
    portable, dotprod, i8mm = (
        run_command(command, tmp_path, QEMU_CPU=cpu) for cpu in ("cortex-a53", "cortex-a76", "max")
    )
    assert np.array_equal(dotprod, portable) and np.array_equal(i8mm, portable)


# Only a build that names x86-64-v4 multiplies in bfloat16. A machine without AVX-512 runs the level that it has.
@pytest.mark.parametrize(
    "cpu", [",".join(sorted({CPUS[-1], "x86-64-v4"})), pytest.param("x86-64-v2,x86-64-v4", marks=pytest.mark.sweep)]
)
def test_bfloat16_products_are_the_same_with_the_instruction_and_without(tmp_path, cpu):
    """The build compares the kernels with eager on the same rounded numbers."""
    families = driver_cases.products, driver_cases.convolutions, driver_cases.attentions
    cases = [case for family in families for case in family()[::2]]
    cases += [
        (nn.Linear(1301, 70), randn(1, 1301)),
        (nn.Linear(64, 300), randn(150, 64)),
        (nn.Linear(1100, 20), randn(30, 1100)),
    ]
    model = SideBySide([case[0] for case in cases])
    inputs = [list(case[1:]) for case in cases]
    result = opcarve.build(model, (inputs,), out=tmp_path, precision="bfloat16", cpu=cpu)
    source = (tmp_path / "model_kernels.c").read_text()
    assert "oc_bfloat16_matmul(" in source and "oc_bfloat16_attention(" in source
    assert "convolution" in kinds(opcarve.load(tmp_path))
    assert result.verification.kernel_error < 1e-4 < result.verification.relative_error < 0.02
    fastest = opcarve.load(tmp_path)(inputs)
    make_library_portable(tmp_path)
    for with_instruction, without in zip(fastest, opcarve.load(tmp_path)(inputs), strict=True):
        assert np.array_equal(with_instruction, without, equal_nan=True)
