// The GPU's instructions that C cannot say, for sm_80 and later. Each has a twin in emulated.h.
#pragma once

#include "vector.h"

enum { WARP = 32 };

#ifndef __NVPTX__
#include "emulated.h"
#else

#define KERNEL __attribute__((nvptx_kernel, visibility("default")))
// Follows each kernel, with its name, its number of arguments, and those as elements of `a`.
#define EMULATOR_ENTRY(name, count, ...)
#define ASSUME_ALIGNED(pointer, bytes) __builtin_assume_aligned(pointer, bytes)

#define IN_SHARED __attribute__((address_space(3)))
// The compiler must not make a call of one of these depend on more conditions than it does.
#define COLLECTIVE INLINE __attribute__((convergent))

INLINE int thread_index(void) { return __nvvm_read_ptx_sreg_tid_x(); }
INLINE int block_index(void) { return __nvvm_read_ptx_sreg_ctaid_x(); }

extern IN_SHARED __attribute__((aligned(16))) char dynamic_shared[];

// The launch's `shared_bytes`.
INLINE void *shared_memory(void) {
  IN_SHARED char *start = dynamic_shared;
  __asm__("" : "+l"(start));  // LLVM loses the alignment of a constant's cast, and of no other
  return ASSUME_ALIGNED((char *)start, 16);
}

INLINE uint32_t shared_address(const void *pointer) {
  return (uint32_t)(uintptr_t)(const IN_SHARED char *)pointer;
}

INLINE uint64_t global_address(const void *pointer) {
  return (uint64_t)(const __attribute__((address_space(1))) char *)pointer;
}

// Every thread of the block, or of the warp, must reach these.
COLLECTIVE void barrier(void) { __asm__ volatile("bar.sync 0;" ::: "memory"); }
COLLECTIVE void warp_barrier(void) { __asm__ volatile("bar.warp.sync -1;" ::: "memory"); }

// The word of the lane whose number is ours XOR `lanes`. The whole warp must call it.
COLLECTIVE uint32_t shuffle_xor(uint32_t word, int lanes) {
  __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(word) : "r"(lanes));
  return word;
}

// Starts to fill 16 bytes of shared memory with the first `bytes` at `from`, and then zeros. Both
// addresses are aligned to 16. What `is_reused` stays in the L1 cache too.
INLINE void cp_async(void *to, const void *from, int bytes, bool is_reused) {
#define CP_ASYNC(cache)                                                            \
  __asm__ volatile("cp.async." cache                                               \
                   ".shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), \
                   "l"(global_address(from)), "r"(bytes)                           \
                   : "memory")
  if (is_reused) CP_ASYNC("ca");
  if (!is_reused) CP_ASYNC("cg");
#undef CP_ASYNC
}

// Closes a group of this thread's copies.
INLINE void cp_async_commit(void) { __asm__ volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest `groups`, which is 0 to 3.
INLINE void cp_async_wait(int groups) {
  if (groups == 0) __asm__ volatile("cp.async.wait_group 0;" ::: "memory");
  if (groups == 1) __asm__ volatile("cp.async.wait_group 1;" ::: "memory");
  if (groups == 2) __asm__ volatile("cp.async.wait_group 2;" ::: "memory");
  if (groups == 3) __asm__ volatile("cp.async.wait_group 3;" ::: "memory");
}

// Loads four 8x8 matrices of halves. Lane 8m + r gives the address of row r of matrix m. In
// `words[m]`, lane 4r + c gets columns 2c and 2c + 1 of row r.
COLLECTIVE void ldmatrix(uint32_t words[4], const void *row) {
  __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(shared_address(row))
                   : "memory");
}

// The same, but lane 4c + r gets rows 2r and 2r + 1 of column c.
COLLECTIVE void ldmatrix_transposed(uint32_t words[4], const void *row) {
  __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(shared_address(row))
                   : "memory");
}

// c[16][8] += a[16][16] * b[16][8], with halves in a and b. For lane 4g + t:
//   a[i] holds row g + 8 * (i % 2), columns 2t + 8 * (i / 2) and the next;
//   b[i] holds column g, rows 2t + 8 * i and the next;
//   c[i] is row g + 8 * (i / 2), column 2t + i % 2.
COLLECTIVE void mma(float c[4], const uint32_t a[4], const uint32_t b[2]) {
  __asm__ volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Orders this thread's accesses to global memory, as other blocks see them.
INLINE void memory_fence(void) { __asm__ volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Returns the old count. After `last` comes 0.
INLINE uint32_t atomic_increment(uint32_t *counter, uint32_t last) {
  uint32_t old;
  __asm__ volatile("atom.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(last) : "memory");
  return old;
}

INLINE void atomic_minimum(uint64_t *place, uint64_t value) {
  __asm__ volatile("red.min.u64 [%0], %1;" ::"l"(place), "l"(value) : "memory");
}

// Four floats that another block has written, from past this one's L1 cache.
INLINE void load_coherent(float to[4], const float *from) {
  __asm__ volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
                   : "l"(global_address(from))
                   : "memory");
}

// Each is within 2 units in the last place, and takes denormals for zero.
INLINE float approximate_exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }
INLINE float approximate_reciprocal(float x) { return __nvvm_rcp_approx_ftz_f(x); }

#endif
