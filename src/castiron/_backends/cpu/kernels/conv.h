// Direct convolution, and with a window of one cell, every GEMM.
//
// A panel is the weights of `vectors * LANES` output channels: for each tap and input channel,
// one row of that many floats. Whole vectors are read even where the last panel has fewer channels.
// In low precision, read "word" for "float" and "input channel": see microkernel.h.
#pragma once

#include "microkernel.h"
#include "window.h"

typedef struct {
  microkernel microkernel;
  window window;
  int64_t groups, group_pitch;
  int64_t channels, channel_pitch;  // of one group's input
  int64_t outputs;                  // channels of one group's output
  int64_t weight_group_pitch, weight_panel_pitch, weight_row_pitch;

  int rows, vectors;
  int short_rows;     // a smaller tile for the pixels that whole ones leave, or 0
  bool single_rows;   // whether pixels can be left even after that
  int short_vectors;  // the width of a last panel that is not full, or 0
  bool slides;        // whether every tile can take conv_sliding

  // A task is a block of pixels times a block of panels.
  int64_t block_pixels, block_panels;
  bool panels_outermost;
  bool prefetches_input;  // of the tiles to come, rather than the next block's weights
  int64_t prefetch_count, prefetch_pitch;
  bool prefetches_planes;  // of a stem
} conv;

// An integer's padding is its zero point, and so cannot be left out.
INLINE bool skips_padding(const conv *c) { return !is_integer(c->microkernel); }

// All the tile's pixels lie in one row and read no padding at its ends, so every address is a
// constant apart. Lines in the padding are left out.
INLINE void conv_interior(const conv *c, tile *t, int rows, int vectors, const float *x,
                          position at, const float *panel, prefetcher *ahead) {
  const window *w = &c->window;
  bool row_is_dense = w->x.dilation * w->x.pitch == c->channels * c->channel_pitch;
  int64_t runs = row_is_dense ? 1 : w->x.kernel, depth = w->x.kernel * c->channels / runs;
  x += at.image * w->batch_pitch;
  ROLLED for (int64_t kz = 0; kz < w->z.kernel; kz++) {
    ROLLED for (int64_t ky = 0; ky < w->y.kernel; ky++) {
      if (skips_padding(c) && !(is_inside(&w->z, at.z, kz) && is_inside(&w->y, at.y, ky))) {
        panel += runs * depth * c->weight_row_pitch;
        continue;
      }
      const float *row = x + tap(&w->z, at.z, kz) * w->z.pitch + tap(&w->y, at.y, ky) * w->y.pitch;
      for (int64_t kx = 0; kx < runs; kx++, panel += depth * c->weight_row_pitch) {
        tile_rows a = even_rows(rows, row + tap(&w->x, at.x, kx) * w->x.pitch,
                                w->x.stride * w->x.pitch, c->channel_pitch);
        word_accumulate(c->microkernel, t, rows, vectors, &a, panel, c->weight_row_pitch, depth,
                        ahead);
      }
    }
  }
}

// Each pixel finds its own taps, and reads `zeros` for those in the padding.
INLINE void conv_border(const conv *c, tile *t, int rows, int vectors, const float *x,
                        const float *zeros, int64_t pixel, const float *panel, prefetcher *ahead) {
  const window *w = &c->window;
  int64_t corner[MOST_ROWS], left[MOST_ROWS];
  position at[MOST_ROWS];
  ROLLED for (int m = 0; m < rows; m++) {
    position p = at[m] = locate(w, pixel + m);
    corner[m] = p.image * w->batch_pitch + tap(&w->z, p.z, 0) * w->z.pitch +
                tap(&w->y, p.y, 0) * w->y.pitch + tap(&w->x, p.x, 0) * w->x.pitch;
  }
  ROLLED for (int64_t kz = 0; kz < w->z.kernel; kz++) {
    ROLLED for (int64_t ky = 0; ky < w->y.kernel; ky++) {
      // A line in the padding starts past the end, so that one test serves for all three axes.
      UNROLL for (int m = 0; m < rows; m++) {
        bool inside = is_inside(&w->z, at[m].z, kz) && is_inside(&w->y, at[m].y, ky);
        left[m] = inside ? tap(&w->x, at[m].x, 0) : w->x.input;
      }
      int64_t line = kz * w->z.dilation * w->z.pitch + ky * w->y.dilation * w->y.pitch;
      ROLLED for (int64_t kx = 0; kx < w->x.kernel; kx++) {
        int64_t column = kx * w->x.dilation;
        tile_rows a = {.apart = 0};
        bool any_inside = false;
        UNROLL for (int m = 0; m < rows; m++) {
          bool inside = reads_no_padding(w) || within(left[m] + column, w->x.input);
          any_inside |= inside;
          a.start[m] = inside ? x + (corner[m] + line + column * w->x.pitch) : zeros;
          a.pitch[m] = inside || c->channel_pitch == 1 ? c->channel_pitch : 0;
        }
        if (any_inside || !skips_padding(c)) {
          word_accumulate(c->microkernel, t, rows, vectors, &a, panel, c->weight_row_pitch,
                          c->channels, ahead);
        }
        panel += c->channels * c->weight_row_pitch;
      }
    }
  }
}

