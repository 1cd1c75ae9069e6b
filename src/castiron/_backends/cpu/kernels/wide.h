// Vectors of LANES doubles, in which sums and statistics are gathered. Each fills two registers.
#pragma once

#include "vector.h"

typedef double wide __attribute__((vector_size(8 * LANES)));
typedef uint64_t wide_bits __attribute__((vector_size(8 * LANES)));

#define WIDE(x) __builtin_convertvector(x, wide)
#define TO_FLOATS(x) __builtin_convertvector(x, vec)

INLINE wide wide_splat(double x) { return (wide){EACH_QUAD(FOUR_TIMES_X)}; }

// These touch no memory past their lanes. Lanes that are not loaded are zero.
INLINE wide load_float64(const double *from, int64_t pitch, int64_t lanes) {
  wide value = {0};
  if (pitch == 1 && lanes >= LANES) {
    __builtin_memcpy(&value, from, sizeof value);
    return value;
  }
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    if (lane < lanes) value[lane] = from[lane * pitch];
  }
  return value;
}

INLINE void store_float64(double *to, int64_t pitch, wide value, int64_t lanes) {
  if (pitch == 1 && lanes >= LANES) return (void)__builtin_memcpy(to, &value, sizeof value);
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    if (lane < lanes) to[lane * pitch] = value[lane];
  }
}

INLINE wide wide_add(wide a, wide b) { return a + b; }
INLINE wide wide_sub(wide a, wide b) { return a - b; }
INLINE wide wide_mul(wide a, wide b) { return a * b; }
INLINE wide wide_div(wide a, wide b) { return a / b; }

INLINE wide wide_sqrt(wide x) {
#if __has_builtin(__builtin_elementwise_sqrt)
  return __builtin_elementwise_sqrt(x);
#else
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrt(x[lane]);
  return x;
#endif
}

INLINE wide wide_rsqrt(wide x) { return 1.0 / wide_sqrt(x); }

// Sets the lanes from `lanes` on to zero.
INLINE wide wide_first_lanes(wide x, int64_t lanes) {
  return (wide)((wide_bits)x & __builtin_convertvector(first_lanes(lanes), wide_bits));
}

// Adds all lanes, always in the same order.
INLINE double wide_total(wide x) {
  typedef double quad __attribute__((vector_size(32)));
#define QUAD(lane) __builtin_shufflevector(x, x, lane, lane + 1, lane + 2, lane + 3)
  quad quads[] = {EACH_QUAD(QUAD)}, sums = quads[0];
#undef QUAD
  UNROLL for (int i = 1; i < LANES / 4; i++)
    sums += quads[i];
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}
