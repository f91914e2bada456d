"""Builds for other machines, and for several CPUs at once. tests/sweeps/cross.py has those that take zig minutes."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch import nn

import opcarve
from native.harness import SideBySide, in_sweeps, sabotage
from native.kernels import driver_cases
from opcarve.capture.sources import demo
from opcarve.native import headers
from opcarve.native.kernels.formats import BLOCKS
from opcarve.native.kernels.formats.halves import Halves
from opcarve.native.kernels.formats.int8 import Int8Panels
from opcarve.native.toolchain.compilers import KERNEL_FLAGS, cpu_flags
from opcarve.native.toolchain.cpus import runnable_cpus
from opcarve.native.toolchain.targets import TARGETS

SMALL = nn.ReLU(), (torch.ones(3),)
FLEET = "x86-64-v2,x86-64-v3,x86-64-v4"
EMULATED = {"aarch64-linux": "qemu-aarch64", "wasm32": "node"}


def files_of(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def run_demo(folder, *emulator):
    """Run the demo's runner, compare its output with eager's if it succeeds, and return the finished process."""
    model, (image,) = demo.model()
    np.save(folder / "in.npy", image.numpy())
    done = subprocess.run([*emulator, "./model_run", "in.npy", "out.npy"], cwd=folder, capture_output=True, text=True)
    if done.returncode == 0:
        np.testing.assert_allclose(np.load(folder / "out.npy"), model(image).detach(), rtol=1e-4)
    return done


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    return folder, opcarve.build("demo", out=folder, cpu="x86-64-v4, x86-64-v2,x86-64-v3")


def test_a_fleet_build_takes_the_best_level_over_one_weights_file(fleet):
    folder, result = fleet
    assert (result.cpu, result.verification.cpu) == (FLEET, ",".join(runnable_cpus()[1:]))
    assert [path.name for path in folder.glob("*.weights")] == ["model.weights"]
    assert opcarve.load(folder).cpu == runnable_cpus()[-1]
    assert opcarve.load(folder, cpu="x86-64-v2").cpu == "x86-64-v2"
    with pytest.raises(opcarve.InputError, match="choose from x86-64-v2"):
        opcarve.load(folder, cpu="avx2")


def test_on_nehalem_the_fleet_build_runs_and_an_avx2_build_refuses(fleet, tmp_path):
    folder, outputs = fleet[0], {}
    for processor in ("Nehalem", "Haswell"):
        assert run_demo(folder, "qemu-x86_64", "-cpu", processor).returncode == 0
        outputs[processor] = np.load(folder / "out.npy")
    # Fused multiply-adds round differently, which shows whose kernels ran.
    assert np.array_equal(outputs["Nehalem"], opcarve.load(folder, cpu="x86-64-v2")(*demo.model()[1]))
    assert not np.array_equal(outputs["Nehalem"], outputs["Haswell"])
    opcarve.build("demo", out=tmp_path, cpu="x86-64-v3")
    for refused in (
        run_demo(tmp_path, "qemu-x86_64", "-cpu", "Nehalem"),
        run_demo(folder, "qemu-x86_64", "-cpu", "core2duo"),
    ):
        assert refused.returncode == 2 and "this CPU lacks instructions" in refused.stderr


def test_cmake_builds_a_fleet_too(tmp_path):
    opcarve.build(*SMALL, out=tmp_path / "source", cpu=FLEET)
    subprocess.run(["cmake", "-S", "source", "-B", "made"], cwd=tmp_path, check=True)
    subprocess.run(["cmake", "--build", "made"], cwd=tmp_path, check=True)
    np.save(tmp_path / "x.npy", np.float32([-1, 2, 3]))
    runner = "made/model_run", "--weights", "source/model.weights", "x.npy", "y.npy"
    subprocess.run(["qemu-x86_64", "-cpu", "Nehalem", *runner], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "y.npy").tolist() == [0, 2, 3]


def break_softmax(monkeypatch, condition):
    """Make softmax twice too large wherever the preprocessor finds `condition` true."""
    sabotage(monkeypatch, "softmax.h", "1 / sum", f"\n#if {condition}\n2 *\n#endif\n1 / sum")


@pytest.mark.parametrize(
    ("options", "condition", "cpu", "named"),
    [
        ({"cpu": FLEET}, "!defined(__AVX__)", "x86-64-v2", True),
        ({"target": "aarch64-linux"}, "defined(__aarch64__)", "armv8-a", False),
        ({"target": "wasm32"}, "defined(__wasm__)", "simd128", False),
        ({"target": "wasm32"}, "1", "simd128", True),
    ],
)
def test_it_is_the_targets_own_code_that_is_verified(tmp_path, monkeypatch, options, condition, cpu, named):
    break_softmax(monkeypatch, condition)
    with pytest.raises(opcarve.VerificationError) as caught:
        opcarve.build(nn.Softmax(-1), (torch.randn(4, 9),), out=tmp_path / "out", **options)
    verification = caught.value.verification
    assert (verification.cpu, verification.divergence is not None) == (cpu, named)
    assert list(tmp_path.iterdir()) == []


def test_a_static_arm_runner_needs_nothing_else(tmp_path, cli):
    folder = tmp_path / "for the boärd"
    done = cli("build", "demo", "-o", folder, "--target", "aarch64-linux", "--static")
    assert done.returncode == 0 and "under qemu-aarch64" in done.stdout
    assert files_of(folder) == set(manifest_of(folder)["files"])
    with (folder / "libmodel.so").open("rb") as library, (folder / "model_run").open("rb") as runner:
        assert ELFFile(library)["e_machine"] == "EM_AARCH64"
        assert not {"PT_INTERP", "PT_DYNAMIC"} & {segment["p_type"] for segment in ELFFile(runner).iter_segments()}
    assert run_demo(folder, "qemu-aarch64").returncode == 0
    done = cli("run", folder)
    assert done.returncode == 2 and "is for aarch64-linux" in done.stderr


def test_a_build_for_this_kind_of_machine_loads_here(tmp_path):
    assert opcarve.build(*SMALL, out=tmp_path, target="x86_64-linux", cpu="x86-64-v2").verification.ok
    assert opcarve.load(tmp_path)(np.float32([-1, 2, 3])).tolist() == [0, 2, 3]


class Everything(nn.Module):
    """State, a dynamic axis, a written input, an empty output and inputs of several types."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(40, 24)
        self.register_buffer("total", torch.ones(24))

    def forward(self, x, counts, keep, half):
        self.total += self.linear(x).sum(0)
        counts += 2**40
        return {"total": self.total * 1, "kept": x[:, 1:] * keep, "none": x[:, :0], "half": half * 2}


