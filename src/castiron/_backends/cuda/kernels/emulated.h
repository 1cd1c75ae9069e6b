// Twins of the primitives in gpu.h, for the CPU. What a whole warp does is in emulator/warp.c.
#pragma once

#include "../emulator/block.h"
#include "vector.h"

#define KERNEL static __attribute__((unused))
#define IN_SHARED
#define COLLECTIVE INLINE

#define EMULATOR_ENTRY(name, count, ...)                                \
  static void run_##name(void) {                                        \
    __attribute__((unused)) const int64_t *a = this_block()->arguments; \
    do name(__VA_ARGS__);                                               \
    while (emulated_next_lane());                                       \
  }                                                                     \
  __attribute__((visibility("default")))                                \
  const emulated_kernel emulated_##name = {run_##name, count};

// Tells collectives apart, and says where a fault was.
#define EMULATED_QUOTED(line) #line
#define EMULATED_AT(what, line) what " at " __FILE_NAME__ ":" EMULATED_QUOTED(line)
#define EMULATED_SITE(what) EMULATED_AT(what, __LINE__)

#define ASSUME_ALIGNED(pointer, bytes) emulated_aligned(pointer, bytes, EMULATED_SITE("an access"))
#define barrier() emulated_arrive(EMULATED_BARRIER, EMULATED_SITE("barrier"))
#define warp_barrier() emulated_arrive(EMULATED_WARP_BARRIER, EMULATED_SITE("warp_barrier"))
#define shuffle_xor(...) emulated_shuffle_xor(__VA_ARGS__, EMULATED_SITE("shuffle_xor"))
#define cp_async(...) emulated_cp_async(__VA_ARGS__, EMULATED_SITE("cp_async"))
#define ldmatrix(...) emulated_ldmatrix(__VA_ARGS__, EMULATED_LDMATRIX, EMULATED_SITE("ldmatrix"))
#define ldmatrix_transposed(...) \
  emulated_ldmatrix(__VA_ARGS__, EMULATED_LDMATRIX_TRANSPOSED, EMULATED_SITE("ldmatrix_transposed"))
#define mma(...) emulated_mma(__VA_ARGS__, EMULATED_SITE("mma"))

// The compiler checks a kernel's own accesses, and calls this for one that is misaligned.
__attribute__((used)) void emulated_misaligned(void) {
  this_block()->fault(EMULATED_MISALIGNED, 0);
}

#pragma clang attribute push(__attribute__((no_sanitize("alignment"))), apply_to = function)

INLINE void emulated_require(bool holds, emulated_fault fault, const char *site) {
  if (__builtin_expect(!holds, 0)) this_block()->fault(fault, site);
}

INLINE void *emulated_aligned(const void *pointer, uintptr_t bytes, const char *site) {
  emulated_require((uintptr_t)pointer % bytes == 0, EMULATED_MISALIGNED, site);
  return (void *)pointer;
}

// Returns once the whole warp has arrived, and the collective is done.
INLINE void emulated_arrive(emulated_collective collective, const char *site) {
  emulated_block *block = this_block();
  emulated_thread *self = block->current;
  block->sites[self->lane] = site;
  if (__builtin_expect(--block->missing == 0, 0)) return block->complete(block, collective);
  block->current = self->next;
  switch_fibre(&self->fibre, &self->next->fibre);
}

// Ends a thread. Returns only if another is to run on the same stack.
INLINE bool emulated_next_lane(void) {
  emulated_block *block = this_block();
  emulated_thread *self = block->current;
  self->landed = self->started;  // copies that nothing waited for never land
  if (block->has_fibres || self->next == block->first) {
    emulated_arrive(EMULATED_END, "the kernel's end");
    __builtin_unreachable();
  }
  block->current = self->next;
  return true;
}

INLINE int thread_index(void) { return this_block()->current->index; }
INLINE int block_index(void) { return this_block()->index; }
INLINE void *shared_memory(void) { return this_block()->shared; }

INLINE uint32_t emulated_shuffle_xor(uint32_t word, int lanes, const char *site) {
  emulated_block *block = this_block();
  int lane = block->current->lane;
  block->given[lane] = word;
  block->sources[lane] = (uint32_t)(lane ^ lanes) % WARP;
  emulated_arrive(EMULATED_SHUFFLE, site);
  return block->shuffled[lane];
}

INLINE void emulated_land_oldest(emulated_thread *self) {
  const emulated_copy *copy = &self->copies[self->landed++ % EMULATED_COPIES];
  __builtin_memcpy(copy->to, copy->bytes, 16);
}

