"""Which CPUs a build is for, and which of them this machine can run.

A CPU is named by an x86-64 level such as `x86-64-v3`, or on another architecture by the target's one name for it.
"""

import platform

import numpy
import torch

from opcarve.errors import InputError
from opcarve.native.toolchain.targets import HOST, X86_LEVELS, Target

_LEVEL_FEATURES = (
    ("SSE42", "POPCNT"),
    ("AVX2", "FMA3", "F16C"),
    ("AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL"),
)
"""The features that x86-64-v2, v3 and v4 add, by NumPy's names."""


def runnable_cpus() -> tuple[str, ...]:
    """Return the CPUs whose code this machine runs, with the best last."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return (platform.machine(),)
    features = numpy._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    runnable = ["x86-64"]
    for level, needed in zip(X86_LEVELS, _LEVEL_FEATURES, strict=True):
        if not all(features.get(feature) for feature in needed):
            break
        runnable.append(level)
    return tuple(runnable)


def resolve_cpu(cpu: str) -> str:
    """Check one CPU's name, and turn `native` into this machine's ISA level.

    Unlike -march=native, an ISA level is something that the library can check for when it opens.
    """
    runnable = runnable_cpus()
    choices = ("native", *X86_LEVELS) if runnable[0] == "x86-64" else ("native",)
    if cpu not in choices:
        raise InputError(f"unknown --cpu {cpu!r}; choose from {', '.join(choices)}")
    return runnable[-1] if cpu == "native" else cpu


def resolve_cpus(cpus: str | None, target: Target) -> str:
    """Return a build's `--cpu` as one CPU, or as several ISA levels with commas between them, the lowest first."""
    if cpus is None:
        return target.default_cpu or resolve_cpu("native")
    chosen = sorted({cpu.strip() for cpu in cpus.split(",")})
    is_x86_host = target.name == HOST.name and HOST.name.startswith("x86_64")
    if is_x86_host or not target.default_cpu:
        return ",".join(sorted({resolve_cpu(cpu) for cpu in chosen}))
    choices = X86_LEVELS if target.default_cpu in X86_LEVELS else (target.default_cpu,)
    if unknown := [cpu for cpu in chosen if cpu not in choices]:
        raise InputError(f"--cpu {unknown[0]!r} does not go with {target.name}; choose from {', '.join(choices)}")
    return ",".join(chosen)


def has_fast_bfloat16() -> bool:
    """Return whether this machine multiplies bfloat16 faster than float32, by the rule of the runtime's cpu.h."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") and capabilities.get("sse4a"))  # Only AMD's CPUs have SSE4a.


def may_have_bfloat16(asked: str | None, cpus: str) -> bool:
    """Return whether a build for `cpus` may run on a CPU with fast bfloat16. `asked` is `--cpu` as it was typed.

    A build that names AVX-512's level may meet such a CPU anywhere, but a `native` one is for this machine.
    """
    avx512 = X86_LEVELS[-1]
    return avx512 in cpus.split(",") and (avx512 in (asked or "") or has_fast_bfloat16())
