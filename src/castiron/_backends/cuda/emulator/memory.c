// Device and pinned memory, and copies. Each allocation starts as poison and ends at a guard. So it
// is aligned to only 16 bytes, which is all that kernels may count on.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "driver.h"

enum {
  GUARD_BYTES = 1 << 20,
  MOST_POISON_BYTES = 1 << 30,  // an arena for the largest sizes may never be touched
  POINTER_MEMORY_TYPE = 2,
  HOST_MEMORY = 1,
  DEVICE_MEMORY = 2,
};

typedef struct allocation {
  struct allocation *next;
  char *mapped, *start;
  size_t mapped_bytes, bytes;
  int device;
  bool is_pinned;
} allocation;

static allocation *allocations;

// Where the CPU has protection keys, host code that touches device memory faults, as with a GPU.
static int protection_key(void) {
#ifdef __x86_64__
  static int key;
  if (!key) key = (int)syscall(SYS_pkey_alloc, 0, 1 /* PKEY_DISABLE_ACCESS */);
  return key;
#else
  return -1;
#endif
}

void allow_device_access(bool allowed) {
#ifdef __x86_64__
  int key = protection_key();
  if (key < 0) return;
  uint32_t rights;
  __asm__ volatile("rdpkru" : "=a"(rights) : "c"(0) : "rdx");
  rights = (rights & ~(3u << 2 * key)) | (uint32_t)!allowed << 2 * key;
  __asm__ volatile("wrpkru" ::"a"(rights), "c"(0), "d"(0) : "memory");
#endif
}

// The allocation that holds all of these bytes.
static allocation *holder_of(const void *start, size_t bytes) {
  for (allocation *each = allocations; each; each = each->next) {
    size_t offset = (uintptr_t)start - (uintptr_t)each->start;
    if (offset < each->bytes && bytes <= each->bytes - offset) return each;
  }
  return NULL;
}

static size_t free_bytes(void) {
  return (size_t)max(emulator_settings.memory_bytes - emulator_counts.allocated_bytes, 0);
}

static void count(const allocation *allocation, int64_t change) {
  if (allocation->is_pinned) {
    emulator_counts.pinned_allocations += change;
  } else {
    emulator_counts.allocations += change;
    emulator_counts.allocated_bytes += change * (int64_t)allocation->bytes;
  }
}

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static cuda_result allocate(void **start, size_t bytes, bool is_pinned) {
  if (!start || !bytes) return INVALID_VALUE;
  if (bytes > (is_pinned ? SIZE_MAX / 2 : free_bytes())) return CUDA_OUT_OF_MEMORY;
  size_t usable = round_up(bytes, (size_t)getpagesize()), whole = usable + 2 * GUARD_BYTES;
  char *mapped = mmap(NULL, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return CUDA_OUT_OF_MEMORY;
  char *pages = mapped + GUARD_BYTES;
  if (mprotect(pages, usable, PROT_READ | PROT_WRITE)) {
    munmap(mapped, whole);
    return CUDA_OUT_OF_MEMORY;
  }
  memset(pages, EMULATED_POISON_BYTE, (size_t)min((int64_t)usable, MOST_POISON_BYTES));
  if (!is_pinned && protection_key() > 0) {
    syscall(SYS_pkey_mprotect, pages, usable, PROT_READ | PROT_WRITE, protection_key());
  }
  *start = pages + usable - round_up(bytes, 16);
  allocation made = {allocations, mapped, *start, whole, bytes, current_device(), is_pinned};
  allocations = duplicate(&made, sizeof made);
  count(&made, 1);
  return CUDA_OK;
}

static cuda_result deallocate(void *start, bool is_pinned) {
  if (!start) return CUDA_OK;
  allocation *freed = holder_of(start, 1), **link = &allocations;
  if (!freed || freed->start != start || freed->is_pinned != is_pinned) return INVALID_VALUE;
  finish_all_work();
  while (*link != freed) link = &(*link)->next;
  *link = freed->next;
  count(freed, -1);
  munmap(freed->mapped, freed->mapped_bytes);
  free(freed);
  return CUDA_OK;
}

cuda_result cuMemAlloc_v2(cuda_address *address, size_t bytes) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: allocate((void **)address, bytes, false));
}

cuda_result cuMemAllocHost_v2(void **pinned, size_t bytes) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: allocate(pinned, bytes, true));
}

cuda_result cuMemFree_v2(cuda_address address) {
  return leave(enter(NEEDS_CONTEXT) ?: deallocate((void *)address, false));
}