// The target holds poison from now until the wait, so that a read of its old or its new contents
// in between shows.
NOINLINE __attribute__((unused)) void emulated_cp_async(void *to, const void *from, int bytes,
                                                        bool is_reused, const char *site) {
  emulated_block *block = this_block();
  emulated_thread *self = block->current;
  emulated_require(((uintptr_t)to | (uintptr_t)from) % 16 == 0, EMULATED_MISALIGNED, site);
  emulated_require(is_shared(block, to, 16), EMULATED_NOT_SHARED, site);
  emulated_require(!bytes || !is_shared(block, from, 1), EMULATED_NOT_GLOBAL, site);
  emulated_require(within(bytes, 17), EMULATED_BAD_OPERAND, site);
  if (self->started - self->landed == EMULATED_COPIES) emulated_land_oldest(self);
  emulated_copy *copy = &self->copies[self->started++ % EMULATED_COPIES];
  *copy = (emulated_copy){.to = to, .group = self->committed};
  if (bytes == 16) {
    __builtin_memcpy(copy->bytes, from, 16);
  } else {
    ROLLED for (int i = 0; i < bytes; i++) { copy->bytes[i] = ((const char *)from)[i]; }
  }
  __builtin_memset(to, EMULATED_POISON_BYTE, 16);
}

INLINE void cp_async_commit(void) { this_block()->current->committed++; }

NOINLINE __attribute__((unused)) void cp_async_wait(int groups) {
  emulated_thread *self = this_block()->current;
  emulated_require(within(groups, 4), EMULATED_BAD_OPERAND, "cp_async_wait");
  while (self->landed != self->started &&
         self->committed - self->copies[self->landed % EMULATED_COPIES].group > (uint32_t)groups) {
    emulated_land_oldest(self);
  }
}

INLINE void emulated_ldmatrix(uint32_t words[4], const void *row, emulated_collective collective,
                              const char *site) {
  emulated_block *block = this_block();
  int lane = block->current->lane;
  block->rows[lane] = row;
  emulated_arrive(collective, site);
  UNROLL for (int matrix = 0; matrix < 4; matrix++) {
    words[matrix] = block->matrices[matrix][lane];
  }
}

INLINE void emulated_mma(float c[4], const uint32_t a[4], const uint32_t b[2], const char *site) {
  emulated_block *block = this_block();
  int lane = block->current->lane;
  __builtin_memcpy(block->a[lane], a, 16);
  __builtin_memcpy(block->b[lane], b, 8);
  __builtin_memcpy(block->c[0][lane], c, 8);
  __builtin_memcpy(block->c[1][lane], c + 2, 8);
  emulated_arrive(EMULATED_MMA, site);
  __builtin_memcpy(c, block->c[0][lane], 8);
  __builtin_memcpy(c + 2, block->c[1][lane], 8);
}

INLINE void memory_fence(void) { __atomic_thread_fence(__ATOMIC_ACQ_REL); }

INLINE uint32_t atomic_increment(uint32_t *counter, uint32_t last) {
  emulated_aligned(counter, 4, "atomic_increment");
  uint32_t old = __atomic_load_n(counter, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(counter, &old, old >= last ? 0 : old + 1, true,
                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
}

INLINE void atomic_minimum(uint64_t *place, uint64_t value) {
  emulated_aligned(place, 8, "atomic_minimum");
  __atomic_fetch_min(place, value, __ATOMIC_RELAXED);
}

INLINE void load_coherent(float to[4], const float *from) {
  emulated_aligned(from, 16, "load_coherent");
  emulated_require(!is_shared(this_block(), from, 1), EMULATED_NOT_GLOBAL, "load_coherent");
  UNROLL for (int i = 0; i < 4; i++) { to[i] = ((const volatile float *)from)[i]; }
}

INLINE float emulated_flush(float x) {
  return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x;
}

// 2^n times the Taylor series of 2^r, for |r| <= 1/2.
INLINE float approximate_exp2(float x) {
  if (!(x >= -126 && x < 128)) return x < 0 ? 0 : x * __builtin_inff();
  union {
    double real;
    uint64_t word;
  } power = {x + (0x1.8p52 + 1023)};
  double r = (x - (power.real - (0x1.8p52 + 1023))) * 0.6931471805599453, sum = 1;
  UNROLL for (int k = 7; k > 0; k--) { sum = 1 + sum * (r * (1.0 / k)); }
  power.word <<= 52;
  return (float)(sum * power.real);
}

INLINE float approximate_reciprocal(float x) { return emulated_flush(1 / emulated_flush(x)); }

#pragma clang attribute pop
