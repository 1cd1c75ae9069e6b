// What generated code calls, beyond the CPU's maths.
#pragma once

#include "call.h"
#include "gpu.h"
#include "special_math.h"
#include "vector_math.h"

#define MAYBE_UNUSED __attribute__((unused))
// So that several loads are under way at once.
#define BY_FOURS _Pragma("unroll 4")

// Indices take 32 bits wherever they fit, since a GPU's registers have no more.
INLINE int32_t min32(int32_t a, int32_t b) { return a < b ? a : b; }
INLINE int32_t max32(int32_t a, int32_t b) { return a > b ? a : b; }
INLINE int32_t quotient32(int32_t a, int32_t b) { return (int32_t)((uint32_t)a / (uint32_t)b); }
INLINE int32_t remainder32(int32_t a, int32_t b) { return (int32_t)((uint32_t)a % (uint32_t)b); }
INLINE int32_t ceil_div32(int32_t a, int32_t b) { return quotient32(a + b - 1, b); }
INLINE int32_t floor_div32(int32_t a, int32_t b) { return b > 0 ? a / b - (a % b < 0) : 0; }
INLINE bool within32(int32_t index, int32_t size) { return (uint32_t)index < (uint32_t)size; }

INLINE float fast_exp(float x) { return approximate_exp2(x * LOG2_E); }
INLINE float fast_sigmoid(float x) { return approximate_reciprocal(1 + fast_exp(-x)); }
INLINE float fast_silu(float x) { return x * fast_sigmoid(x); }

INLINE void report_fault(castiron_device_flags *flags, int64_t step, int64_t fault) {
  atomic_minimum(&flags->fault, (uint64_t)(step << 32 | fault));
}

// Swaps a value with the thread whose index is ours XOR `distance`. The whole block must call it.
// From 32 on, it takes 8 bytes of shared memory for each thread.
INLINE void exchange(void *value, uint64_t bytes, int distance) {
  uint64_t word = 0;
  __builtin_memcpy(&word, value, bytes);
  if (distance < WARP) {
    uint64_t high = bytes > 4 ? shuffle_xor((uint32_t)(word >> 32), distance) : 0;
    word = high << 32 | shuffle_xor((uint32_t)word, distance);
  } else {
    uint64_t *words = shared_memory();
    words[thread_index()] = word;
    barrier();
    word = words[thread_index() ^ distance];
    barrier();
  }
  __builtin_memcpy(value, &word, bytes);
}
