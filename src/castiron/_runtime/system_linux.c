// Linux and Android, with system_posix.c.
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64

#include "system.h"

#ifdef __linux__

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <time.h>
#include <unistd.h>

#include "message.h"

enum { HUGE_PAGE = 2 << 20 };
enum { LEAST_RETURNED_BYTES = 256 << 10 };  // fewer are not worth the page faults that follow

// ---- Memory

static uint64_t round_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

static char *map_pages(uint64_t bytes, int flags) {
  void *start =
      mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  return start == MAP_FAILED ? NULL : start;
}

static char *map_huge_pages(uint64_t bytes, int flags) {
  char *wide = map_pages(bytes + HUGE_PAGE, flags);
  if (!wide) return NULL;
  uint64_t lead = round_up((uintptr_t)wide, HUGE_PAGE) - (uintptr_t)wide;
  if (lead > 0) munmap(wide, lead);
  munmap(wide + lead + bytes, HUGE_PAGE - lead);
  madvise(wide + lead, bytes, MADV_HUGEPAGE);  // only a hint, so it may fail
  return wide + lead;
}

static castiron_status allocate(region *memory, uint64_t bytes, int flags, const char *purpose,
                                castiron_message *message) {
  bool huge = bytes >= HUGE_PAGE / 2;
  // The end gets a huge page only if it fills half of one.
  uint64_t unit = bytes % HUGE_PAGE >= HUGE_PAGE / 2 ? HUGE_PAGE : (uint64_t)getpagesize();
  uint64_t mapped = round_up(bytes ? bytes : 1, unit);
  char *start = bytes > SIZE_MAX / 2 ? NULL
                : huge               ? map_huge_pages(mapped, flags)
                                     : map_pages(mapped, flags);
  if (!start) {
    return fail(message, CASTIRON_NO_MEMORY, "cannot allocate %" PRIu64 " bytes for %s", bytes,
                purpose);
  }
  *memory = (region){start, mapped};
  return CASTIRON_OK;
}

castiron_status system_allocate(region *memory, uint64_t bytes, const char *purpose,
                                castiron_message *message) {
  return allocate(memory, bytes, 0, purpose, message);
}

castiron_status system_reserve(region *memory, uint64_t bytes, uint64_t dense_bytes,
                               const char *purpose, castiron_message *message) {
  TRY(allocate(memory, bytes, MAP_NORESERVE, purpose, message));
  uint64_t huge = dense_bytes / HUGE_PAGE * HUGE_PAGE;
  if (dense_bytes < bytes) madvise(memory->start + huge, memory->bytes - huge, MADV_NOHUGEPAGE);
  return CASTIRON_OK;
}

void system_zero(region memory, uint64_t offset, uint64_t bytes) {
  uint64_t page = (uint64_t)getpagesize();
  uint64_t first = round_up(offset, page), end = offset + bytes, last = end / page * page;
  // Locked pages cannot be given back.
  if (bytes >= LEAST_RETURNED_BYTES &&
      madvise(memory.start + first, last - first, MADV_DONTNEED) == 0) {
    memset(memory.start + offset, 0, first - offset);
    memset(memory.start + last, 0, end - last);
  } else {
    memset(memory.start + offset, 0, bytes);
  }
}

castiron_status system_map_code(region *memory, const char *image, uint64_t bytes,
                                castiron_message *message) {
  TRY(system_allocate(memory, bytes, "the code", message));
  memcpy(memory->start, image, bytes);
  __builtin___clear_cache(memory->start, memory->start + bytes);
  if (mprotect(memory->start, memory->bytes, PROT_READ | PROT_EXEC) != 0) {
    return fail(message, CASTIRON_NO_MEMORY,
                "the system refuses to make the model's code executable (%s); check its security "
                "policy",
                strerror(errno));
  }
  return CASTIRON_OK;
}

void system_release(region memory) {
  if (memory.start) munmap(memory.start, memory.bytes);
}

// ---- Threads

void system_sleep(_Atomic uint32_t *word, uint32_t expected) {
  syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, expected, NULL, NULL, 0);
}