@pytest.mark.parametrize(
    ("target", "precision"), [("aarch64-linux", "float32"), ("wasm32", "float32"), ("wasm32", "int8")]
)
def test_every_kind_of_buffer_crosses_to_the_emulator(tmp_path, target, precision):
    torch.manual_seed(0)
    inputs = torch.randn(5, 40), torch.arange(3), torch.rand(39) > 0.5, torch.randn(2).half()
    result = opcarve.build(Everything(), inputs, out=tmp_path, target=target, dynamic=["x:0=1..9"], precision=precision)
    assert (result.verification.ok, result.verification.emulator) == (True, EMULATED[target])
    assert result.verification.samples > 2


@pytest.mark.parametrize("target", ["aarch64-linux", in_sweeps("wasm32")])
def test_the_drivers_match_eager_at_their_edges(tmp_path, target):
    torch.manual_seed(0)
    families = driver_cases.products, driver_cases.convolutions, driver_cases.attentions, driver_cases.rows
    cases = [case for family in families for case in family()[::4]]
    model, inputs = SideBySide([case[0] for case in cases]), [list(case[1:]) for case in cases]
    assert opcarve.build(model, (inputs,), out=tmp_path, target=target).verification.ok


@pytest.mark.parametrize("target", [in_sweeps("aarch64-linux"), "wasm32"])
def test_every_quantised_format_multiplies_there_by_one_row_and_by_many(tmp_path, monkeypatch, target):
    formats = *BLOCKS.values(), Int8Panels(), Halves(torch.float16), Halves(torch.bfloat16)

    def by_columns(weight, _offered):
        return formats[weight.columns - 65]

    monkeypatch.setattr("opcarve.native.precision.formats.first_format", by_columns)
    torch.manual_seed(0)
    layers = [nn.Linear(100, 65 + number) for number in range(len(formats))]
    inputs = [[torch.randn(rows, 100)] for rows in (1, 9) for _ in layers]
    result = opcarve.build(SideBySide(layers * 2), (inputs,), out=tmp_path, target=target, precision="float16")
    assert {weight.format for weight in result.weights} == {stored_as.name for stored_as in formats}
    assert result.verification.ok and result.verification.kernel_error < 1e-4


