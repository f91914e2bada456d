"""Builds for cores with no operating system, run under QEMU."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from cases.edge_cases import Fn
from native.harness import in_sweeps, sabotage
from opcarve.native.toolchain import bare_metal
from opcarve.native.toolchain.compilers import find_toolchain
from opcarve.native.toolchain.targets import TARGETS
from opcarve.native.verify import replay
from opcarve.runtime.answers import FILE as ANSWERS

CORES = ["cortex-m4", "cortex-m55"]
"""The Cortex-M7 runs the int8 kernels of the Cortex-M4."""
EXAMPLE = Path(__file__).parents[3] / "examples" / "keywords"


def with_samples(model, *shape):
    """Return the model with the batch statistics of its own activations, and samples like those."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, *shape[1:]))
    return model.eval(), [(torch.randn(shape),) for _ in range(6)]


@pytest.fixture(scope="module")
def spotter(tmp_path_factory):
    torch.manual_seed(0)
    model, samples = with_samples(runpy.run_path(EXAMPLE / "spotter.py")["ds_cnn"](), 1, 1, 49, 10)
    opcarve.build(model, samples[0], out=(host := tmp_path_factory.mktemp("host")), precision="int8", samples=samples)
    return model, samples, opcarve.load(host)


@pytest.fixture
def emulated_calls(monkeypatch):
    """Return a list that gets the inputs and results of each call that verification makes on the emulated core."""
    calls_made, real = [], replay.replay

    def recording(exchange, signatures, calls):
        results = list(real(exchange, signatures, calls))
        calls_made.extend(zip((inputs for _, inputs in calls), results, strict=True))
        return iter(results)

    monkeypatch.setattr("opcarve.native.verify.verifier.replay", recording)
    return calls_made


@pytest.mark.parametrize("core", CORES)
def test_a_keyword_spotter_is_small_and_equals_the_hosts_build(spotter, emulated_calls, tmp_path, core):
    model, samples, host = spotter
    result = opcarve.build(model, samples[0], out=tmp_path, target=core, precision="int8", samples=samples)
    assert (result.verification.ok, result.verification.emulator) == (True, "qemu-system-arm")
    assert len(emulated_calls) > len(samples)
    for inputs, actual in emulated_calls:
        np.testing.assert_allclose(actual["output"], host(*inputs.values()), rtol=1e-5, atol=1e-5)
    header = (tmp_path / "model.h").read_text()
    scratch, pair = int(re.search(r"(\d+) bytes of it are scratch", header)[1]), 2 * 64 * 25 * 5
    assert f"#define MODEL_MEMORY_BYTES {result.memory_bytes}\n" in header
    assert result.code_bytes <= 12_000 and result.memory_bytes <= 1.1 * pair + scratch and scratch < 2000
    symbols = subprocess.run(["nm", tmp_path / "libmodel.a"], capture_output=True, text=True, check=True).stdout
    assert "model_run" in symbols and not re.search("alloc|free|pthread|printf|fopen|atomic", symbols)
    assert not re.search(r" [bBdD] ", symbols)  # Nothing in RAM but what the caller gives.
    assert (tmp_path / ANSWERS).exists() and opcarve.verify(tmp_path).problems == ()


def test_a_run_rounds_to_nearest_whatever_the_firmware_has_set(emulated_calls, tmp_path):
    """The replaying program sets the core to round upwards, which would make each sum larger than `x`."""
    opcarve.build(Fn(lambda x: x + 1e-20), (torch.rand(8) + 1,), out=tmp_path, target="cortex-m55")
    assert emulated_calls and all(
        np.array_equal(actual["output"], *inputs.values()) for inputs, actual in emulated_calls
    )


class Odd(nn.Module):
    """Sizes that fill no word or vector, groups, dilation, a batch, a multiplier, and both kinds of addend."""

    def __init__(self):
        super().__init__()
        self.stem, self.grouped = nn.Conv2d(3, 10, 3, 2, 1), nn.Conv2d(10, 10, (1, 3), 1, (0, 2), 2, groups=2)
        self.depthwise, self.doubled = nn.Conv2d(10, 10, 5, padding=2, groups=10), nn.Conv2d(10, 20, 3, 2, groups=10)
        self.line, self.last = nn.Conv1d(20, 7, 2), nn.Conv1d(7, 3, 1)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (x + self.grouped(x)).relu()
        x = self.doubled(x.tanh() + self.depthwise(x)).clamp(0, 6)
        y = self.line(x.flatten(2))
        return self.last(y.relu()).mean(2), y.sigmoid()


@pytest.mark.parametrize("core", CORES)
def test_int8_convolutions_of_every_shape(tmp_path, core):
    torch.manual_seed(0)
    model, samples = with_samples(Odd(), 3, 3, 13, 11)
    result = opcarve.build(model, samples[0], out=tmp_path, target=core, precision="int8", samples=samples)
    assert result.verification.ok and result.verification.relative_error < 0.05
    assert sum(kernel.kind.startswith("small_") for kernel in result.kernels) == 6


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.cell = nn.Embedding(300, 16), nn.GRU(16, 16, batch_first=True)
        self.layer, self.head = nn.TransformerEncoderLayer(16, 2, 256, batch_first=True), nn.Conv1d(5, 3, 3)
        self.register_buffer("total", torch.ones(3))

    def forward(self, ids):
        y = self.head(self.layer(self.cell(self.table(ids))[0])).tanh()
        self.total += y[0].mean(1)
        return y.sort()[0], self.total * 2


