// Fourier transforms of rows with any strides, so that overlapping frames need no copy. A task
// gathers LANES rows into its scratch, applies the window, transforms them, and stores the bins,
// their magnitudes or their powers. A worker's first task makes the plan, which the others reuse.
//
// A real signal of even length is transformed as a complex one of half that length. Rows never
// share a transform, so that a loud one adds no rounding to a quiet one.
#pragma once

#include "fft_plan.h"
#include "vector_math.h"

typedef enum { FFT_C2C, FFT_R2C, FFT_C2R } fft_kind;
typedef enum { FFT_COMPLEX, FFT_MAGNITUDE, FFT_POWER } fft_spectrum;

// A tensor's strides, as [outer][inner][row][point].
typedef struct {
  int64_t outer, inner, row, point;
} fft_pitches;

typedef struct {
  fft_kind kind;
  fft_spectrum spectrum;
  int64_t length, norm;
  bool inverse, has_window;
  int64_t outers, inners, rows;
  fft_pitches input, output;
  int64_t output_imag;  // how far each imaginary part lies from its real part
  int64_t blocks_per_task;
  int64_t room;  // the points that the scratch holds
} fft;

// Sets to[k * step] to element k of each row.
NOINLINE void gather_rows(vec *to, int64_t step, const float *from, int64_t row, int64_t point,
                          int64_t count, int64_t lanes) {
  int64_t k = 0;
  if (row == 1) {
    ROLLED for (; k < count; k++)
      to[k * step] = load_lanes(from + k * point, lanes);
  } else if (point == 1 && lanes == LANES) {
    ROLLED for (; k + LANES <= count; k += LANES) {
      vec columns[LANES];
      load_square(columns, from + k, row);
      UNROLL for (int i = 0; i < LANES; i++)
        to[(k + i) * step] = columns[i];
    }
  }
  ROLLED for (; k < count; k++)
    to[k * step] = load_strided(from + k * point, row, lanes);
}

// Float k of the results, where each bin gives 1 << shift of them. Adding zero turns -0, whose
// angle may be pi, into 0.
INLINE vec result_at(const vec *results, const int64_t *places, int shift, int64_t k) {
  return results[2 * places[k >> shift] + (k & shift)] + 0.0f;
}

NOINLINE void scatter_rows(float *to, int64_t row, int64_t point, const vec *results,
                           const int64_t *places, int shift, int64_t count, int64_t lanes) {
  int64_t k = 0;
  if (row == 1) {
    ROLLED for (; k < count; k++) {
      __builtin_prefetch(to + k * point + 2 * LANES, 1);  // too many streams for the CPU to follow
      store_lanes(to + k * point, result_at(results, places, shift, k), lanes);
    }
  } else if (point == 1) {
    ROLLED for (; k + LANES <= count; k += LANES) {
      vec columns[LANES], rows[LANES];
      UNROLL for (int i = 0; i < LANES; i++)
        columns[i] = result_at(results, places, shift, k + i);
      load_square(rows, (const float *)columns, LANES);
      UNROLL for (int i = 0; i < LANES; i++) {
        if (i < lanes) store(to + i * row + k, rows[i]);
      }
    }
  }
  ROLLED for (; k < count; k++) {
    store_strided(to + k * point, row, result_at(results, places, shift, k), lanes);
  }
}

INLINE bool is_halved(const fft *s) { return s->kind != FFT_C2C && s->length % 2 == 0; }

INLINE void plan_rows(const fft *s, fft_plan *plan, complex_vec *points) {
  int64_t half = s->length / 2;
  make_fft_plan(plan, is_halved(s) ? half : s->length, s->inverse, s->room, points);
  if (!is_halved(s)) return;
  plan->places[half] = half;
  ROLLED for (int64_t k = 0; k <= half / 2; k++) {
    complex_float root = root_of_unity(k, s->length);
    plan->halving[k] = (complex_float){root.im, s->inverse ? root.re : -root.re};
  }
}

// Takes bins k and half - k between a real signal's spectrum and that of its samples in pairs.
INLINE void untangle(complex_vec *low, complex_vec *high, complex_float turn, float scale) {
  complex_vec a = {low->re * scale, low->im * scale}, b = {high->re * scale, high->im * -scale};
  complex_vec even = complex_add(a, b), odd = complex_mul(complex_sub(a, b), turn);
  *low = complex_add(even, odd), *high = complex_conj(complex_sub(even, odd));
}

INLINE void load_signal(const fft *s, complex_vec *points, const float *from, const float *window,
                        int64_t lanes) {
  vec *samples = (vec *)points;
  int64_t step = is_halved(s) ? 1 : 2;
  gather_rows(samples, step, from, s->input.row, s->input.point, s->length, lanes);
  ROLLED for (int64_t k = 0; s->has_window && k < s->length; k++)
    samples[k * step] *= window[k];
  ROLLED for (int64_t k = 0; !is_halved(s) && k < s->length; k++)
    points[k].im = (vec){0};
}

