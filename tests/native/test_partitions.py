"""What the native partitions of a mixed run share: their threads, and the cache."""

import gc
import shutil
from pathlib import Path

import torch

import opcarve
from cases.edge_cases import Fn
from opcarve import native
from opcarve.native import partitions


def test_the_partitions_of_a_mixed_run_share_one_pool_which_ends_with_them():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def forward(x):
        return torch.linalg.pinv(torch.linalg.pinv(x.tanh() + 9 * torch.eye(64)).tanh()).tanh()

    x = torch.randn(64, 64)
    expected, before = forward(x), threads()
    compiled = opcarve.compile(Fn(forward), (x,), threads=7)
    assert [partition.handler for partition in compiled.plan.pieces].count("native") == 3
    torch.testing.assert_close(compiled(x), expected, rtol=1e-3, atol=1e-4)
    workers = threads() - before
    assert 6 <= len(workers) < 12
    del compiled
    gc.collect()
    assert len(workers & threads()) <= len(workers) - 5  # The last to be joined may linger in /proc for a moment.


def test_every_file_that_the_compiler_ships_is_in_the_caches_key(tmp_path, monkeypatch):
    package = shutil.copytree(Path(native.__file__).parent, tmp_path / "native", ignore=shutil.ignore_patterns("*.py*"))
    monkeypatch.setattr(native, "__file__", str(package / "__init__.py"))
    files = [path for path in package.rglob("*") if path.is_file()]
    keys = {partitions._shipped_code.__wrapped__()}
    for path in files:
        path.write_bytes(path.read_bytes() + b"\n")
        keys.add(partitions._shipped_code.__wrapped__())
    assert {"pool.h", "model.c.jinja"} <= {path.name for path in files} and len(keys) == len(files) + 1
