// Complex Fourier transforms of any length, LANES of them at once: each lane holds a signal of its
// own, so no butterfly needs a shuffle.
//
// A length with only small prime factors is transformed in place, by decimation in frequency, which
// leaves the bins in digit-reversed order. Any other becomes a convolution of such a length
// (Bluestein). The plan is made at run time, so the length may be dynamic.
#pragma once

#include "vector.h"

enum {
  FFT_LARGEST_RADIX = 61,  // about where Bluestein's algorithm becomes the cheaper
  FFT_MOST_PASSES = 48,
  FFT_CACHED_POINTS = 256,  // a block this small stays in L1 through all of its passes
  FFT_PLAN_BYTES = 512,
  FFT_TABLE_BYTES = 40,  // for each point
};

typedef struct {
  float re, im;
} complex_float;

typedef struct {
  vec re, im;
} complex_vec;

typedef struct {
  int64_t length;
  int64_t passes;
  // The length of the blocks that each pass splits, and then 1. The first is not `length` where
  // that needs Bluestein's algorithm.
  int64_t spans[FFT_MOST_PASSES + 1];
  int64_t *places;       // where each bin ends up
  complex_float *roots;  // of unity, `spans[0]` of them
  complex_float *chirp, *filter;
  complex_float *halving;  // for fft.h, which makes a real transform of half its length
} fft_plan;
_Static_assert(sizeof(fft_plan) <= FFT_PLAN_BYTES, "fft.py makes room for the plan");

INLINE complex_vec complex_add(complex_vec a, complex_vec b) {
  return (complex_vec){a.re + b.re, a.im + b.im};
}

INLINE complex_vec complex_sub(complex_vec a, complex_vec b) {
  return (complex_vec){a.re - b.re, a.im - b.im};
}