void system_wake_all(_Atomic uint32_t *word) {
  syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static uint64_t read_clock(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

uint64_t system_nanoseconds(void) { return read_clock(CLOCK_MONOTONIC); }

uint64_t system_coarse_nanoseconds(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }

// ---- The machine

// Leaves `text` empty if the file cannot be read.
static void read_text(char *text, size_t capacity, const char *folder, const char *name) {
  char path[PATH_MAX];
  bool fits = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path;
  int descriptor = fits ? open(path, O_RDONLY | O_CLOEXEC) : -1;
  ssize_t got = descriptor < 0 ? 0 : read(descriptor, text, capacity - 1);
  if (descriptor >= 0) close(descriptor);
  text[got > 0 ? got : 0] = '\0';
}

enum { CPU_SETS = 8, MOST_CPUS = CPU_SETS * CPU_SETSIZE };

typedef struct {
  cpu_set_t parts[CPU_SETS];
} cpu_mask;

static bool holds(const cpu_mask *mask, size_t cpu) {
  return CPU_ISSET_S(cpu, sizeof *mask, mask->parts);
}

// The number that one of a CPU's files starts with, or `otherwise`.
static uint64_t cpu_number(const char *root, size_t cpu, const char *file, uint64_t otherwise) {
  char name[96], text[32];
  snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%zu/%s", cpu, file);
  read_text(text, sizeof text, root, name);
  return text[0] ? strtoul(text, NULL, 0) : otherwise;
}

// `list` is as "0-3,8".
static bool is_listed(char *list, size_t cpu) {
  while (*list >= '0' && *list <= '9') {
    size_t first = strtoul(list, &list, 10);
    size_t last = *list == '-' ? strtoul(list + 1, &list, 10) : first;
    if (first <= cpu && cpu <= last) return true;
    list += *list == ',';
  }
  return false;
}

static bool is_little_arm_core(const char *root, size_t cpu) {
  // Cortex-A53, A35, A55, A510 and A520, and Qualcomm's three Kryo Silvers.
  static const uint32_t parts[] = {0x41D03, 0x41D04, 0x41D05, 0x41D46,
                                   0x41D80, 0x51801, 0x51803, 0x51805};
  uint64_t id = cpu_number(root, cpu, "regs/identification/midr_el1", 0);
  uint64_t maker_and_part = (id >> 24 & 0xFF) << 12 | (id >> 4 & 0xFFF);
  for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
    if (parts[i] == maker_and_part) return true;
  }
  return false;
}

// The scheduler's rating of the weakest CPUs, if it is under half that of the strongest; or 0.
static uint64_t little_capacity(const char *root, const cpu_mask *allowed) {
  uint64_t least = UINT64_MAX, most = 0;
  for (size_t cpu = 0; cpu < MOST_CPUS; cpu++) {
    if (!holds(allowed, cpu)) continue;
    uint64_t capacity = cpu_number(root, cpu, "cpu_capacity", 0);
    if (capacity == 0) return 0;
    if (capacity < least) least = capacity;
    if (capacity > most) most = capacity;
  }
  return least < most / 2 ? least : 0;
}

// Top frequencies play no part: they differ among the equal cores of a server.
static uint32_t big_cores(const char *root) {
  cpu_mask allowed = {0}, cores = {0}, big = {0};
  if (sched_getaffinity(0, sizeof allowed, allowed.parts) != 0) return 1;
  char atoms[256];  // Intel's efficient cores
  read_text(atoms, sizeof atoms, root, "sys/devices/cpu_atom/cpus");
  uint64_t little = little_capacity(root, &allowed);
  for (size_t cpu = 0; cpu < MOST_CPUS; cpu++) {
    if (!holds(&allowed, cpu)) continue;
    size_t core = cpu_number(root, cpu, "topology/thread_siblings_list", cpu);  // its first CPU
    bool is_little = is_listed(atoms, cpu) || is_little_arm_core(root, cpu) ||
                     (little && cpu_number(root, cpu, "cpu_capacity", 0) == little);
    CPU_SET_S(core, sizeof cores, cores.parts);
    if (!is_little) CPU_SET_S(core, sizeof big, big.parts);
  }
  int count = CPU_COUNT_S(sizeof big, big.parts);
  return (uint32_t)(count > 0 ? count : CPU_COUNT_S(sizeof cores, cores.parts));
}

// In whole cores, rounded down since a spinning worker uses up quota too.
static uint64_t group_cores(const char *folder) {
  char text[64], *rest;
  read_text(text, sizeof text, folder, "cpu.max");
  long long quota = strtoll(text, &rest, 10), period = strtoll(rest, NULL, 10);
  if (!text[0]) {
    read_text(text, sizeof text, folder, "cpu.cfs_quota_us");
    quota = strtoll(text, NULL, 10);
    read_text(text, sizeof text, folder, "cpu.cfs_period_us");
    period = strtoll(text, NULL, 10);
  }
  return quota > 0 && period > 0 ? (uint64_t)(quota / period) : UINT64_MAX;
}

static uint64_t group_memory(const char *folder) {
  char text[64];
  read_text(text, sizeof text, folder, "memory.max");
  if (!text[0]) read_text(text, sizeof text, folder, "memory.limit_in_bytes");
  long long bytes = strtoll(text, NULL, 10);
  return bytes > 0 ? (uint64_t)bytes : UINT64_MAX;
}

typedef uint64_t group_limit(const char *folder);

// The least limit of a control group and those above it. In a container, the mount may be the
// group itself, and the folders that its path names are then missing.
static uint64_t inherited_limit(const char *root, const char *mount, const char *group,
                                group_limit *limit_of) {
  char folder[PATH_MAX];
  if (snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, mount, group) >=
      (int)sizeof folder) {
    return UINT64_MAX;
  }
  char *below_mount = folder + strlen(folder) - strlen(group);
  for (uint64_t least = UINT64_MAX;;) {
    uint64_t limit = limit_of(folder);
    if (limit < least) least = limit;
    char *slash = strrchr(below_mount, '/');
    if (!slash) return least;
    *slash = '\0';
  }
}