// A narrow tile has too few products for its loads. So the weights of a line's taps stay in
// registers, and each input is loaded once for all of them. The tile lies in one row of the image,
// and `zeros` is as long as the inputs under it.
INLINE void conv_sliding(const conv *c, tile *t, int rows, int vectors, const float *x,
                         const float *zeros, position at, const float *panel) {
  const window *w = &c->window;
  int span = (int)((rows - 1) * w->x.stride + w->x.kernel);
  int64_t overhang = tap(&w->x, w->x.output - 1, w->x.kernel) - w->x.input;
  int64_t left = tap(&w->x, at.x, 0), tap_pitch = c->channels * c->weight_row_pitch;
  ROLLED for (int64_t kz = 0; kz < w->z.kernel; kz++) {
    ROLLED for (int64_t ky = 0; ky < w->y.kernel; ky++, panel += w->x.kernel * tap_pitch) {
      bool inside = is_inside(&w->z, at.z, kz) && is_inside(&w->y, at.y, ky);
      if (!inside && skips_padding(c)) continue;
      int64_t start = inside * (at.image * w->batch_pitch + tap(&w->z, at.z, kz) * w->z.pitch +
                                tap(&w->y, at.y, ky) * w->y.pitch + left * w->x.pitch);
      ROLLED for (int64_t k = 0; k < c->channels; k++) {
        const float *weights = panel + k * c->weight_row_pitch;
        const float *line = inside ? x + k * c->channel_pitch : zeros;
        UNROLL for (int i = 0; i < span; i++) {
          bool is_padding =
              (i < w->x.padding || i >= span - overhang) && !within(left + i, w->x.input);
          bits word = splat_word(is_padding ? zeros : line + (start + i * w->x.pitch));
          UNROLL for (int kx = 0; kx < w->x.kernel; kx++) {
            int64_t m = (i - kx) / w->x.stride;
            if (i < kx || (i - kx) % w->x.stride || m >= rows) continue;
            UNROLL for (int n = 0; n < vectors; n++) {
              bits column = word_weights(c->microkernel, weights + kx * tap_pitch, n);
              t->acc[m][n] = word_product(c->microkernel, t->acc[m][n], word, column);
            }
          }
        }
      }
    }
  }
}

// Starts to fetch what the tile below this one will read anew, from an input that lies in planes.
INLINE void prefetch_planes(const conv *c, int rows, const float *x, position at) {
  const window *w = &c->window;
  int64_t place = at.image * w->batch_pitch + tap(&w->z, at.z, w->z.kernel - 1) * w->z.pitch +
                  tap(&w->y, at.y, w->y.kernel - 1) * w->y.pitch + at.x * w->x.stride;
  UNROLL for (int64_t k = 0; k < c->channels; k++) {
    UNROLL for (int64_t line = 1; line <= w->y.stride; line++) {
      UNROLL for (int64_t i = 0; i < rows * w->x.stride; i += FLOATS_IN_LINE) {
        int64_t cell = place + k * c->channel_pitch + line * w->y.pitch + i;
        __builtin_prefetch((const void *)beyond(x, cell), 0, 2);
      }
    }
  }
}

typedef struct {
  const float *x, *weights, *zeros;
  const void *operands;
  int64_t group, first_panel, last_panel;
  prefetcher ahead;
} conv_block;

INLINE void conv_tile(const conv *c, conv_block *b, int rows, bool is_short, int64_t pixel,
                      int64_t panel, epilogue_fn epilogue) {
  const window *w = &c->window;
  int vectors = is_short ? c->short_vectors : c->vectors;
  const float *weights = b->weights + (panel - b->first_panel) * c->weight_panel_pitch;
  bool is_one_row = w->batch == 1 && w->z.output == 1 && w->y.output == 1;
  position at = is_one_row ? (position){.x = pixel} : locate(w, pixel);
  int64_t width = c->vectors * LANES, filled = is_short ? c->outputs % width : width;
  prefetch_for(epilogue, b->operands, rows, b->group, pixel, panel * width, vectors);
  if (c->prefetches_planes && panel == 0) prefetch_planes(c, rows, b->x, at);
  tile t;
  tile_clear(&t, rows, vectors);
  bool has_all_lines = is_interior(&w->z, at.z, at.z) && is_interior(&w->y, at.y, at.y);
  if (c->slides) {
    conv_sliding(c, &t, rows, vectors, b->x, b->zeros, at, weights);
  } else if ((is_one_row || at.x + rows <= w->x.output) && (has_all_lines || skips_padding(c)) &&
             is_interior(&w->x, at.x, at.x + rows - 1)) {
    conv_interior(c, &t, rows, vectors, b->x, at, weights, &b->ahead);
  } else {
    conv_border(c, &t, rows, vectors, b->x, b->zeros, pixel, weights, &b->ahead);
  }
  if (sums_in_squares(c->microkernel)) mmla_finish(&t, rows, vectors);

  UNROLL for (int n = 0; n < vectors; n++) {
    if (n * LANES >= filled) continue;
    vec sums[MOST_ROWS];
    UNROLL for (int m = 0; m < rows; m++) {
      sums[m] = accumulated_floats(c->microkernel, t.acc[m][n]);
    }
    epilogue(b->operands, sums, rows, b->group, pixel, panel * width + n * LANES,
             min(filled - n * LANES, LANES));
  }
}