cuda_result cuMemFreeHost(void *pinned) {
  return leave(enter(NEEDS_CONTEXT) ?: deallocate(pinned, true));
}

static cuda_result give_sizes(size_t *available, size_t *total) {
  if (available) *available = free_bytes();
  if (total) *total = (size_t)emulator_settings.memory_bytes;
  return CUDA_OK;
}

cuda_result cuMemGetInfo_v2(size_t *available, size_t *total) {
  return leave(enter(NEEDS_SOUND_CONTEXT) ?: give_sizes(available, total));
}

static cuda_result give_attribute(int *value, int attribute, const allocation *holder) {
  if (!value || !holder) return INVALID_VALUE;
  if (attribute == CUDA_POINTER_DEVICE_ORDINAL) {
    *value = holder->device;
  } else if (attribute == POINTER_MEMORY_TYPE) {
    *value = holder->is_pinned ? HOST_MEMORY : DEVICE_MEMORY;
  } else {
    return NOT_SUPPORTED;
  }
  return CUDA_OK;
}

cuda_result cuPointerGetAttribute(void *value, int attribute, cuda_address address) {
  return leave(enter(NEEDS_INIT)
                   ?: give_attribute(value, attribute, holder_of((void *)address, 1)));
}

typedef struct {
  void *to;
  const void *from;  // NULL to fill with `value`
  size_t bytes;
  unsigned char value;
  char staged[];
} transfer;

static void run_transfer(void *data, bool is_cancelled) {
  const transfer *transfer = data;
  if (is_cancelled) return;
  allow_device_access(true);
  if (transfer->from) memmove(transfer->to, transfer->from, transfer->bytes);
  if (!transfer->from) memset(transfer->to, transfer->value, transfer->bytes);
  allow_device_access(false);
}

static bool is_on_device(const void *start, size_t bytes) { return holder_of(start, bytes); }

static bool is_on_host(const void *start, size_t bytes) {
  const allocation *holder = holder_of(start, 1);
  return holder ? holder->is_pinned && holder_of(start, bytes) : start != NULL;
}

// As with a GPU, memory that is not pinned is read before the call returns.
static cuda_result submit(transfer wanted, bool is_valid, cuda_stream stream, int64_t *counter) {
  if (!wanted.bytes) return CUDA_OK;
  if (!is_valid) return INVALID_VALUE;
  bool is_staged = wanted.from && !holder_of(wanted.from, 1);
  transfer *made = malloc(sizeof wanted + (is_staged ? wanted.bytes : 0));
  if (!made) return CUDA_OUT_OF_MEMORY;
  *made = wanted;
  if (is_staged) made->from = memcpy(made->staged, wanted.from, wanted.bytes);
  if (counter) *counter += (int64_t)wanted.bytes;
  enqueue(stream, run_transfer, made);
  return CUDA_OK;
}

static cuda_result enter_stream(cuda_stream stream) {
  return enter(NEEDS_SOUND_CONTEXT) ?: check_stream(stream);
}

cuda_result cuMemcpyHtoDAsync_v2(cuda_address to, const void *from, size_t bytes,
                                 cuda_stream stream) {
  transfer copy = {.to = (void *)to, .from = from, .bytes = bytes};
  return leave(enter_stream(stream)
                   ?: submit(copy, is_on_device(copy.to, bytes) && is_on_host(from, bytes), stream,
                             &emulator_counts.bytes_to_device));
}

cuda_result cuMemcpyDtoHAsync_v2(void *to, cuda_address from, size_t bytes, cuda_stream stream) {
  transfer copy = {.to = to, .from = (void *)from, .bytes = bytes};
  return leave(enter_stream(stream)
                   ?: submit(copy, is_on_host(to, bytes) && is_on_device(copy.from, bytes), stream,
                             &emulator_counts.bytes_to_host));
}

cuda_result cuMemcpyDtoDAsync_v2(cuda_address to, cuda_address from, size_t bytes,
                                 cuda_stream stream) {
  transfer copy = {.to = (void *)to, .from = (void *)from, .bytes = bytes};
  return leave(enter_stream(stream)
                   ?: submit(copy, is_on_device(copy.to, bytes) && is_on_device(copy.from, bytes),
                             stream, &emulator_counts.bytes_within_device));
}

cuda_result cuMemsetD8Async(cuda_address to, unsigned char value, size_t bytes,
                            cuda_stream stream) {
  transfer fill = {.to = (void *)to, .bytes = bytes, .value = value};
  return leave(enter_stream(stream) ?: submit(fill, is_on_device(fill.to, bytes), stream, NULL));
}
