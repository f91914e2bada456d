"""When a run allocates, takes a lock or makes a system call, as docs/deploying.md promises a real-time host."""

import signal
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import opcarve

MAX_ROWS = 48
COUNTED = "malloc", "calloc", "realloc", "aligned_alloc", "free", "pthread_mutex_lock"


class Stream(nn.Module):
    """A model with state, random numbers, a dynamic size, and an output whose size depends on the data."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("total", torch.zeros(64))

    def forward(self, x):
        self.total += x.sum(0)
        return (self.layer(x) + self.total + torch.rand_like(x)).softmax(-1), x[x > 0]


@pytest.fixture(scope="module")
def run_host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real_time")
    opcarve.build(Stream().eval(), (torch.randn(4, 64),), out=folder, dynamic=[f"x:0=1..{MAX_ROWS}"])
    source = Path(__file__).with_name("real_time.c")
    wraps = [f"-Wl,--wrap={name}" for name in COUNTED]
    subprocess.run(["cc", "-I.", source, "libmodel.a", *wraps, "-lm", "-pthread", "-o", "host"], cwd=folder, check=True)

    def run(memory, threads, start_rows):
        command = "./host", memory, str(threads), str(start_rows)
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("memory", "start_rows"), [("caller", 1), ("heap", MAX_ROWS)])
def test_one_thread_with_enough_memory_never_allocates_locks_or_calls_the_system(run_host, memory, start_rows):
    done = run_host(memory, threads=1, start_rows=start_rows)
    assert (done.returncode, done.stdout) == (0, "0")


def test_the_heap_grows_with_the_sizes(run_host):
    """The allocator may itself call the system, and so be killed before the count is printed."""
    done = run_host("heap", threads=1, start_rows=1)
    assert done.returncode == -signal.SIGSYS or int(done.stdout) > 0


def test_several_threads_call_the_system(run_host):
    assert run_host("caller", threads=2, start_rows=MAX_ROWS).returncode == -signal.SIGSYS
