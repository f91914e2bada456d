/* QEMU's mps2-an386, a Cortex-M4. The emulator loads each section into its place, so nothing is copied at start. */
MEMORY {
  FLASH : ORIGIN = 0x00000000, LENGTH = 4M
  RAM : ORIGIN = 0x20000000, LENGTH = 256K
}
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text .text.* .rodata .rodata.*) } > FLASH
  .data : { *(.data .data.* .got) } > RAM
  .bss : { *(.bss .bss.*) } > RAM
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
  /DISCARD/ : { *(.ARM.exidx*) }
}
