// Included first, this gives the runtime the CPU of emulator.c.
#include <cpuid.h>

int pretended_cpuid(unsigned leaf, unsigned subleaf, unsigned *eax, unsigned *ebx, unsigned *ecx,
                    unsigned *edx);
#define __get_cpuid_count pretended_cpuid

__asm__(
    ".macro xgetbv\n"
    "  .byte 0x0f, 0x01, 0xd0\n"
    "  and $~0x60000, %eax\n"
    "  or pretended_tile_state(%rip), %eax\n"
    ".endm");
