// Convolution with one filter for each channel. The input's channels are contiguous, and the
// weights are [channels / LANES][line][member][tap][LANES], filled up with zeros.
// A filter may read a small group of channels. Each member in turn is then copied to all the lanes
// of its group, so that no lane is idle however narrow the groups are.
// Integers are multiplied as floats, which is exact while a sum stays below 2^24.
// With a dot product of bytes, four lines of the window go together: a word of the weights holds a
// column of their taps, and a word of the inputs is put together from a byte of each line.
#pragma once

#include "dots.h"
#include "small_types.h"
#include "window.h"

enum { MOST_COLUMNS = 16, MOST_UNROLLED_TAPS = 9 };

typedef struct {
  window window;
  int64_t channels;
  int members;      // of a group; it divides LANES
  int input_bytes;  // 4 for float, 2 for int16 and 1 for uint8; pitches count those
  int zero_point;
  bool by_dots;
  int columns;           // outputs along a row that share their loads
  bool padding_at_ends;  // whether only a row's first and last strip can read padding

  // A task is a block of output rows times a block of channels.
  int64_t block_rows, block_channels;
  bool prefetches_input, prefetches_output;  // where they exceed L2
  int64_t ring_rows;                         // if not 0, the input is a ring of this many rows
} depthwise;

// One output row, and the input lines under its window that are not padding. By dots, it has them
// all, and `kept` has a byte for each, which is zero for padding and so cancels its taps.
typedef struct {
  const char *const *lines;
  const float *const *taps;
  const uint8_t *kept;
  int64_t line_count;
  const void *operands;
  int64_t first_pixel, first_channel, last_channel;
} depthwise_row;

// One line, or by dots up to four, at one vector of channels.
typedef struct {
  const char *const *starts;
  int count;
  int64_t channel, lanes;
  const float *taps;
  bits kept;
  int member;
} depthwise_lines;

INLINE depthwise_lines depthwise_lines_from(const depthwise *d, const depthwise_row *r,
                                            int64_t first, int count, int64_t channel,
                                            int64_t lanes) {
  const window *w = &d->window;
  int64_t lines = ceil_div(w->z.kernel * w->y.kernel, d->by_dots ? 4 : 1);
  const float *taps = r->taps[first] + channel * lines * d->members * w->x.kernel;
  bits kept = d->by_dots ? splat_word(r->kept + first) : ~(bits){0};
  return (depthwise_lines){r->lines + first, count, channel, lanes, taps, kept, 0};
}

INLINE bits zero_points(const depthwise *d) {
  return ((bits){0} + 0x01010101) * (uint32_t)d->zero_point;
}

INLINE vec depthwise_input(const depthwise *d, const depthwise_lines *l, int64_t place) {
  int64_t offset = (place * d->window.x.pitch + l->channel) * d->input_bytes;
  const void *from = l->starts[0] + offset;
  if (d->by_dots) {
    bits words = __builtin_convertvector(read_uint8(from, 1, l->lanes), bits);
    UNROLL for (int i = 1; i < l->count; i++) {
      words = with_byte(words, i, read_uint8((const uint8_t *)l->starts[i] + offset, 1, l->lanes));
    }
    return (vec)words;
  }
  if (d->members == LANES) return splat(((const float *)from)[l->member]);
  if (d->input_bytes == 4) return spread(load_lanes(from, l->lanes), d->members, l->member);
  vec whole = d->input_bytes == 2 ? load_int16(from, 1, l->lanes) : load_uint8(from, 1, l->lanes);
  return whole - (float)d->zero_point;
}

INLINE vec depthwise_product(const depthwise *d, const depthwise_lines *l, vec sums, vec input,
                             int64_t kx) {
  const float *taps = l->taps + kx * LANES;
  if (d->by_dots) return (vec)dot_bytes((bits)sums, (bits)input, load_words(taps) & l->kept);
  return sums + input * load(taps);
}

