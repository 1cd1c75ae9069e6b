/* A code image: the entry at its first byte, and nothing for a loader to do. */
ENTRY(entry)
SECTIONS {
  . = 0;
  .text : { KEEP(*(.text.entry)) *(.text .text.*) *(.rodata .rodata.*) }
  .data : { *(.data .data.* .bss .bss.* .tdata* .tbss* .got .got.*) }
  .rela.dyn : { *(.rela.*) }
  /DISCARD/ : { *(.dynsym .dynstr .dynamic .hash .gnu.hash .eh_frame* .comment .note*) }
}
ASSERT(SIZEOF(.data) == 0, "a model's code may have no writable or relocated data")
ASSERT(SIZEOF(.rela.dyn) == 0, "a model's code may need no relocation")
