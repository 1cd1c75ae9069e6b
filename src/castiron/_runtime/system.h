// All that the runtime asks of the operating system. Each system has a file system_NAME.c, which is
// empty on the others.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "castiron.h"

// Whole pages of private memory. One that is all zero holds nothing, and may be released.
typedef struct {
  char *start;
  uint64_t bytes;
} region;

// Zeroed, and in huge pages when it is large enough to fill them.
castiron_status system_allocate(region *memory, uint64_t bytes, const char *purpose,
                                castiron_message *message);
// The same, but not counted against the system's memory until it is written. Past its first
// `dense_bytes`, a write takes only a small page.
castiron_status system_reserve(region *memory, uint64_t bytes, uint64_t dense_bytes,
                               const char *purpose, castiron_message *message);
// Zeroes `bytes` at `offset`. If they are many, their pages go back to the system.
void system_zero(region memory, uint64_t offset, uint64_t bytes);
castiron_status system_map_code(region *memory, const char *image, uint64_t bytes,
                                castiron_message *message);
void system_release(region memory);

typedef intptr_t system_file;

castiron_status system_open(const char *path, system_file *file, uint64_t *bytes,
                            castiron_message *message);
castiron_status system_read(system_file file, char *into, uint64_t offset, uint64_t bytes,
                            castiron_message *message);
// Read-only. It may be used after `system_close`.
castiron_status system_map_file(region *memory, system_file file, uint64_t bytes,
                                castiron_message *message);
void system_close(system_file file);

// It stays loaded for good, since a driver's threads cannot be stopped. If it returns NULL, `why`
// lasts until this thread's next use of a library.
void *system_open_library(const char *path, const char **why);
// NULL if there is none.
void *system_find_symbol(void *library, const char *name);

// It must stay in place until it is joined.
typedef struct {
  void (*body)(void *);
  void *argument;
  uintptr_t handle;
} system_thread;

// The thread takes no signals, which are the application's.
bool system_start_thread(system_thread *thread, void (*body)(void *), void *argument);
void system_join_thread(system_thread *thread);
void system_yield(void);
// Sleeps if `*word` is `expected`. It may return early.
void system_sleep(_Atomic uint32_t *word, uint32_t expected);
void system_wake_all(_Atomic uint32_t *word);
// Differs in the child of a `fork`, where the parent's threads do not exist.
uint32_t system_fork_count(void);
uint64_t system_nanoseconds(void);
// Right to a few milliseconds, and several times as quick to read.
uint64_t system_coarse_nanoseconds(void);

// The physical cores in the affinity mask, or the CPU quota if that is less. Little cores count
// only where there are no others. `root` is put before the paths in /proc and /sys.
uint32_t system_usable_cores(const char *root);
// The machine's memory or a control group's limit, whichever is less, with the swap.
uint64_t system_usable_memory(const char *root);

// Asks that this process may use AMX's registers, on all of its threads and after a `fork`. Only
// for an x86-64 CPU that has them.
bool system_allow_amx(void);
// Only Linux has this one: AT_HWCAP for 0, AT_HWCAP2 for 1.
uint64_t system_hardware_capabilities(int word);
// Only macOS has these two. `name` is a sysctl's.
bool system_has_cpu_option(const char *name);
bool system_saves_avx512(void);