INLINE void load_points(const fft *s, complex_vec *points, const float *real, const float *imag,
                        int64_t count, int64_t lanes) {
  vec *parts = (vec *)points;
  if (s->input.point == 2 && imag == real + 1) {
    return gather_rows(parts, 1, real, s->input.row, 1, 2 * count, lanes);
  }
  gather_rows(parts, 2, real, s->input.row, s->input.point, count, lanes);
  gather_rows(parts + 1, 2, imag, s->input.row, s->input.point, count, lanes);
}

// A real signal's first bin is real, and so is the last if its length is even.
INLINE void finish_real_spectrum(const fft *s, const fft_plan *plan, complex_vec *points) {
  int64_t half = s->length / 2;
  if (is_halved(s)) {
    points[half] = (complex_vec){points[0].re - points[0].im, {0}};
    points[0].re += points[0].im;
    ROLLED for (int64_t k = 1; k <= half / 2; k++) {
      untangle(points + plan->places[k], points + plan->places[half - k], plan->halving[k], 0.5f);
    }
  }
  points[0].im = (vec){0};
}

INLINE void prepare_real_spectrum(const fft *s, const fft_plan *plan, complex_vec *points) {
  int64_t half = s->length / 2;
  if (is_halved(s)) {
    points[0] = (complex_vec){points[0].re + points[half].re, points[0].re - points[half].re};
    ROLLED for (int64_t k = 1; k <= half / 2; k++) {
      untangle(points + k, points + half - k, plan->halving[k], 1);
    }
  } else {
    points[0].im = (vec){0};
    ROLLED for (int64_t k = 1; k <= half; k++)
      points[s->length - k] = complex_conj(points[k]);
  }
}

INLINE void store_results(const fft *s, const fft_plan *plan, complex_vec *points, float *to,
                          int64_t lanes) {
  int64_t filled = plan->length + (s->kind == FFT_R2C && is_halved(s));
  float scale = (float)(1 / (s->norm == 1 ? __builtin_sqrt((double)s->length) : (double)s->length));
  ROLLED for (int64_t k = 0; (s->norm || s->spectrum != FFT_COMPLEX) && k < filled; k++) {
    complex_vec *x = points + k;
    if (s->norm) x->re *= scale, x->im *= scale;
    if (s->spectrum == FFT_MAGNITUDE) x->re = vec_hypot(x->re, x->im);
    if (s->spectrum == FFT_POWER) x->re = x->re * x->re + x->im * x->im;
  }
  const vec *parts = (const vec *)points;
  int64_t count = s->kind == FFT_R2C ? s->length / 2 + 1 : s->length;
  int64_t row = s->output.row, point = s->output.point;
  if (s->kind == FFT_C2R || s->spectrum != FFT_COMPLEX) {
    int shift = s->kind == FFT_C2R && is_halved(s);
    scatter_rows(to, row, point, parts, plan->places, shift, count, lanes);
  } else if (point == 2 && s->output_imag == 1) {
    scatter_rows(to, row, 1, parts, plan->places, 1, 2 * count, lanes);
  } else {
    scatter_rows(to, row, point, parts, plan->places, 0, count, lanes);
    scatter_rows(to + s->output_imag, row, point, parts + 1, plan->places, 0, count, lanes);
  }
}

INLINE int64_t row_offset(fft_pitches pitches, int64_t outer, int64_t inner, int64_t row) {
  return outer * pitches.outer + inner * pitches.inner + row * pitches.row;
}

// `second` holds the imaginary parts, with the input's strides, or a real input's window.
INLINE void fft_task(const fft *s, const float *input, const float *second, float *output,
                     float *scratch, int64_t previous_task, int64_t task) {
  complex_vec *points = (complex_vec *)(void *)scratch;
  fft_plan *plan = (fft_plan *)(void *)(points + s->room);
  if (previous_task < 0) plan_rows(s, plan, points);
  int64_t blocks = ceil_div(s->rows, LANES), first = task * s->blocks_per_task;
  int64_t stop = min(first + s->blocks_per_task, s->outers * s->inners * blocks);
  ROLLED for (int64_t block = first; block < stop; block++) {
    int64_t outer = block / blocks / s->inners, inner = block / blocks % s->inners;
    int64_t row = block % blocks * LANES, lanes = min(s->rows - row, LANES);
    int64_t from = row_offset(s->input, outer, inner, row);
    if (s->kind == FFT_R2C) {
      load_signal(s, points, input + from, second, lanes);
    } else {
      int64_t count = s->kind == FFT_C2R ? s->length / 2 + 1 : s->length;
      load_points(s, points, input + from, second + from, count, lanes);
    }
    if (s->kind == FFT_C2R) prepare_real_spectrum(s, plan, points);
    transform_points(plan, points);
    if (s->kind == FFT_R2C) finish_real_spectrum(s, plan, points);
    store_results(s, plan, points, output + row_offset(s->output, outer, inner, row), lanes);
  }
}