static bool names_controller(const char *line, const char *controller) {
  size_t length = strlen(controller);
  for (const char *at = line; (at = strpbrk(at, ":,")); at++) {
    if (strncmp(at + 1, controller, length) == 0 && strspn(at + 1 + length, ":,") > 0) return true;
  }
  return false;
}

// `most`, or less if one of the process's control groups says so.
static uint64_t limited(uint64_t most, const char *root, const char *controller,
                        group_limit *limit_of) {
  char groups[4096], *rest;
  read_text(groups, sizeof groups, root, "proc/self/cgroup");
  // Each line is "id:controllers:path". Version 2 lists no controllers.
  for (char *line = strtok_r(groups, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
    const char *mount = strncmp(line, "0::", 3) == 0         ? ""
                        : names_controller(line, controller) ? controller
                                                             : NULL;
    const char *group = strchr(line, '/');
    uint64_t limit = mount && group ? inherited_limit(root, mount, group, limit_of) : UINT64_MAX;
    if (limit < most) most = limit;
  }
  return most;
}

uint32_t system_usable_cores(const char *root) {
  uint64_t cores = limited(big_cores(root), root, "cpu", group_cores);
  return cores > 0 ? (uint32_t)cores : 1;
}

uint64_t system_usable_memory(const char *root) {
  struct sysinfo machine;
  if (sysinfo(&machine) != 0) return UINT64_MAX;
  uint64_t unit = machine.mem_unit;
  return limited(machine.totalram * unit, root, "memory", group_memory) + machine.totalswap * unit;
}

#ifdef __x86_64__
// Linux refuses if any thread's signal stack has no room for the registers.
bool system_allow_amx(void) {
  enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
  return syscall(SYS_arch_prctl, (long)ARCH_REQ_XCOMP_PERM, (long)XFEATURE_XTILEDATA) == 0;
}
#endif

uint64_t system_hardware_capabilities(int word) {
  return getauxval(word == 0 ? AT_HWCAP : AT_HWCAP2);
}

#endif
