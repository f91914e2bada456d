"""A build inside a C program that forks, handles signals, sets floating-point modes and has its files replaced."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from native.csrc.includes import INCLUDE_FLAGS
from opcarve.native import headers

HOST = Path(__file__).with_name("host.c")


@pytest.fixture(scope="module")
def host(large_builds, tmp_path_factory):
    program = tmp_path_factory.mktemp("host") / "host"
    build = large_builds[0]
    libraries = build / "libmodel.a", "-lm", "-pthread", "-Wl,--wrap=aligned_alloc"
    subprocess.run(["cc", "-I", build, HOST, *libraries, "-o", program], check=True)
    return program


@pytest.mark.parametrize("scenario", re.findall(r"^    SCENARIO\((\w+)\);", HOST.read_text(), re.MULTILINE))
def test_scenario(host, large_builds, tmp_path, scenario):
    for build, name in zip(large_builds, ("model.weights", "other.weights"), strict=True):
        shutil.copy(build / "model.weights", tmp_path / name)
    done = subprocess.run([host, scenario], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def quota_counter(tmp_path_factory):
    """A program that prints how many of 64 cores the quotas leave. It takes the current folder for the root."""
    source = """
        #define _GNU_SOURCE
        #define OC_SYSTEM_ROOT "."
        #include "cores.h"
        int main(void) { return printf("%ld", oc_quota_cores(64)) < 0; }
    """
    program = tmp_path_factory.mktemp("cores") / "cores"
    subprocess.run(["cc", *INCLUDE_FLAGS, "-xc", "-", "-pthread", "-o", program], input=source, text=True, check=True)
    return program


@pytest.mark.parametrize("max_cores", [1, 2])
def test_a_worker_leaves_its_callers_core_if_it_can_and_keeps_its_affinity(max_cores, tmp_path):
    source = """
        #define _GNU_SOURCE
        #include "cores.h"
        int main(void) {
            cpu_set_t before, after;
            sched_getaffinity(0, sizeof before, &before);
            int moves = 0;
            for (int attempt = 0; attempt < 100; attempt++) {
                const int core = oc_current_core();
                oc_leave_core(core);
                moves += oc_current_core() != core;
            }
            sched_getaffinity(0, sizeof after, &after);
            return printf("%d", moves) < 0 || !CPU_EQUAL(&before, &after);
        }
    """
    program = tmp_path / "leave"
    subprocess.run(["cc", *INCLUDE_FLAGS, "-xc", "-", "-pthread", "-o", program], input=source, text=True, check=True)
    cores = sorted(os.sched_getaffinity(0))[:max_cores]
    moves = int(subprocess.check_output(["taskset", "--cpu-list", ",".join(map(str, cores)), program]))
    if len(cores) == 1:
        assert moves == 0
    else:
        assert moves > 50  # The system may move it back at once, but seldom does.


def test_a_pool_can_be_claimed_with_what_windows_gives_as_its_process(tmp_path):
    """The pool runs on pthreads here, and only that number is taken from the Windows branch of thread.h."""
    process = re.search(r"_WIN32.*?oc_process_id\(void\) { return (.*?);", headers.source("thread.h"), re.DOTALL)
    source = f"""
        #define _GNU_SOURCE
        #include <unistd.h>
        #define getpid() ({process[1]})
        #include "pool.h"
        int main(void) {{
            oc_pool *pool = oc_pool_create(2);
            return !oc_pool_claim(pool) || oc_pool_claim(pool);
        }}
    """
    program = tmp_path / "claim"
    subprocess.run(["cc", *INCLUDE_FLAGS, "-xc", "-", "-pthread", "-o", program], input=source, text=True, check=True)
    subprocess.run([program], check=True)


def test_the_sources_call_nothing_that_android_gained_only_in_api_36(large_builds, tmp_path):
    subprocess.run(
        ["cc", "-D__ANDROID__", "-c", "model.c", "-o", tmp_path / "model.o"], cwd=large_builds[0], check=True
    )
    needed = subprocess.check_output(["nm", "-u", tmp_path / "model.o"], text=True)
    assert "pthread_create" in needed and "pthread_setaffinity_np" not in needed


def cgroup_v1(group, cores):
    """Return the files of a cgroup v1 with a quota of so many cores, or with none if that is 0."""
    return {f"cpu/{group}/cpu.cfs_quota_us": cores * 50000 or -1, f"cpu/{group}/cpu.cfs_period_us": 50000}


@pytest.mark.parametrize(
    ("membership", "settings", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a.slice/b c.service", {"a.slice/b c.service/cpu.max": "300000 100000"}, 3),
        ("0::/a/b/c", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000", "a/b/c/cpu.max": "9 1"}, 4),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/sibling/cpu.max": "1 1"}, 64),
        ("0::/../outside", {"cpu.max": "5 1"}, 5),
        ("5:cpuset:/x\n4:cpu,cpuacct:/a/b\n0::/", cgroup_v1("a", 6) | cgroup_v1("a/b", 0) | cgroup_v1("x", 1), 6),
        ("3:cpuacct:/x\n2:cpuacct,cpu:/a\n1:name=systemd:/x", cgroup_v1("a", 7) | cgroup_v1("x", 1), 7),
        ("1:cpu:/docker/f00", cgroup_v1("", 8), 8),
        ("1:cpu:/docker/f00/inner", cgroup_v1("", 8) | cgroup_v1("inner", 2), 2),
        ("", {}, 64),
    ],
)
def test_the_tightest_quota_of_a_cgroup_and_those_above_it_counts(quota_counter, tmp_path, membership, settings, cores):
    texts = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in settings.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert int(subprocess.check_output([quota_counter], cwd=tmp_path)) == cores


@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast", "-ffinite-math-only", "-funsafe-math-optimizations"])
def test_the_kernels_do_not_compile_with_unsafe_arithmetic(large_builds, flag):
    command = ["cc", flag, "-E", "model_kernels.c", "-o", os.devnull]
    done = subprocess.run(command, cwd=large_builds[0], capture_output=True, text=True)
    assert done.returncode != 0 and "add -fno-fast-math" in done.stderr
    subprocess.run([*command, "-fno-fast-math"], cwd=large_builds[0], check=True)
