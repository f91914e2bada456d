"""The machines that a build can be for, and what its files are called on each."""

import dataclasses
from dataclasses import dataclass

from opcarve.common.records import manifest
from opcarve.errors import InputError
from opcarve.runtime.folder import this_machine

X86_LEVELS = tuple(manifest.X86_LEVELS)


@dataclass(frozen=True, kw_only=True)
class Microcontroller:
    """A core with no operating system, and the machine of QEMU's that has one."""

    zig_cpu: str
    machine: str
    ram_start: int
    ram_bytes: int


@dataclass(frozen=True)
class Target:
    name: str
    system: str
    triple: str | None = None
    """zig's name for it. None is this machine, with its own compiler."""
    default_cpu: str | None = None
    compile_flags: tuple[str, ...] = ("-fPIC", "-fno-asynchronous-unwind-tables")
    link_flags: tuple[str, ...] = ("-Wl,--gc-sections", "-Wl,--as-needed", "-pthread", "-lm")
    emulators: tuple[str, ...] = ()
    """The programs, any one of which runs its code on another machine."""
    static: bool = False
    """Whether the runner holds its own C library."""
    microcontroller: Microcontroller | None = None

    @property
    def static_triple(self) -> str:
        return f"{self.name}-musl"

    def library(self, name: str) -> str:
        names = {"macos": f"lib{name}.dylib", "windows": f"{name}.dll", "wasm": f"{name}.wasm", "none": f"lib{name}.a"}
        return names.get(self.system, f"lib{name}.so")

    def runner(self, name: str) -> str | None:
        return {"windows": f"{name}_run.exe", "wasm": None, "none": None}.get(self.system, f"{name}_run")

    def products(self, name: str) -> tuple[str, ...]:
        """Everything that compiling makes."""
        runner, imports = self.runner(name), (f"{name}.lib",) if self.system == "windows" else ()
        return self.library(name), *imports, *((f"lib{name}.a", runner) if runner else ())


HOST = Target(this_machine(), "linux")

_CROSS = (
    Target(
        "aarch64-linux", "linux", "aarch64-linux-gnu.2.28", "armv8-a", emulators=("qemu-aarch64", "qemu-aarch64-static")
    ),
    Target(
        "x86_64-linux", "linux", "x86_64-linux-gnu.2.28", "x86-64-v3", emulators=("qemu-x86_64", "qemu-x86_64-static")
    ),
    Target("wasm32", "wasm", "wasm32-wasi", "simd128", (), ("-Wl,-z,stack-size=1048576",), ("node",)),
    Target("aarch64-macos", "macos", "aarch64-macos.11.0", "armv8-a", (), ("-Wl,-dead_strip",)),
    # Without -s, zig writes the path of its own cache into each object, even with -g0.
    Target("x86_64-windows", "windows", "x86_64-windows-gnu", "x86-64-v3", ("-s",), ("-Wl,--gc-sections",)),
)
_BOARDS = {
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
    """musl lends only its headers: the library calls memcpy and <math.h>, and takes them from the firmware."""
    flags = (
        f"-mcpu={microcontroller.zig_cpu}",
        "-fno-pic",
        "-fshort-enums",
        "-fno-unwind-tables",
        "-fno-stack-protector",
    )
    smaller = "-fno-asynchronous-unwind-tables", "-fomit-frame-pointer"
    return Target(
        name,
        "none",
        "thumb-linux-musleabihf",
        name,
        (*flags, *smaller),
        (),
        ("qemu-system-arm",),
        microcontroller=microcontroller,
    )


TARGETS = {target.name: target for target in (*_CROSS, *(_bare_metal(*each) for each in _BOARDS.items()))}


def resolve_target(name: str | None, static: bool = False) -> Target:
    if name is None and not static:
        return HOST
    target = TARGETS.get(HOST.name if name is None else name)
    if target is None:
        raise InputError(f"unknown --target {HOST.name if name is None else name!r}; choose from {', '.join(TARGETS)}")
    if static and target.system != "linux":
        raise InputError(f"--static goes with the Linux targets, not with {target.name}; drop it")
    # Without --target the build is for this machine, whose own CPU is then the default.
    return dataclasses.replace(target, static=static, default_cpu=name and target.default_cpu)


def kernel_units(cpus: str) -> dict[str, str]:
    """For each CPU of a build, what follows `NAME_kernels` in its file's name. The lowest has the plain name."""
    return {cpu: f"_{cpu.rpartition('-')[2]}" if place else "" for place, cpu in enumerate(cpus.split(","))}
