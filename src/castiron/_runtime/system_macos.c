// macOS 11 and later, with system_posix.c.
#define _DARWIN_C_SOURCE

#include "system.h"

#ifdef __APPLE__

#include <errno.h>
#include <inttypes.h>
#include <libkern/OSCacheControl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysctl.h>
#include <time.h>
#include <unistd.h>

#include "message.h"

enum { LEAST_RETURNED_BYTES = 256 << 10 };  // fewer are not worth the page faults that follow

// ---- Memory

static uint64_t round_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

static char *map_pages(char *place, uint64_t bytes, int access, int flags) {
  void *start = mmap(place, bytes, access, MAP_PRIVATE | MAP_ANON | flags, -1, 0);
  return start == MAP_FAILED ? NULL : start;
}

castiron_status system_allocate(region *memory, uint64_t bytes, const char *purpose,
                                castiron_message *message) {
  uint64_t mapped = round_up(bytes ? bytes : 1, (uint64_t)getpagesize());
  char *start = bytes > SIZE_MAX / 2 ? NULL : map_pages(NULL, mapped, PROT_READ | PROT_WRITE, 0);
  if (!start) {
    return fail(message, CASTIRON_NO_MEMORY, "cannot allocate %" PRIu64 " bytes for %s", bytes,
                purpose);
  }
  *memory = (region){start, mapped};
  return CASTIRON_OK;
}

// No page counts until it is written, and none is huge.
castiron_status system_reserve(region *memory, uint64_t bytes, uint64_t dense_bytes,
                               const char *purpose, castiron_message *message) {
  (void)dense_bytes;
  return system_allocate(memory, bytes, purpose, message);
}

void system_zero(region memory, uint64_t offset, uint64_t bytes) {
  uint64_t page = (uint64_t)getpagesize();
  uint64_t first = round_up(offset, page), end = offset + bytes, last = end / page * page;
  // MADV_DONTNEED keeps a page's contents here, so new pages take the place of the old.
  if (bytes >= LEAST_RETURNED_BYTES &&
      map_pages(memory.start + first, last - first, PROT_READ | PROT_WRITE, MAP_FIXED)) {
    memset(memory.start + offset, 0, first - offset);
    memset(memory.start + last, 0, end - last);
  } else {
    memset(memory.start + offset, 0, bytes);
  }
}

// ---- Code. A hardened app may be allowed just one MAP_JIT region, so all models share one.

enum { CODE_BLOCK = 64 << 10, CODE_BLOCKS = 4096, CODE_SPACE = CODE_BLOCK * CODE_BLOCKS };

static char *_Atomic code_space;
static _Atomic bool is_taken[CODE_BLOCKS];  // a lock could be left held by a fork

static char *map_jit(uint64_t bytes) {
  return map_pages(NULL, bytes, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_JIT);
}

static void map_code_space(void) { code_space = map_jit(CODE_SPACE); }

static void give_back_blocks(uint64_t first, uint64_t count) {
  for (uint64_t i = 0; i < count; i++) is_taken[first + i] = false;
}

// The first run that is free, or NULL.
static char *take_blocks(uint64_t count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, map_code_space);
  for (uint64_t first = 0, taken; code_space && first + count <= CODE_BLOCKS; first += taken + 1) {
    for (taken = 0; taken < count && !atomic_exchange(&is_taken[first + taken], true);) taken++;
    if (taken == count) return code_space + first * CODE_BLOCK;
    give_back_blocks(first, taken);
  }
  return NULL;
}

castiron_status system_map_code(region *memory, const char *image, uint64_t bytes,
                                castiron_message *message) {
  uint64_t mapped = round_up(bytes, CODE_BLOCK);
  char *start = take_blocks(mapped / CODE_BLOCK);
  if (!start) start = map_jit(mapped);
  if (!start) {
    return fail(message, CASTIRON_NO_MEMORY,
                "the system refuses memory for the model's code (%s); %s", strerror(errno),
                code_space ? "free another model first"
                           : "a hardened app needs the entitlement "
                             "com.apple.security.cs.allow-jit, and may be allowed only one JIT");
  }
  *memory = (region){start, mapped};
  pthread_jit_write_protect_np(false);  // for this thread alone, so other models keep running
  memcpy(start, image, bytes);
  pthread_jit_write_protect_np(true);
  sys_icache_invalidate(start, bytes);
  return CASTIRON_OK;
}

