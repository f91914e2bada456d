"""The machines that a build can be for, and what its files are called on each."""

import dataclasses
from dataclasses import dataclass

from opcarve.common.records import manifest
from opcarve.errors import InputError
from opcarve.runtime.folder import this_machine

X86_LEVELS = tuple(manifest.X86_LEVELS)


@dataclass(frozen=True, kw_only=True)
class Microcontroller:
    """A Microcontroller describes a core with no operating system, and the QEMU machine that emulates it."""

    zig_cpu: str
    machine: str
    ram_start: int
    ram_bytes: int


@dataclass(frozen=True)
class Target:
    """A Target is a machine that a build can be for."""

    name: str
    system: str
    """One of linux, macos, windows, wasm and none."""
    triple: str | None = None
    """Its name for zig. None stands for this machine, with its own compiler."""
    default_cpu: str | None = None
    compile_flags: tuple[str, ...] = ("-fPIC", "-fno-asynchronous-unwind-tables")
    link_flags: tuple[str, ...] = ("-Wl,--gc-sections", "-Wl,--as-needed", "-pthread", "-lm")
    emulators: tuple[str, ...] = ()
    """The programs that can run its code on another machine. Any one of them will do."""
    static: bool = False
    """Whether the runner holds its own C library."""
    microcontroller: Microcontroller | None = None

    @property
    def static_triple(self) -> str:
        return f"{self.name}-musl"

    def library(self, name: str) -> str:
        """Return the file name of the main library of a build called `name`."""
        names = {"macos": f"lib{name}.dylib", "windows": f"{name}.dll", "wasm": f"{name}.wasm", "none": f"lib{name}.a"}
        return names.get(self.system, f"lib{name}.so")

    def runner(self, name: str) -> str | None:
        """Return the file name of the program that runs a build on .npy files, if the target has one."""
        return {"windows": f"{name}_run.exe", "wasm": None, "none": None}.get(self.system, f"{name}_run")

    def products(self, name: str) -> tuple[str, ...]:
        """Return the names of all the files that compiling makes."""
        files = [self.library(name)]
        if self.system == "windows":
            files.append(f"{name}.lib")
        if runner := self.runner(name):
            files += [f"lib{name}.a", runner]
        return tuple(files)


HOST = Target(this_machine(), "linux")

_HOSTED = (
    Target(
        "aarch64-linux",
        "linux",
        triple="aarch64-linux-gnu.2.28",
        default_cpu="armv8-a",
        emulators=("qemu-aarch64", "qemu-aarch64-static"),
    ),
    Target(
        "x86_64-linux",
        "linux",
        triple="x86_64-linux-gnu.2.28",
        default_cpu="x86-64-v3",
        emulators=("qemu-x86_64", "qemu-x86_64-static"),
    ),
    Target(
        "wasm32",
        "wasm",
        triple="wasm32-wasi",
        default_cpu="simd128",
        compile_flags=(),
        link_flags=("-Wl,-z,stack-size=1048576",),
        emulators=("node",),
    ),
    Target(
        "aarch64-macos",
        "macos",
        triple="aarch64-macos.11.0",
        default_cpu="armv8-a",
        compile_flags=(),
        link_flags=("-Wl,-dead_strip",),
    ),
    Target(
        "x86_64-windows",
        "windows",
        triple="x86_64-windows-gnu",
        default_cpu="x86-64-v3",
        compile_flags=("-s",),  # Without it, zig writes the path of its own cache into each object, even with -g0.
        link_flags=("-Wl,--gc-sections",),
    ),
)
_MICROCONTROLLERS = {
    # Some Cortex-M7 have no float64, so none is assumed.
    "cortex-m4": Microcontroller(
        zig_cpu="cortex_m4+vfp4d16sp", machine="mps2-an386", ram_start=0x2100_0000, ram_bytes=16 << 20
    ),
    "cortex-m7": Microcontroller(
        zig_cpu="cortex_m7+fp_armv8d16sp", machine="mps2-an500", ram_start=0x6000_0000, ram_bytes=16 << 20
    ),
    "cortex-m55": Microcontroller(
        zig_cpu="cortex_m55+mve_fp", machine="mps3-an547", ram_start=0x6000_0000, ram_bytes=128 << 20
    ),
}


def _bare_metal(name: str, microcontroller: Microcontroller) -> Target:
    return Target(
        name,
        "none",
        # musl lends only its headers: the library calls memcpy and <math.h>, and takes them from the firmware.
        triple="thumb-linux-musleabihf",
        default_cpu=name,
        compile_flags=(
            f"-mcpu={microcontroller.zig_cpu}",
            "-fno-pic",
            "-fshort-enums",
            "-fno-unwind-tables",
            "-fno-stack-protector",
            "-fno-asynchronous-unwind-tables",
            "-fomit-frame-pointer",
        ),
        link_flags=(),
        emulators=("qemu-system-arm",),
        microcontroller=microcontroller,
    )


TARGETS = {target.name: target for target in _HOSTED}
TARGETS |= {name: _bare_metal(name, microcontroller) for name, microcontroller in _MICROCONTROLLERS.items()}


def resolve_target(name: str | None, static: bool = False) -> Target:
    """Return the target for `--target` and `--static`, or raise InputError."""
    if name is None and not static:
        return HOST
    wanted = HOST.name if name is None else name
    if (target := TARGETS.get(wanted)) is None:
        raise InputError(f"unknown --target {wanted!r}; choose from {', '.join(TARGETS)}")
    if static and target.system != "linux":
        raise InputError(f"--static goes with the Linux targets, not with {target.name}; drop it")
    # Without --target the build is for this machine, whose own CPU is then the default.
    return dataclasses.replace(target, static=static, default_cpu=None if name is None else target.default_cpu)


def kernel_units(cpus: str) -> dict[str, str]:
    """Return, for each CPU of a build, what follows `NAME_kernels` in its file's name, such as `_v3`.

    The lowest CPU has the plain name.
    """
    lowest, *higher = cpus.split(",")
    return {lowest: ""} | {cpu: f"_{cpu.rpartition('-')[2]}" for cpu in higher}