// Each input is loaded once, and meets every tap that needs it while the taps sit in registers.
INLINE void depthwise_line(const depthwise *d, vec sums[], const depthwise_lines *l, int64_t column,
                           bool checked) {
  const axis *x = &d->window.x;
  int span = (int)((d->columns - 1) * x->stride + (x->kernel - 1) * x->dilation + 1);
  UNROLL for (int i = 0; i < span; i++) {
    int64_t place = tap(x, column, 0) + i;
    bool is_padding = checked && !within(place, x->input);
    if (is_padding && !(d->by_dots && d->zero_point)) continue;
    vec input = is_padding ? (vec)zero_points(d) : depthwise_input(d, l, place);
    UNROLL for (int64_t kx = x->kernel - 1; kx >= 0; kx--) {
      int64_t offset = i - kx * x->dilation, out = offset / x->stride;
      if (offset >= 0 && offset % x->stride == 0 && out < d->columns) {
        sums[out] = depthwise_product(d, l, sums[out], input, kx);
      }
    }
  }
}

// For taps too far apart to share inputs, or too many to unroll.
INLINE void depthwise_line_by_taps(const depthwise *d, vec sums[], const depthwise_lines *l,
                                   int64_t column, bool checked) {
  const axis *x = &d->window.x;
  ROLLED for (int64_t kx = 0; kx < x->kernel; kx++) {
    UNROLL for (int out = 0; out < d->columns; out++) {
      int64_t place = tap(x, column + out, kx);
      bool is_padding = checked && !within(place, x->input);
      if (is_padding && !(d->by_dots && d->zero_point)) continue;
      vec input = is_padding ? (vec)zero_points(d) : depthwise_input(d, l, place);
      sums[out] = depthwise_product(d, l, sums[out], input, kx);
    }
  }
}

INLINE void depthwise_add(const depthwise *d, vec sums[], depthwise_lines l, int64_t column,
                          bool checked) {
  const axis *x = &d->window.x;
  ROLLED for (; l.member < d->members; l.member++, l.taps += x->kernel * LANES) {
    if (x->dilation * x->stride <= 4 && x->stride <= 2 && x->kernel <= MOST_UNROLLED_TAPS) {
      depthwise_line(d, sums, &l, column, checked);
    } else {
      depthwise_line_by_taps(d, sums, &l, column, checked);
    }
  }
}

// Dots take the inputs as they are, so the sums start from minus the zero point's share.
INLINE vec depthwise_start(const depthwise *d, const depthwise_row *r, int64_t channel) {
  vec share = splat(0);
  for (int64_t i = 0; d->by_dots && d->zero_point && i < r->line_count; i += 4) {
    depthwise_lines l = depthwise_lines_from(d, r, i, 4, channel, LANES);
    for (int64_t kx = 0; kx < d->window.x.kernel; kx++) {
      share = depthwise_product(d, &l, share, (vec)zero_points(d), kx);
    }
  }
  return (vec)(-(bits)share);
}

INLINE void depthwise_vector(const depthwise *d, const depthwise_row *r, int64_t column,
                             bool checked, int64_t channel, int64_t lanes, epilogue_fn epilogue) {
  const window *w = &d->window;
  vec sums[MOST_COLUMNS], start = depthwise_start(d, r, channel);
  UNROLL for (int out = 0; out < d->columns; out++) { sums[out] = start; }
  int together = d->by_dots ? 4 : 1, spare = (int)(w->z.kernel * w->y.kernel % together);
  int64_t whole = r->line_count - spare;
  ROLLED for (int64_t i = 0; i < whole; i += together) {
    depthwise_add(d, sums, depthwise_lines_from(d, r, i, together, channel, lanes), column,
                  checked);
  }
  if (spare) {
    depthwise_add(d, sums, depthwise_lines_from(d, r, whole, spare, channel, lanes), column,
                  checked);
  }
  UNROLL for (int out = 0; out < d->columns; out++) {
    if (d->by_dots) sums[out] = __builtin_convertvector((mask)sums[out], vec);
  }
  if (!checked || w->x.output % d->columns == 0) {
    epilogue(r->operands, sums, d->columns, 0, r->first_pixel + column, channel, lanes);
    return;
  }
  UNROLL for (int out = 0; out < d->columns; out++) {
    if (column + out >= w->x.output) continue;
    epilogue(r->operands, &sums[out], 1, 0, r->first_pixel + column + out, channel, lanes);
  }
}

// Starts to fetch what the strip below this one will read anew.
INLINE void prefetch_below(const depthwise *d, const depthwise_row *r, int64_t column,
                           int64_t channel) {
  const axis *x = &d->window.x, *y = &d->window.y;
  uintptr_t last = (uintptr_t)r->lines[r->line_count - 1];
  for (int64_t line = 1; line <= y->stride; line++) {
    UNROLL for (int i = 0; i < d->columns * x->stride; i++) {
      int64_t place = line * y->pitch + (column * x->stride + i) * x->pitch + channel;
      __builtin_prefetch((const void *)(last + (uintptr_t)(place * d->input_bytes)), 0, 2);
    }
  }
}

