// Linux ends a process that uses AMX without having asked. It refuses if a signal stack is small.
#ifndef CASTIRON_AMX_PERMISSION_H
#define CASTIRON_AMX_PERMISSION_H

#if (defined(__AMX_TILE__) || defined(__AMXTILE__)) && defined(__linux__)
long syscall(long number, ...);

static inline int castiron_may_use_amx(void) {
  enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return syscall(ARCH_PRCTL, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
}
#else
static inline int castiron_may_use_amx(void) { return 1; }
#endif

#endif
