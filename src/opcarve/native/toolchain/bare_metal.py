"""Programs for QEMU's Cortex-M boards, on which a build for such a core is verified."""

import subprocess
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from opcarve.native.toolchain.targets import Microcontroller

STACK_BYTES = 1 << 18
_HARNESS_BYTES = 1 << 18
_TIME_LIMIT = 3600


def flash_bytes(objects: list[Path]) -> int:
    """The code and constants of object files, with nothing yet dropped by a linker."""
    total = 0
    for path in objects:
        with path.open("rb") as stream:
            sections = ELFFile(stream).iter_sections()
            total += sum(each["sh_size"] for each in sections if each["sh_flags"] & SH_FLAGS.SHF_ALLOC)
    return total


def holds(microcontroller: Microcontroller, build_bytes: int) -> bool:
    return build_bytes + STACK_BYTES + _HARNESS_BYTES <= microcontroller.ram_bytes


def linker_script(microcontroller: Microcontroller) -> str:
    """The core starts from address 0. Everything else goes into the board's largest RAM."""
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
    return subprocess.run(command, cwd=program.parent, capture_output=True, check=False, timeout=_TIME_LIMIT)
