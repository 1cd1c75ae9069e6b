ENTRY(entry)
SECTIONS {
  .text 0 : { *(.text.entry) *(.text .text.*) *(.rodata .rodata.*) }
  .writable : { *(.data .data.* .bss .bss.* .got .got.*) }
  /DISCARD/ : { *(.dynsym .dynstr .dynamic .hash .gnu.hash .eh_frame .comment .note.*) }
}
ASSERT(SIZEOF(.writable) == 0, "an image has no writable data")
