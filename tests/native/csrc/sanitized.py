"""Helpers that compile and run a build's C under the sanitizers."""

import subprocess

import numpy as np
import torch

import opcarve
from native.harness import SideBySide, assert_equal
from opcarve.native.toolchain.compilers import KERNEL_FLAGS

OUTLINED_CHECKS = "--param=asan-instrumentation-with-call-threshold=0"
"""AddressSanitizer makes the same checks through calls, and GCC compiles the kernels in a third of the time."""


def compile_sanitized(folder, sanitizers):
    """Compile the build's runner as a.out. The runner allocates buffers of exactly their size, so overruns show."""
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", OUTLINED_CHECKS, *KERNEL_FLAGS, "-O1"]
    sources = "model.c", "model_kernels.c", "model_run.c"
    cpu = opcarve.load(folder).cpu
    subprocess.run(["cc", *flags, f"-march={cpu}", *sources, "-lm", "-pthread"], cwd=folder, check=True)


def run_sanitized(folder, tensors, output_count=1):
    """Run a.out on these inputs, and return the finished process and the names of its output files."""
    files = [f"{number}.npy" for number in range(len(tensors) + output_count)]
    for file, tensor in zip(files, tensors, strict=False):
        np.save(folder / file, tensor.numpy())
    # The sanitizers' shadow memory collides with the widest address randomisation.
    command = ["setarch", "-R", "./a.out", "--threads", "3", *files]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True), files[len(tensors) :]


def assert_clean(folder, tensors, expected):
    done, files = run_sanitized(folder, tensors, len(opcarve.load(folder).outputs))
    assert (done.returncode, done.stderr) == (0, "")
    assert_equal([np.load(folder / file) for file in files], expected, atol=2e-5)


def assert_cases_are_clean(cases, folder, sanitizers):
    model = SideBySide([case[0] for case in cases])
    inputs = [list(case[1:]) for case in cases]
    opcarve.build(model, (inputs,), out=folder)
    compile_sanitized(folder, sanitizers)
    with torch.no_grad():
        assert_clean(folder, [tensor for case in inputs for tensor in case], model(inputs))
