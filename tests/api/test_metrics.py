"""These tests compare the counters with figures on paper and with torch's own, and hold them to limits."""

import json
import logging

import pytest
import torch
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from torch import nn
from torch._inductor import compile_fx, config
from torch._inductor import metrics as counters

import opcarve
from opcarve.api.budgets import parse_limits

MODELS = """
import torch

class Net(torch.nn.Module):
    def __init__(self, more):
        super().__init__()
        self.more = more

    def forward(self, x):
        y = x.tanh()
        return (y, x.sum(0)) if self.more else y

def small():
    return Net(False), (torch.randn(8, 32),)

def large():
    return Net(True), (torch.randn(8, 32),)
"""


class Chain(nn.Module):
    def forward(self, x, y):
        return (x * y + x).tanh()


class Sum(nn.Module):
    def forward(self, x):
        return x.sum(1)


@pytest.mark.parametrize(
    ("model", "inputs", "flops", "elements"),
    [
        (Chain(), 2, 3 * 8 * 32, 3 * 8 * 32),
        (Sum(), 1, 8 * 32, 8 * 32 + 8),
        (nn.Linear(32, 48, bias=False), 1, 2 * 8 * 32 * 48, 8 * 32 + 32 * 48 + 8 * 48),
    ],
)
def test_native_figures_equal_those_on_paper(model, inputs, flops, elements):
    native = opcarve.metrics(model, [torch.randn(8, 32) for _ in range(inputs)]).compilers["native"]
    (kernel,) = native.kernels
    assert (native.generated_kernel_count, kernel.flops, kernel.bytes_moved) == (1, flops, 4 * elements)
    assert native.nodes_num_elem == [[kernel.name, elements]]
    assert native.cpp_to_dtype_count is None and native.reasons["cpp_to_dtype_count"]


def test_machine_code_adds_up_to_the_library_that_build_ships(tmp_path):
    with opcarve.record_metrics() as recorded:
        built = opcarve.build(nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)), (torch.randn(2, 8),), out=tmp_path / "out")
    native = recorded.native
    with (tmp_path / "out" / "libmodel.so").open("rb") as file:
        sections = ELFFile(file).iter_sections()
        text = sum(section["sh_size"] for section in sections if section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR)
    sizes = [kernel.code_bytes for kernel in native.kernels]
    assert len(sizes) == 2 and all(sizes)
    assert sum(sizes) + native.runtime_code_bytes == text == built.code_bytes - native.data_bytes
    assert 0.8 * native.runtime_code_bytes < native.runtime_function_bytes <= native.runtime_code_bytes
    assert not (tmp_path / "out" / "symbols.so").exists()


def test_inductor_figures_equal_torchs_own_cold_or_warm():
    inputs = torch.randn(8, 32), torch.randn(8, 32)
    first, second = (opcarve.metrics(Chain(), inputs, compiler="inductor").compilers["inductor"] for _ in range(2))
    torch.compiler.reset()
    counters.reset()
    log, level = compile_fx.inductor_metrics_log, compile_fx.inductor_metrics_log.level
    log.setLevel(logging.INFO)
    try:
        with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
            torch.compile(Chain())(*inputs)
    finally:
        log.setLevel(level)
    direct = {name: value for name, value in vars(counters).items() if type(value) is int}
    assert direct["generated_kernel_count"] == 1 and direct["num_bytes_accessed"] == 3 * 8 * 32 * 4
    assert {name: first.counters[name] for name in direct} == direct
    assert first.nodes_num_elem == [[node.get_name(), count] for node, count in counters.nodes_num_elem]
    assert first == second
    assert first.disable_cpp_wrapper is None and "lacks it" in first.reasons["disable_cpp_wrapper"]


def test_blocks_nest_reset_and_leave_torchs_counters_alone():
    def compile_once():
        torch.compiler.reset()
        torch.compile(Chain())(torch.randn(8, 32), torch.randn(8, 32))

    counters.reset()
    counters.generated_kernel_count = 40
    with opcarve.record_metrics() as outer:
        compile_once()
        with opcarve.record_metrics() as inner:
            compile_once()
            assert inner.num_bytes_accessed == 3 * 8 * 32 * 4
            inner.reset()
            compile_once()
    assert (counters.generated_kernel_count, counters.num_bytes_accessed, counters.nodes_num_elem) == (43, 0, [])
    compile_once()
    assert (outer.generated_kernel_count, inner.generated_kernel_count) == (3, 1)
    with opcarve.record_metrics() as across_a_reset:
        compile_once()
        counters.reset()
    assert across_a_reset.generated_kernel_count == 1


def test_limits_name_what_grew(cli, tmp_path):
    source = tmp_path / "nets.py"
    source.write_text(MODELS)
    before, after = tmp_path / "before.json", tmp_path / "after.json"
    assert cli("metrics", f"{source}:small", "-o", before, "--max", "code_bytes=200kB").returncode == 0
    grown = cli("metrics", f"{source}:large", "--baseline", before, "-o", after)
    assert grown.returncode == 1
    blamed = grown.stdout.partition("native flops is 512, over 256")[2]
    assert "sum.dim_IntList  nets.py:11" in blamed and "tanh" not in blamed
    assert cli("metrics", f"{source}:small", "--baseline", after).returncode == 0
    over = cli("metrics", f"{source}:small", "--max", "code_bytes=1kB", "--json")
    assert over.returncode == 1 and json.loads(over.stdout)["exceeded"][0]["kernels"][0]["operators"] == ["aten::tanh"]
    assert "generated_kernel_count  1 -> 2" in cli("diff", before, after).stdout
    after.write_bytes(before.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert opcarve.diff(before, after).same
    after.write_text(before.read_text().replace('"uses": 1', '"uses": "one"'))
    for bad in (["--max", "code_bytes"], ["--max", "speed=1"], ["--baseline", after], ["--compiler", "gcc"]):
        assert cli("metrics", f"{source}:small", *bad).returncode == 2


def test_limits_take_units():
    assert parse_limits(["a=200kB", "b = 1.5 MiB", "c=2G", "d=7"]) == {"a": 2e5, "b": 1.5 * 2**20, "c": 2e9, "d": 7}