INLINE void conv_rows(const conv *c, conv_block *b, int rows, int64_t pixel, epilogue_fn epilogue) {
  int64_t full = c->outputs / (c->vectors * LANES);
  if (full) {
    ROLLED for (int64_t panel = b->first_panel; panel < min(b->last_panel, full); panel++) {
      conv_tile(c, b, rows, false, pixel, panel, epilogue);
    }
  }
  if (c->short_vectors && b->last_panel > full) conv_tile(c, b, rows, true, pixel, full, epilogue);
}

// Computes pixels `pixel` up to `end` for the block's panels.
INLINE void conv_pixels(const conv *c, conv_block *b, int64_t pixel, int64_t end,
                        epilogue_fn epilogue) {
  ROLLED for (; pixel + c->rows <= end; pixel += c->rows)
    conv_rows(c, b, c->rows, pixel, epilogue);
  if (c->short_rows) {
    ROLLED for (; pixel + c->short_rows <= end; pixel += c->short_rows) {
      conv_rows(c, b, c->short_rows, pixel, epilogue);
    }
  }
  if (c->single_rows) {
    ROLLED for (; pixel < end; pixel++)
      conv_rows(c, b, 1, pixel, epilogue);
  }
}

typedef struct {
  int64_t group, first_panel, last_panel, pixel;
} conv_place;

INLINE conv_place conv_place_of(const conv *c, int64_t task) {
  int64_t pixels = pixel_count(&c->window), panels = ceil_div(c->outputs, c->vectors * LANES);
  int64_t pixel_blocks = ceil_div(pixels, c->block_pixels);
  int64_t panel_blocks = ceil_div(panels, c->block_panels);
  int64_t pixel_block = (c->panels_outermost ? task : task / panel_blocks) % pixel_blocks;
  int64_t panel_block = (c->panels_outermost ? task / pixel_blocks : task) % panel_blocks;
  return (conv_place){.group = c->groups == 1 ? 0 : task / (pixel_blocks * panel_blocks),
                      .first_panel = panel_block * c->block_panels,
                      .last_panel = min((panel_block + 1) * c->block_panels, panels),
                      .pixel = pixel_block * c->block_pixels};
}

// Where in a group's weights a task starts to prefetch: the next block's, or if the tasks of one
// block follow each other, its own part of those.
INLINE int64_t conv_next_weights(const conv *c, conv_place at) {
  int64_t block = c->panels_outermost ? c->block_panels * c->weight_panel_pitch : 0;
  return at.last_panel * c->weight_panel_pitch + block * at.pixel / pixel_count(&c->window);
}

// `panels` are the block's own, and `next_panels` is where the next block's come from.
INLINE void conv_block_task(const conv *c, conv_place at, const float *x, const float *panels,
                            uintptr_t next_panels, const void *zeros, epilogue_fn epilogue,
                            const void *operands) {
  conv_block b = {.x = x + at.group * c->group_pitch,
                  .weights = panels,
                  .zeros = zeros,
                  .operands = operands,
                  .group = at.group,
                  .first_panel = at.first_panel,
                  .last_panel = at.last_panel};
  uintptr_t next_pixels = beyond(b.x, (at.pixel + 3 * c->rows) * c->window.x.pitch);
  b.ahead = (prefetcher){c->prefetches_input ? next_pixels : next_panels, c->prefetch_count,
                         c->prefetch_pitch};
  int64_t end = min(at.pixel + c->block_pixels, pixel_count(&c->window));
  conv_pixels(c, &b, at.pixel, end, epilogue);
}

// `zeros` holds one group's input channels, each at its zero point.
INLINE void conv_task(const conv *c, const void *x, const void *weights, const void *zeros,
                      int64_t task, epilogue_fn epilogue, const void *operands) {
  conv_place at = conv_place_of(c, task);
  const float *all = (const float *)weights + at.group * c->weight_group_pitch;
  conv_block_task(c, at, x, all + at.first_panel * c->weight_panel_pitch,
                  beyond(all, conv_next_weights(c, at)), zeros, epilogue, operands);
}