INLINE complex_vec complex_mul(complex_vec a, complex_float b) {
  return (complex_vec){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

INLINE complex_vec complex_conj(complex_vec a) { return (complex_vec){a.re, -a.im}; }
INLINE complex_vec times_minus_i(complex_vec a) { return (complex_vec){a.im, -a.re}; }

// exp(-2 pi i k / n), for k from 0 to n. It is exact at each quarter turn. Taylor's series covers
// the eighth of a turn on either side, to 1e-10.
INLINE complex_float root_of_unity(int64_t k, int64_t n) {
  int64_t quarters = (int64_t)((double)k * (4 / (double)n) + 0.5);
  double x = (double)(4 * k - quarters * n) * (1.5707963267948966 / (double)n), z = x * x;
  double odd = (((z * (-1 / 39916800.) + 1 / 362880.) * z - 1 / 5040.) * z + 1 / 120.) * z - 1 / 6.;
  double even = (((z * (-1 / 3628800.) + 1 / 40320.) * z - 1 / 720.) * z + 1 / 24.) * z - 1 / 2.;
  float sine = (float)(odd * z * x + x), cosine = (float)(even * z + 1);
  complex_float root =
      quarters & 1 ? (complex_float){-sine, -cosine} : (complex_float){cosine, -sine};
  return quarters & 2 ? (complex_float){-root.re, -root.im} : root;
}

// Inputs q and radix - q meet each root as a sum and a difference, which halves the products.
INLINE void odd_butterfly(complex_vec *x, int radix, const complex_float *roots) {
  complex_vec first = x[0], sums[FFT_LARGEST_RADIX / 2 + 1], differences[FFT_LARGEST_RADIX / 2 + 1];
  for (int q = 1; q <= radix / 2; q++) {
    sums[q] = complex_add(x[q], x[radix - q]);
    differences[q] = complex_sub(x[q], x[radix - q]);
    x[0] = complex_add(x[0], sums[q]);
  }
  for (int bin = 1; bin <= radix / 2; bin++) {
    complex_vec even = first, odd = {{0}, {0}};
    for (int q = 1, turn = bin; q <= radix / 2; q++) {
      complex_float root = roots[turn];
      even = (complex_vec){even.re + sums[q].re * root.re, even.im + sums[q].im * root.re};
      odd =
          (complex_vec){odd.re + differences[q].re * root.im, odd.im + differences[q].im * root.im};
      turn += turn + bin < radix ? bin : bin - radix;
    }
    x[bin] = complex_sub(even, times_minus_i(odd));
    x[radix - bin] = complex_add(even, times_minus_i(odd));
  }
}

INLINE void butterfly(complex_vec *x, int radix, const complex_float *roots) {
  if (radix == 2) {
    complex_vec sum = complex_add(x[0], x[1]);
    x[1] = complex_sub(x[0], x[1]), x[0] = sum;
  } else if (radix == 4) {
    complex_vec a = complex_add(x[0], x[2]), b = complex_sub(x[0], x[2]);
    complex_vec c = complex_add(x[1], x[3]), d = times_minus_i(complex_sub(x[1], x[3]));
    x[0] = complex_add(a, c), x[1] = complex_add(b, d);
    x[2] = complex_sub(a, c), x[3] = complex_sub(b, d);
  } else {
    odd_butterfly(x, radix, roots);
  }
}

// Splits each block of `span` among `count` points into `radix` blocks. Decimation `in_time` joins
// them instead, and so applies its twiddle factors first.
INLINE void radix_pass(const fft_plan *plan, complex_vec *points, int64_t count, int64_t span,
                       int radix, bool in_time) {
  const complex_float *roots = plan->roots;
  int64_t apart = span / radix, step = plan->spans[0] / span;
  complex_float own_roots[FFT_LARGEST_RADIX];
  for (int q = 0; q < radix; q++) own_roots[q] = roots[q * apart * step];
  for (complex_vec *block = points; block < points + count; block += span) {
    ROLLED for (int64_t j = 0; j < apart; j++) {
      complex_vec x[FFT_LARGEST_RADIX];
      for (int q = 0; q < radix; q++) x[q] = block[j + q * apart];
      if (j && in_time) {
        for (int q = 1; q < radix; q++) x[q] = complex_mul(x[q], roots[q * j * step]);
      }
      butterfly(x, radix, own_roots);
      if (j && !in_time) {
        for (int q = 1; q < radix; q++) x[q] = complex_mul(x[q], roots[q * j * step]);
      }
      for (int q = 0; q < radix; q++) block[j + q * apart] = x[q];
    }
  }
}

NOINLINE void fft_pass(const fft_plan *plan, complex_vec *points, int64_t count, int64_t pass,
                       bool in_time) {
  int64_t span = plan->spans[pass];
  int radix = (int)(span / plan->spans[pass + 1]);
  switch (radix) {
    case 2:
      return radix_pass(plan, points, count, span, 2, in_time);
    case 3:
      return radix_pass(plan, points, count, span, 3, in_time);
    case 4:
      return radix_pass(plan, points, count, span, 4, in_time);
    case 5:
      return radix_pass(plan, points, count, span, 5, in_time);
    default:
      return radix_pass(plan, points, count, span, radix, in_time);
  }
}

// Runs the passes from `pass` on, depth first. In frequency, it takes the points in order and gives
// the bins digit-reversed. In time, it is the other way round.
NOINLINE void decimate(const fft_plan *plan, complex_vec *points, int64_t count, int64_t pass,
                       bool in_time) {
  if (pass == plan->passes) return;
  int64_t block = count > FFT_CACHED_POINTS ? plan->spans[pass + 1] : count;
  if (!in_time) fft_pass(plan, points, count, pass, false);
  for (int64_t first = 0; first < count; first += block) {
    decimate(plan, points + first, block, pass + 1, in_time);
  }
  if (in_time) fft_pass(plan, points, count, pass, true);
}

// Returns whether the length has only small prime factors.
NOINLINE bool choose_radices(fft_plan *plan, int64_t length, int64_t largest) {
  plan->passes = 0, plan->spans[0] = length;
  for (; length % 4 == 0; length /= 4) plan->spans[++plan->passes] = length / 4;
  for (int64_t radix = 2; radix <= largest && length > 1; radix++) {
    for (; length % radix == 0; length /= radix) plan->spans[++plan->passes] = length / radix;
  }
  return length == 1;
}

// A pass sends bin k to the block whose number is k modulo its radix.
INLINE void reverse_digits(const fft_plan *plan) {
  plan->places[0] = 0;
  for (int64_t pass = 0, known = 1; pass < plan->passes; pass++) {
    int64_t apart = plan->spans[pass + 1], all = plan->spans[0] / apart;
    ROLLED for (int64_t k = known; k < all; k++)
      plan->places[k] = plan->places[k - known] + apart;
    known = all;
  }
}

// Since jk = (j^2 + k^2 - (k - j)^2) / 2, a transform is a convolution between two chirps.
INLINE void plan_convolution(const fft_plan *plan, complex_vec *points) {
  int64_t length = plan->length, padded = plan->spans[0];
  ROLLED for (int64_t k = 0; k < padded; k++)
    points[k] = (complex_vec){{0}, {0}};
  ROLLED for (int64_t k = 0, square = 0; k < length; square += 2 * k++ + 1) {
    square -= square < 2 * length ? 0 : 2 * length;
    complex_float root = plan->chirp[k] = root_of_unity(square, 2 * length);
    points[k] = points[k ? padded - k : 0] = (complex_vec){splat(root.re), splat(-root.im)};
    plan->places[k] = k;
  }
  decimate(plan, points, padded, 0, false);
  ROLLED for (int64_t k = 0; k < padded; k++) {
    plan->filter[k] =
        (complex_float){points[k].re[0] / (float)padded, points[k].im[0] / (float)padded};
  }
}

// The tables follow the plan, and take FFT_TABLE_BYTES for each of `room` points. That must be more
// than `length`, and for Bluestein's algorithm at least a power of two from `2 * length - 1` up.
NOINLINE void make_fft_plan(fft_plan *plan, int64_t length, bool inverse, int64_t room,
                            complex_vec *points) {
  plan->length = length;
  plan->places = (int64_t *)(void *)((char *)plan + FFT_PLAN_BYTES);
  plan->roots = (complex_float *)(void *)(plan->places + room);
  plan->chirp = plan->roots + room, plan->filter = plan->chirp + room;
  plan->halving = plan->filter + room;
  if (!choose_radices(plan, length, FFT_LARGEST_RADIX)) {
    for (int64_t padded = (2 * length + 15) / 16 * 16; !choose_radices(plan, padded, 5);)
      padded += 16;
  }
  int64_t padded = plan->spans[0];
  plan->roots[0] = (complex_float){1, 0};
  ROLLED for (int64_t k = 1; k <= padded / 2; k++) {
    complex_float root = plan->roots[k] = root_of_unity(k, padded);
    plan->roots[padded - k] = (complex_float){root.re, -root.im};
  }
  padded == length ? reverse_digits(plan) : plan_convolution(plan, points);
  // Bin k of the inverse transform is bin -k of the forward one.
  ROLLED for (int64_t k = 1; inverse && k < length - k; k++) {
    int64_t place = plan->places[k];
    plan->places[k] = plan->places[length - k], plan->places[length - k] = place;
  }
}

// Leaves bin k in `points[plan->places[k]]`.
NOINLINE void transform_points(const fft_plan *plan, complex_vec *points) {
  int64_t length = plan->length, padded = plan->spans[0];
  if (padded == length) return decimate(plan, points, length, 0, false);
  ROLLED for (int64_t k = 0; k < padded; k++) {
    points[k] = k < length ? complex_mul(points[k], plan->chirp[k]) : (complex_vec){{0}, {0}};
  }
  decimate(plan, points, padded, 0, false);
  // Between two conjugations, a forward transform is an inverse one.
  ROLLED for (int64_t k = 0; k < padded; k++) {
    points[k] = complex_conj(complex_mul(points[k], plan->filter[k]));
  }
  decimate(plan, points, padded, 0, true);
  ROLLED for (int64_t k = 0; k < length; k++) {
    points[k] = complex_mul(complex_conj(points[k]), plan->chirp[k]);
  }
}