@pytest.mark.parametrize("precision", ["float32", in_sweeps("float16"), "int8", in_sweeps("int4")])
def test_other_layers_state_and_every_precision(tmp_path, precision):
    torch.manual_seed(0)
    ids = torch.randint(300, (1, 5))
    result = opcarve.build(Mixed().eval(), (ids,), out=tmp_path, target="cortex-m7", precision=precision)
    assert (result.verification.ok, result.verification.emulator) == (True, "qemu-system-arm")


def test_it_is_the_cores_own_code_that_is_verified(spotter, tmp_path, monkeypatch):
    model, samples, _ = spotter
    sabotage(monkeypatch, "small_convolution.h", "__smlatt(odd,", "__smlatt(even,")
    with pytest.raises(opcarve.VerificationError):
        opcarve.build(model, samples[0], out=tmp_path, target="cortex-m4", precision="int8", samples=samples)


STATUSES = """
#include <string.h>
#include "model.h"
static _Alignas(MODEL_ALIGNMENT) unsigned char memory[MODEL_MEMORY_BYTES + 1];
static int started(unsigned char *at, size_t bytes, size_t weight_bytes, model_context **context) {
    return model_init(context, at, bytes, model_weights, weight_bytes, 1);
}
static __attribute__((noinline)) bool all_hold(void) {
    model_context *context;
    float row[4];
    return started(memory, MODEL_MEMORY_BYTES - 1, MODEL_WEIGHT_BYTES, &context) == MODEL_OUT_OF_MEMORY && !context
        && started(memory + 1, MODEL_MEMORY_BYTES, MODEL_WEIGHT_BYTES, &context) == MODEL_BAD_ARGUMENT
        && started(memory, MODEL_MEMORY_BYTES, MODEL_WEIGHT_BYTES - 1, &context) == MODEL_WEIGHTS_DAMAGED
        && started(memory, MODEL_MEMORY_BYTES, MODEL_WEIGHT_BYTES, &context) == MODEL_OK
        && model_verify_weights(context) == MODEL_OK && model_run(context, NULL, row) == MODEL_BAD_ARGUMENT
        && model_run(context, (int64_t[]){9}, row) == MODEL_BAD_VALUE
        && strstr(model_last_error(context), "an index is out of range")
        && model_run(context, (int64_t[]){2}, row) == 0;
}
void start(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;
    const int code = all_hold() ? 0x20026 : 0x20023;
    __asm__ volatile("mov r1, %0; movs r0, #0x18; bkpt 0xAB" : : "r"(code) : "r0", "r1");
}
extern char stack_top[];
__attribute__((section(".vectors"), used)) static const void *const vectors[] = {stack_top, start};
"""


def test_bad_memory_and_bad_values_give_a_status(tmp_path):
    opcarve.build(nn.Embedding(3, 4), (torch.tensor([1]),), out=tmp_path / "net", target="cortex-m4")
    (tmp_path / "main.c").write_text(STATUSES)
    target = TARGETS["cortex-m4"]
    program = find_toolchain(target).link_for_emulator(tmp_path / "net", "model", tmp_path / "main.c")
    assert bare_metal.emulate("qemu-system-arm", target.microcontroller, program).returncode == 0


def test_without_the_emulator_the_build_says_that_it_was_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr("opcarve.native.verify.machines.find_emulator", lambda _: None)
    verification = opcarve.build(nn.Linear(4, 4), (torch.ones(4),), out=tmp_path, target="cortex-m55").verification
    assert (verification.ok, verification.unverified) == (None, "qemu-system-arm is not on PATH")


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (nn.Linear(64, 8), {"dynamic": ["input:0=1..8"]}, "has fixed sizes, and input:0 is dynamic"),
        (Fn(lambda x: x[x > 0]), {}, "depends on its data"),
        (nn.Sequential(nn.Linear(64, 900), nn.Linear(900, 9)), {"max_memory": "4kB"}, r"linear in 0 \(14,400\)"),
        (nn.Sequential(nn.Linear(64, 900), nn.Linear(900, 9)), {"max_weights": "4kB"}, r"the largest: 0 \("),
    ],
)
def test_what_a_microcontroller_cannot_hold_is_refused(tmp_path, model, options, words):
    with pytest.raises(opcarve.InputError, match=words):
        opcarve.build(model, (torch.randn(4, 64),), out=tmp_path / "net", target="cortex-m4", **options)
    assert not (tmp_path / "net").exists()


@pytest.mark.sweep
def test_the_example_hears_the_words(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE / "spot.py", "--out", tmp_path], capture_output=True, text=True)
    pairs = re.findall(r"said (\w+), heard (\w+)", done.stdout)
    assert len(pairs) == 8 and all(said == heard for said, heard in pairs), done.stdout + done.stderr
