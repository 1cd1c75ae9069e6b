// What the NDK would link into a library, since Android's libc.so does not export it.
#include <pthread.h>
#include <stdint.h>

int __register_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void),
                      void *library);

// The handlers are never removed, so the library is linked to stay loaded.
int pthread_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
  static char library;
  return __register_atfork(before, in_parent, in_child, &library);
}

#ifdef __aarch64__

void __clear_cache(void *start, void *end) {
  uint64_t caches;
  __asm__("mrs %0, ctr_el0" : "=r"(caches));
  uintptr_t data_line = 4u << (caches >> 16 & 15), code_line = 4u << (caches & 15);
  for (uintptr_t at = (uintptr_t)start & -data_line; at < (uintptr_t)end; at += data_line) {
    __asm__ volatile("dc cvau, %0" : : "r"(at) : "memory");
  }
  __asm__ volatile("dsb ish" : : : "memory");
  for (uintptr_t at = (uintptr_t)start & -code_line; at < (uintptr_t)end; at += code_line) {
    __asm__ volatile("ic ivau, %0" : : "r"(at) : "memory");
  }
  __asm__ volatile("dsb ish; isb" : : : "memory");
}

#endif