void system_release(region memory) {
  uint64_t offset = (uintptr_t)memory.start - (uintptr_t)code_space;
  if (code_space && offset < CODE_SPACE) {
    madvise(memory.start, memory.bytes, MADV_FREE);
    give_back_blocks(offset / CODE_BLOCK, memory.bytes / CODE_BLOCK);
  } else if (memory.start) {
    munmap(memory.start, memory.bytes);
  }
}

// ---- Threads. macOS had no public futex before 14.4, so words share a few condition variables.

enum { WAIT_QUEUES = 61 };  // a prime, since words lie at the same places in their pages

typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t changed;
} wait_queue;

static wait_queue wait_queues[WAIT_QUEUES];

static void clear_wait_queues(void) {
  for (int i = 0; i < WAIT_QUEUES; i++) {
    wait_queues[i] = (wait_queue){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
  }
}

static void start_wait_queues(void) {
  clear_wait_queues();
  pthread_atfork(NULL, NULL, clear_wait_queues);  // the child has none of their sleepers
}

static wait_queue *lock_wait_queue(_Atomic uint32_t *word) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_wait_queues);
  wait_queue *queue = &wait_queues[(uintptr_t)word % WAIT_QUEUES];
  pthread_mutex_lock(&queue->lock);
  return queue;
}

void system_sleep(_Atomic uint32_t *word, uint32_t expected) {
  wait_queue *queue = lock_wait_queue(word);
  while (*word == expected) pthread_cond_wait(&queue->changed, &queue->lock);
  pthread_mutex_unlock(&queue->lock);
}

void system_wake_all(_Atomic uint32_t *word) {
  wait_queue *queue = lock_wait_queue(word);
  pthread_mutex_unlock(&queue->lock);  // whoever saw the old word is asleep by now
  pthread_cond_broadcast(&queue->changed);
}

uint64_t system_nanoseconds(void) { return clock_gettime_nsec_np(CLOCK_UPTIME_RAW); }

// The approximate clock moves only when threads are switched, and the exact one is quick.
uint64_t system_coarse_nanoseconds(void) { return system_nanoseconds(); }

// ---- The machine

// Of 32 or 64 bits. It is 0 if there is none.
static uint64_t read_number(const char *name) {
  uint64_t number = 0;
  size_t bytes = sizeof number;
  return sysctlbyname(name, &number, &bytes, NULL, 0) == 0 ? number : 0;
}

static bool read_text(char *text, size_t capacity, const char *name) {
  return sysctlbyname(name, text, &capacity, NULL, 0) == 0;
}

// The fastest kind of core is at level 0. The next need not be the efficiency cores.
static uint64_t performance_cores(uint32_t level) {
  char name[48], kind[32];
  snprintf(name, sizeof name, "hw.perflevel%" PRIu32 ".name", level);
  if (level > 0 && (!read_text(kind, sizeof kind, name) || !strcmp(kind, "Efficiency"))) return 0;
  snprintf(name, sizeof name, "hw.perflevel%" PRIu32 ".physicalcpu", level);
  return read_number(name);
}

uint32_t system_usable_cores(const char *root) {
  (void)root;
  uint64_t cores = 0, levels = read_number("hw.nperflevels");
  for (uint32_t level = 0; level < levels; level++) cores += performance_cores(level);
  if (cores == 0) cores = read_number("hw.physicalcpu");  // macOS 11 knows no levels
  return cores > 0 ? (uint32_t)cores : 1;
}

// Swap grows on demand, so it has no size. It is taken to be as large as the memory.
uint64_t system_usable_memory(const char *root) {
  (void)root;
  uint64_t bytes = read_number("hw.memsize");
  return bytes > 0 ? 2 * bytes : UINT64_MAX;
}

bool system_allow_amx(void) { return false; }

bool system_has_cpu_option(const char *name) { return read_number(name) != 0; }

// Before Darwin 21.3, which is macOS 12.2, a signal could corrupt the mask registers.
bool system_saves_avx512(void) {
  char release[32], *minor;
  if (!read_text(release, sizeof release, "kern.osrelease")) return false;
  long major = strtol(release, &minor, 10);
  bool is_mended = major > 21 || (major == 21 && *minor == '.' && strtol(minor + 1, NULL, 10) >= 3);
  return is_mended && system_has_cpu_option("hw.optional.avx512f");
}

#endif