def test_with_no_emulator_and_no_system_compiler_the_build_is_marked_unverified(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = cli("build", "demo", "-o", tmp_path / "out", "--target", "wasm32")
    assert done.returncode == 0 and "unverified  node is not on PATH" in done.stdout
    verification = manifest_of(tmp_path / "out")["verification"]
    assert (verification["ok"], verification["unverified"]) == (None, "node is not on PATH")


def test_macos_is_compiled_and_its_sources_are_checked_here(tmp_path, monkeypatch):
    result = opcarve.build(*SMALL, out=tmp_path, target="aarch64-macos")
    assert (result.verification.ok, result.verification.cpu) == (None, runnable_cpus()[-1])
    assert files_of(tmp_path) == set(manifest_of(tmp_path)["files"])
    for name in ("libmodel.dylib", "model_run"):
        assert (tmp_path / name).read_bytes()[:8] == bytes.fromhex("cffaedfe0c000001")  # 64-bit Mach-O for Arm.
    break_softmax(monkeypatch, "1")
    with pytest.raises(opcarve.VerificationError):
        opcarve.build(nn.Softmax(-1), (torch.randn(4, 9),), out=tmp_path, target="aarch64-macos")


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_c_compiles_without_warnings_for_every_target(fleet, tmp_path, target):
    (tmp_path / "opcarve").mkdir()
    for path in headers.paths().values():
        shutil.copy(path, tmp_path / "opcarve")
    model = ["#define _GNU_SOURCE", f'#include "{fleet[0] / "model.h"}"', "#define OC_MODEL(suffix) model_##suffix"]
    # A microcontroller has its own runtime, and none of the others.
    names = ["bare.h", "small_convolution.h", "vector_math.h"] if target.microcontroller else headers.paths()
    names = [name for name in names if not name.startswith("isa_")]  # microkernels.h includes the target's own.
    included = (f'#include "opcarve/{name}"' for name in names)
    (tmp_path / "every.c").write_text("\n".join([*model, *included, ""]))
    flags = "-std=c11", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-Wno-unused-parameter", *KERNEL_FLAGS
    machine = "-target", target.triple, *target.compile_flags, *cpu_flags(target.default_cpu, zig=True)
    command = [sys.executable, "-m", "ziglang", "cc", *machine, *flags, "-c", "every.c"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "riscv64"], "choose from aarch64-linux, x86_64-linux, wasm32"),
        (["--target", ""], "unknown --target"),
        (["--target", "wasm32", "--static"], "--static goes with the Linux targets"),
        (["--target", "aarch64-linux", "--cpu", "x86-64-v3"], "does not go with aarch64-linux"),
        (["--target", "x86_64-windows", "--cpu", "native"], "choose from x86-64-v2"),
        (["--cpu", "x86-64-v2,"], "unknown --cpu ''"),
    ],
)
def test_bad_options(tmp_path, cli, flags, message):
    done = cli("build", "demo", "-o", tmp_path / "out", *flags)
    assert done.returncode == 2 and message in done.stderr and len(done.stderr.splitlines()) == 1
    assert list(tmp_path.iterdir()) == []


def test_a_cross_build_names_the_missing_extra(tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    done = cli("build", "demo", "-o", tmp_path, "--target", "wasm32")
    assert done.returncode == 2 and "--target wasm32 needs the extra opcarve[cross]" in done.stderr
