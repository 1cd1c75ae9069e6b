// Threads of execution that take turns on one core.
#pragma once

#include "vector.h"

typedef struct {
  void *stack, *frame, *resume;
} fibre;

// `top` is aligned to 16, and `body` never returns.
INLINE fibre new_fibre(char *top, void body(void)) {
#ifdef __x86_64__
  top -= sizeof(void *);  // where a call would have put the return address
#endif
  return (fibre){top, 0, (void *)body};
}

// Goes on with `to`, until some fibre switches back to `from`. It is inline and clobbers every
// register, so only live values are saved, and each site has a jump of its own to predict.
INLINE void switch_fibre(fibre *from, const fibre *to) {
#define TEN(prefix)                                                                               \
  prefix "0", prefix "1", prefix "2", prefix "3", prefix "4", prefix "5", prefix "6", prefix "7", \
      prefix "8", prefix "9"
  // clang-format off
#if defined(__x86_64__)
  __asm__ volatile(
      "lea 1f(%%rip), %%rax\n"
      "mov %%rsp, (%0)\n"
      "mov %%rbp, 8(%0)\n"
      "mov %%rax, 16(%0)\n"
      "mov (%1), %%rsp\n"
      "mov 8(%1), %%rbp\n"
      "jmp *16(%1)\n"
      "1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
        TEN("xmm"), TEN("xmm1"), TEN("xmm2"), "xmm30", "xmm31",
        "k0", "k1", "k2", "k3", "k4", "k5", "k6", "k7", "cc", "memory");
#elif defined(__aarch64__)
  register fibre *x0 __asm__("x0") = from;
  register const fibre *x1 __asm__("x1") = to;
  __asm__ volatile(
      "adr x3, 1f\n"
      "mov x2, sp\n"
      "stp x2, x29, [%0]\n"
      "str x3, [%0, 16]\n"
      "ldp x2, x29, [%1]\n"
      "ldr x3, [%1, 16]\n"
      "mov sp, x2\n"
      "br x3\n"
      "1:"
      : "+r"(x0), "+r"(x1)
      :
      : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", TEN("x1"),
        "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "lr",
        TEN("v"), TEN("v1"), TEN("v2"), "v30", "v31", "cc", "memory");
#else
#error "the emulator needs x86-64 or aarch64"
#endif
  // clang-format on
#undef TEN
}
