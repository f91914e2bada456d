"""Runs invariance.c, the property test of batch invariance, on a build."""

import subprocess
from pathlib import Path

import opcarve
from native.csrc.sanitized import OUTLINED_CHECKS
from opcarve.native.toolchain.compilers import KERNEL_FLAGS

_STRICT = "-std=c11", "-Wall", "-Wextra", "-Wshadow", "-Wno-unused-parameter", "-Werror"


def compile_with_engine(folder, source, sanitizers="address,undefined", *, with_kernels=False, more_flags=()):
    """Compile a C program and the engine under sanitizers, and the kernels too if asked. Return its command."""
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", OUTLINED_CHECKS, *more_flags]
    if with_kernels:
        flags += [*KERNEL_FLAGS, "-O1", f"-march={opcarve.load(folder).cpu}", "model_kernels.c"]
    else:
        flags += _STRICT
    program = folder.parent / source.stem
    command = ["cc", *flags, "-I.", source, "model.c", *([] if with_kernels else ["libmodel.a"]), "-lm", "-pthread"]
    subprocess.run([*command, "-o", program], cwd=folder, check=True)
    return ["setarch", "-R", program]  # The sanitizers' shadow memory collides with the widest address randomisation.


def assert_invariant(folder, sanitizers="address,undefined", *, with_kernels=False, seeds=(0,), rounds=4):
    """Assert that no bit of a reply depends on the batch, the chunks, the threads or the cache."""
    command = compile_with_engine(
        folder, Path(__file__).with_name("invariance.c"), sanitizers, with_kernels=with_kernels
    )
    for seed in seeds:
        done = subprocess.run([*command, str(seed), str(rounds)], cwd=folder, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), f"with the seed {seed}"
        finished, _cached_tokens = map(int, done.stdout.split())
        assert finished >= 2 * rounds
