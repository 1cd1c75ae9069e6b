// Vectors of LANES floats. Everything here is plain C at any width on any CPU; an instruction
// that the compiler would not find by itself sits beside its plain twin.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifndef LANES
#define LANES 8
#endif

// NEON as 32-bit Arm has it: 16 registers, with no doubles, division or square root.
#if LANES == 4 && defined(__arm__) && defined(__ARM_NEON)
#define ARMV7_NEON
#endif

// Where no constant folds, inlining would only make huge functions.
#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline, unused))
#else
#define INLINE static inline __attribute__((unused))
#endif
#define NOINLINE static __attribute__((noinline))

// GCC keeps loops rolled by itself, and always warns of a hint that it cannot use.
#if defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable) vectorize(disable)")
#define TWICE _Pragma("clang loop unroll_count(2) vectorize(disable)")
#elif defined(__OPTIMIZE__)
#define UNROLL _Pragma("GCC unroll 64")
#define ROLLED
#define TWICE
#else
#define UNROLL
#define ROLLED
#define TWICE
#endif

// Calls f with the first lane of each group of four.
#if LANES == 4
#define EACH_QUAD(f) f(0)
#elif LANES == 8
#define EACH_QUAD(f) f(0), f(4)
#elif LANES == 16
#define EACH_QUAD(f) f(0), f(4), f(8), f(12)
#else
#error "LANES must be 4, 8 or 16"
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));  // a lane is all ones or all zeros
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t quotient(int64_t a, int64_t b) { return (int64_t)((uint64_t)a / (uint64_t)b); }
INLINE int64_t floor_div(int64_t a, int64_t b) { return b > 0 ? a / b - (a % b < 0) : 0; }
INLINE bool within(int64_t index, int64_t size) { return (uint64_t)index < (uint64_t)size; }

#define FOUR_TIMES_X(lane) x, x, x, x
INLINE vec splat(float x) { return (vec){EACH_QUAD(FOUR_TIMES_X)}; }

INLINE mask splat_mask(bool set) { return (mask){0} - (int32_t)set; }

INLINE mask lane_numbers(void) {
#define COUNTING(lane) lane, lane + 1, lane + 2, lane + 3
  return (mask){EACH_QUAD(COUNTING)};
#undef COUNTING
}

INLINE mask first_lanes(int64_t lanes) { return lane_numbers() < (int32_t)lanes; }

INLINE vec vec_where(mask chosen, vec if_set, vec if_clear) {
  return (vec)((chosen & (mask)if_set) | (~chosen & (mask)if_clear));
}

// Each run of `width` lanes takes the value of its own lane `member`. The width is a power of two,
// and less than LANES.
INLINE vec spread(vec x, int width, int member) {
  if (width == 1) return x;
  mask from = (lane_numbers() & -width) + member;
#if LANES == 16 && defined(__AVX512F__)
  __asm__("vpermps %1, %2, %0" : "=v"(x) : "v"(x), "v"(from));
  return x;
#elif LANES == 8 && defined(__AVX2__)
  return __builtin_ia32_vpermilvarps256(x, from);
#elif LANES == 4
  return vec_where(from == lane_numbers(), x, __builtin_shufflevector(x, x, 1, 0, 3, 2));
#else
  vec picked;
  UNROLL for (int lane = 0; lane < LANES; lane++) { picked[lane] = x[from[lane]]; }
  return picked;
#endif
}

// WebAssembly adds a constant to an address for free, but only where the sum cannot wrap. The
// compiler forgets that it cannot once it rewrites a pointer, so this hides where one came from.
INLINE void *opaque(const void *pointer) {
#ifdef __wasm__
  __asm__("" : "+r"(pointer));
#endif
  return (void *)pointer;
}

INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec value) { *(unaligned_vec *)to = value; }

// The next four touch no memory past their lanes. Lanes that are not loaded are zero.
INLINE vec load_strided(const float *from, int64_t pitch, int64_t lanes) {
  vec value = {0};
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    if (lane < lanes) value[lane] = from[lane * pitch];
  }
  return value;
}

INLINE void store_strided(float *to, int64_t pitch, vec value, int64_t lanes) {
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    if (lane < lanes) to[lane * pitch] = value[lane];
  }
}

INLINE vec load_lanes(const float *from, int64_t lanes) {
  if (lanes >= LANES) return load(from);
#if LANES == 16 && defined(__AVX512F__)
  return __builtin_ia32_loadups512_mask(from, (vec){0}, (uint16_t)((1u << lanes) - 1));
#elif LANES == 8 && defined(__AVX2__)
  return __builtin_ia32_maskloadps256((const vec *)(const void *)from, first_lanes(lanes));
#else
  return load_strided(from, 1, lanes);
#endif
}

INLINE void store_lanes(float *to, vec value, int64_t lanes) {
  if (lanes >= LANES) return store(to, value);
#if LANES == 16 && defined(__AVX512F__)
  __builtin_ia32_storeups512_mask(to, value, (uint16_t)((1u << lanes) - 1));
#else
  // AVX2 has a masked store, but on AMD it is slower than a few small ones.
  if (__builtin_constant_p(lanes)) return (void)__builtin_memcpy(to, &value, 4 * (uint64_t)lanes);
  store_strided(to, 1, value, lanes);
#endif
}

// Sets columns[c][r] = from[r * pitch + c] for a whole square. Loading four floats at a time
// does the shuffles that would cross 128-bit halves, which are the slow ones.
INLINE void load_square(vec columns[LANES], const float *from, int64_t pitch) {
#define LOW(lane) lane, LANES + lane, lane + 1, LANES + lane + 1
#define HIGH(lane) lane + 2, LANES + lane + 2, lane + 3, LANES + lane + 3
  UNROLL for (int column = 0; column < LANES; column += 4) {
    vec rows[4];
    UNROLL for (int row = 0; row < LANES; row++) {
      __builtin_memcpy((float *)&rows[row % 4] + row / 4 * 4, from + row * pitch + column, 16);
    }
    vec even_low = __builtin_shufflevector(rows[0], rows[2], EACH_QUAD(LOW));
    vec even_high = __builtin_shufflevector(rows[0], rows[2], EACH_QUAD(HIGH));
    vec odd_low = __builtin_shufflevector(rows[1], rows[3], EACH_QUAD(LOW));
    vec odd_high = __builtin_shufflevector(rows[1], rows[3], EACH_QUAD(HIGH));
    columns[column] = __builtin_shufflevector(even_low, odd_low, EACH_QUAD(LOW));
    columns[column + 1] = __builtin_shufflevector(even_low, odd_low, EACH_QUAD(HIGH));
    columns[column + 2] = __builtin_shufflevector(even_high, odd_high, EACH_QUAD(LOW));
    columns[column + 3] = __builtin_shufflevector(even_high, odd_high, EACH_QUAD(HIGH));
  }
#undef LOW
#undef HIGH
}

// The same for the first `rows` rows and `count` columns.
INLINE void load_transposed(vec columns[LANES], const float *from, int64_t pitch, int64_t rows,
                            int64_t count) {
  if (rows >= LANES && count >= LANES) return load_square(columns, from, pitch);
  ROLLED for (int64_t column = 0; column < count; column++) {
    columns[column] = load_strided(from + column, pitch, rows);
  }
}
