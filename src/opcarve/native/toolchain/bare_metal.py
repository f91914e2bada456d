"""Lays out and runs programs on QEMU's Cortex-M machines, where a build for a microcontroller is verified."""

import subprocess
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from opcarve.native.toolchain.targets import Microcontroller

STACK_BYTES = 1 << 18
_HARNESS_BYTES = 1 << 18
"""The room that is kept for the replaying program's own code and data."""
_TIME_LIMIT_SECONDS = 3600


def flash_bytes(objects: list[Path]) -> int:
    """Return the bytes of code and constants in object files, before a linker has dropped any."""
    total = 0
    for path in objects:
        with path.open("rb") as stream:
            sections = ELFFile(stream).iter_sections()
            total += sum(section["sh_size"] for section in sections if section["sh_flags"] & SH_FLAGS.SHF_ALLOC)
    return total


def fits_emulator(microcontroller: Microcontroller, build_bytes: int) -> bool:
    """Return whether the emulated machine has the memory to run a build of this size."""
    return build_bytes + STACK_BYTES + _HARNESS_BYTES <= microcontroller.ram_bytes


def linker_script(microcontroller: Microcontroller) -> str:
    """Return a script that puts the code at address 0, where the core starts, and the rest in the largest RAM."""
    return f"""ENTRY(start)
SECTIONS {{
  .vectors 0 : {{ KEEP(*(.vectors)) }}
  .text : {{ *(.text .text.*) }}
  .rodata {microcontroller.ram_start:#x} : {{ *(.rodata .rodata.*) }}
  .data : {{ *(.data .data.* .got .got.*) }}
  .bss : {{ *(.bss .bss.*) }}
  stack_top = {microcontroller.ram_start + microcontroller.ram_bytes:#x};
  /DISCARD/ : {{ *(.ARM.exidx*) }}
}}
"""


def emulate(
    emulator: str, microcontroller: Microcontroller, program: Path, *options: str
) -> subprocess.CompletedProcess[bytes]:
    """Run a program in its own folder, where it may read and write files by semihosting."""
    machine = "-machine", microcontroller.machine, "-nodefaults", "-display", "none"
    command = emulator, *machine, "-semihosting-config", "enable=on,target=native", "-kernel", program.name, *options
    return subprocess.run(command, cwd=program.parent, capture_output=True, check=False, timeout=_TIME_LIMIT_SECONDS)
