// Enough of a hardened macOS, with 16 KB pages, to run system_macos.c on Linux. Each sysctl is the
// environment's variable of the same name.
#define _GNU_SOURCE
#include <errno.h>
#include <libkern/OSCacheControl.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include "../check.h"

static bool has_jit, is_writing, has_written;

void *__real_mmap(void *place, size_t bytes, int access, int flags, int file, off_t offset);

void *__wrap_mmap(void *place, size_t bytes, int access, int flags, int file, off_t offset) {
  if (!(flags & MAP_JIT)) {
    CHECK(!(access & PROT_EXEC));
    return __real_mmap(place, bytes, access, flags, file, offset);
  }
  if (has_jit || getenv("NO_ENTITLEMENT")) return errno = EINVAL, MAP_FAILED;
  has_jit = true;
  return __real_mmap(place, bytes, access, flags & ~MAP_JIT, file, offset);
}

int __wrap_getpagesize(void) { return 16384; }

void pthread_jit_write_protect_np(int enabled) {
  has_written = is_writing;
  is_writing = !enabled;
}

void sys_icache_invalidate(void *start, size_t bytes) {
  CHECK(start && bytes && has_written && !is_writing);
  has_written = false;
}

uint64_t clock_gettime_nsec_np(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

int sysctlbyname(const char *name, void *value, size_t *bytes, void *new_value, size_t new_bytes) {
  CHECK(!new_value && !new_bytes);
  char *text = getenv(name), *rest;
  if (!text) return -1;
  int32_t number = (int32_t)strtol(text, &rest, 10);
  size_t needed = *rest ? strlen(text) + 1 : sizeof number;
  if (needed > *bytes) return -1;
  memcpy(value, *rest ? (void *)text : &number, *bytes = needed);
  return 0;
}