INLINE void depthwise_strip(const depthwise *d, const depthwise_row *r, int64_t column,
                            bool checked, epilogue_fn epilogue) {
  int64_t channel = r->first_channel, spare = d->channels % LANES;
  ROLLED for (; channel + LANES <= r->last_channel; channel += LANES) {
    if (d->prefetches_input && !d->ring_rows && r->line_count &&
        channel * d->input_bytes % 64 == 0) {
      prefetch_below(d, r, column, channel);
    }
    if (d->prefetches_output && channel % FLOATS_IN_LINE == 0) {
      prefetch_for(epilogue, r->operands, d->columns, 0, r->first_pixel + column + d->columns,
                   channel, 1);
    }
    depthwise_vector(d, r, column, checked, channel, LANES, epilogue);
  }
  if (spare && channel < r->last_channel) {
    depthwise_vector(d, r, column, checked, channel, spare, epilogue);
  }
}

// With a static width, the checks in the first and last strip fold away.
INLINE void depthwise_whole_row(const depthwise *d, const depthwise_row *r, epilogue_fn epilogue) {
  const axis *x = &d->window.x;
  int64_t last = (x->output - 1) / d->columns * d->columns;
  if (last > 0) depthwise_strip(d, r, 0, true, epilogue);
  ROLLED for (int64_t column = d->columns; column < last; column += d->columns) {
    if (d->padding_at_ends || is_interior(x, column, column + d->columns - 1)) {
      depthwise_strip(d, r, column, false, epilogue);
    } else {
      depthwise_strip(d, r, column, true, epilogue);
    }
  }
  depthwise_strip(d, r, last, true, epilogue);
}

INLINE int64_t depthwise_find_lines(const depthwise *d, const char *x, const float *weights,
                                    position at, const char **lines, const float **taps,
                                    uint8_t *kept) {
  const window *w = &d->window;
  int64_t count = 0;
  ROLLED for (int64_t kz = 0; kz < w->z.kernel; kz++) {
    ROLLED for (int64_t ky = 0; ky < w->y.kernel; ky++) {
      bool inside = is_inside(&w->z, at.z, kz) && is_inside(&w->y, at.y, ky);
      if (!inside && !d->by_dots) continue;
      int64_t y = tap(&w->y, at.y, ky);
      int64_t line = d->ring_rows ? (at.image * w->y.input + y) % d->ring_rows * w->y.pitch
                                  : at.image * w->batch_pitch + tap(&w->z, at.z, kz) * w->z.pitch +
                                        y * w->y.pitch;
      lines[count] = x + inside * line * d->input_bytes;
      if (d->by_dots) kept[count] = inside ? 0xff : 0;
      int64_t place = (kz * w->y.kernel + ky) / (d->by_dots ? 4 : 1);
      taps[count++] = weights + place * d->members * w->x.kernel * LANES;
    }
  }
  return d->by_dots ? w->z.kernel * w->y.kernel : count;
}

INLINE void depthwise_task(const depthwise *d, const void *x, const void *weights, int64_t task,
                           epilogue_fn epilogue, const void *operands) {
  const window *w = &d->window;
  int64_t channel_blocks = ceil_div(d->channels, d->block_channels);
  int64_t row = task / channel_blocks * d->block_rows;
  int64_t end = min(row + d->block_rows, w->batch * w->z.output * w->y.output);
  int64_t channel = task % channel_blocks * d->block_channels;
  const char *lines[MOST_DEPTHWISE_LINES];
  const float *taps[MOST_DEPTHWISE_LINES];
  _Alignas(4) uint8_t kept[MOST_DEPTHWISE_LINES] = {0};
  ROLLED for (; row < end; row++) {
    int64_t pixel = row * w->x.output;
    int64_t count = depthwise_find_lines(d, x, weights, locate(w, pixel), lines, taps, kept);
    depthwise_row r = {lines,    taps,  kept,    count,
                       operands, pixel, channel, min(channel + d->block_channels, d->channels)};
    depthwise_whole_row(d, &r, epilogue);
  }
}
