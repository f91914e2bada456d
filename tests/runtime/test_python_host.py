"""A loaded build inside a Python program that forks, pickles it, and has its files replaced."""

import copy
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import opcarve
from opcarve.runtime import locks

MAPS = Path("/proc/self/maps")
X = np.random.default_rng(0).random((40, 768), np.float32)


def in_child(function):
    """Run a function in a forked process, and require it to succeed."""
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


@pytest.fixture
def live(large_builds, tmp_path):
    """A copy of a large build, which a test may overwrite."""
    return shutil.copytree(large_builds[0], tmp_path / "live")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A build whose weights are small enough to be read into memory, and not mapped."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(768, 32), nn.Sigmoid(), nn.Linear(32, 32), nn.Softmax(-1)).eval()
    folder = tmp_path_factory.mktemp("small")
    opcarve.build(model, (torch.from_numpy(X),), out=folder)
    return folder


def test_a_small_build_outlives_whatever_is_done_to_its_files(small, large_builds, tmp_path):
    def serve():
        network = opcarve.load(shutil.copytree(small, tmp_path / "live"))
        before = network(X)
        shutil.copytree(large_builds[0], tmp_path / "live", dirs_exist_ok=True)
        assert np.array_equal(network(X), before)
        assert opcarve.load(tmp_path / "live")(X)[1] == 1
        for name in "libmodel.so", "model.weights":
            os.truncate(tmp_path / "live" / name, 0)
        assert np.array_equal(network(X), before)

    in_child(serve)


def test_a_large_build_that_is_copied_over_while_busy_answers_rightly_or_refuses(live, large_builds):
    def serve():
        networks = [opcarve.load(live, threads=2) for _ in range(2)]
        before = networks[0](X)[0]
        assert MAPS.read_text().count(str(live / "model.weights")) == 2

        def until_refused(network):
            with pytest.raises(opcarve.InputError, match="overwritten while in use"):
                while True:
                    assert np.array_equal(network(X)[0], before)

        with ThreadPoolExecutor() as pool:
            busy = pool.map(until_refused, networks)
            shutil.copytree(large_builds[1], live, dirs_exist_ok=True)
            list(busy)
        assert np.array_equal(opcarve.load(live)(X)[0], opcarve.load(large_builds[1])(X)[0])

    in_child(serve)


def test_a_library_loads_where_memory_files_are_refused(small, tmp_path):
    def serve():
        def refuse(name):
            raise PermissionError

        os.memfd_create = refuse
        folder = shutil.copytree(small, tmp_path / "live")
        with (folder / "libmodel.so").open("ab") as library:
            library.write(b"a library that this process has not loaded")
        network = opcarve.load(folder)
        os.truncate(folder / "libmodel.so", 0)
        assert np.array_equal(network(X), opcarve.load(small)(X))

    in_child(serve)


def test_a_fork_during_a_call_gives_the_child_whole_state_and_its_threads(live):
    network = opcarve.load(live, threads=3)
    done = threading.Event()
    expected = network(X)[0]

    def keep_busy():
        while not done.is_set():
            network(X)

    def child():
        product, count = network(X)
        _, next_count = network(X)
        assert np.array_equal(product, expected) and next_count == count + 1 and thread_count() == 3

    with ThreadPoolExecutor() as pool:
        busy = pool.submit(keep_busy)
        try:
            for _ in range(4):
                in_child(child)
        finally:
            done.set()
        busy.result()


def test_a_fork_does_not_wait_for_ever_and_then_the_state_must_be_reset(live, monkeypatch):
    monkeypatch.setattr(locks, "FORK_TIMEOUT_SECONDS", 0.01)
    network = opcarve.load(live)
    inside, done = threading.Event(), threading.Event()
    network.observe(lambda step, buffers: (inside.set(), done.wait()))

    def child():
        network.observe(None)
        with pytest.raises(opcarve.InputError, match="half written; reset it"):
            network(X)
        network.reset()
        assert network(X)[1] == 1

    with ThreadPoolExecutor() as pool:
        call = pool.submit(network, X)
        inside.wait()
        try:
            in_child(child)
        finally:
            done.set()
        assert call.result()[1] == 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_a_copy_starts_from_the_same_state_and_goes_its_own_way(live, monkeypatch, duplicate):
    monkeypatch.chdir(live.parent)
    network = opcarve.load(live.name, threads=2)
    monkeypatch.chdir("/")
    expected = network(X)
    network(X[:3])
    duplicated = duplicate(network)
    assert [duplicated(X[:3])[1], duplicated(X)[1], network(X)[1]] == [3, 4, 3]
    network.close()
    duplicated.reset()
    np.testing.assert_equal(duplicated(X), expected)
    with pytest.raises(opcarve.InputError, match="closed"):
        duplicate(network)


def test_a_pickle_runs_in_another_process_and_refuses_another_build(live, large_builds):
    network = opcarve.load(live)
    expected = network(X)[0]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_equal(pool.apply(network, (X,)), (expected, 2))
    pickled = pickle.dumps(network)
    shutil.rmtree(live)
    for _ in ("missing", "replaced"):
        with pytest.raises(opcarve.InputError, match="no longer holds the build"):
            pickle.loads(pickled)
        shutil.copytree(large_builds[1], live, dirs_exist_ok=True)


def test_workers_leave_the_core_to_which_openmp_binds_the_main_thread(small):
    """The OpenMP library is loaded as importing torch loads it, which would take seconds."""
    openmp = next(line.split()[-1] for line in MAPS.read_text().splitlines() if "libgomp" in line)
    script = f"""
import ctypes, os, opcarve
import numpy  # Its own threads must not count as workers.
given = os.sched_getaffinity(0)
def workers_cores(threads):
    before = set(os.listdir("/proc/self/task"))
    with opcarve.load({str(small)!r}, threads):
        return [os.sched_getaffinity(int(thread)) for thread in set(os.listdir("/proc/self/task")) - before]
unbound = workers_cores(0)
ctypes.CDLL({openmp!r}, ctypes.RTLD_GLOBAL)
assert len(os.sched_getaffinity(0)) == 1
assert workers_cores(0) == unbound and workers_cores(3) == [given, given]
os.sched_setaffinity(0, {{max(given)}})
assert workers_cores(0) == [] and workers_cores(2) == [{{max(given)}}]
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"OMP_PROC_BIND": "true"}, check=True, timeout=60)


def test_a_parent_projects_fast_math_does_not_reach_the_kernels(small, tmp_path):
    flags = "-DCMAKE_C_FLAGS=-Ofast -ffast-math -ffinite-math-only"
    subprocess.run(["cmake", "-S", small, "-B", tmp_path, flags], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    x = X.copy()
    x[0, 0] = np.nan
    np.save(tmp_path / "x.npy", x)
    subprocess.run(["./model_run", "--weights", small / "model.weights", "x.npy", "y.npy"], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), opcarve.load(small)(x))
