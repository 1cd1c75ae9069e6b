// What Linux's headers lack of macOS's. stand_ins.c defines it.
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define MAP_JIT 0x40000000
#define CLOCK_UPTIME_RAW CLOCK_MONOTONIC

void sys_icache_invalidate(void *start, size_t bytes);
void pthread_jit_write_protect_np(int enabled);
uint64_t clock_gettime_nsec_np(clockid_t clock);
