// Where the patches of winograd.h lie in a layer's input and output, and in scratch.
#pragma once

#include "tile.h"
#include "window.h"

typedef struct {
  window window;
  int64_t channels, outputs;  // of one group
  int64_t bundles, groups;    // a bundle is this many groups, whose inputs are transformed together
  int points;                 // along each axis that has more than one tap
  int slices;  // of outputs, that a task makes together: 2 for winograd_depth.h, or 1

  // As for a direct convolution, with patches as rows.
  int rows, vectors, short_rows, short_vectors;
  bool single_rows;

  // A task is a block of patches, at one depth, times a block of one bundle's panels.
  int64_t block_patches, block_panels;
  int64_t slice_pitch, patch_pitch, point_pitch;  // in the ring
  int64_t products_offset, products_pitch;        // in scratch, and from patch to patch
  bool transforms_filters;                        // whether each call transforms the weights
  bool in_registers;  // if so, whether each tile does, rather than into scratch
  int64_t prefetch_count, prefetch_pitch;
  bool prefetches_input, prefetches_output;  // where they far exceed L2

  // For winograd_fallback.h.
  int64_t joined;          // the model's groups in each of these, with zeros between them
  int64_t swamped_lanes;   // a pixel falls back if this many are small,
  bool has_lone_lanes;     // or, with this, if one lane alone is swamped
  bool is_unpadded;        // along height and width
  int64_t recovery_terms;  // for each tap
} winograd;

// `zeros` holds a bundle's channels. `recovery` is [depth tap][tap][term] pairs of a factor
// and a row of a panel, as [point][depth]: their weights add up to the tap.
typedef struct {
  const float *x, *weights, *zeros, *recovery;
} winograd_sources;

INLINE int points_along(const winograd *c, const axis *a) { return a->kernel == 1 ? 1 : c->points; }

INLINE int64_t points_in_patch(const winograd *c) {
  return points_along(c, &c->window.y) * points_along(c, &c->window.x);
}

// The slices of input that a task reads. Each has weights of its own.
INLINE int64_t ring_depth(const winograd *c) { return c->window.z.kernel + c->slices - 1; }

INLINE float *ring_slice(const winograd *c, float *ring, int64_t z) {
  return ring + (uint64_t)z % (uint64_t)ring_depth(c) * (uint64_t)c->slice_pitch;
}

typedef struct {
  float *ring, *products, *spare;
  const float *panel;
  int64_t z, first_patch, patches, first_channel;
  prefetcher ahead;
  float scale;  // what the weights still lack, if they were just transformed
} winograd_block;

// A patch's outputs along an axis.
INLINE int side(const winograd *c, const axis *a) {
  return (int)((points_along(c, a) - a->kernel) / a->stride + 1);
}

INLINE int64_t patches_along(const winograd *c, const axis *a) {
  return ceil_div(a->output, side(c, a) * a->dilation) * a->dilation;
}

INLINE int64_t patch_start(const winograd *c, const axis *a, int64_t patch) {
  return patch + quotient(patch, a->dilation) * a->dilation * (side(c, a) - 1);
}

INLINE position locate_patch(const winograd *c, int64_t patch, int64_t z) {
  const window *w = &c->window;
  int64_t across = patches_along(c, &w->x), down = patches_along(c, &w->y);
  int64_t row = quotient(patch, across), image = w->batch == 1 ? 0 : quotient(row, down);
  return (position){image, z, patch_start(c, &w->y, row - image * down),
                    patch_start(c, &w->x, patch - row * across)};
}

// Whether the i-th output of a patch that starts at `first` exists. Most need no test.
INLINE bool is_output(const winograd *c, const axis *a, int64_t first, int64_t i) {
  int64_t spare = a->output % (side(c, a) * a->dilation);
  return spare == 0 || (i + 1) * a->dilation <= spare || first + i * a->dilation < a->output;
}

INLINE int64_t cell_offset(const window *w, int64_t i, int64_t j) {
  return i * w->y.dilation * w->y.pitch + j * w->x.dilation * w->x.pitch;
}

INLINE int64_t first_output(const window *w, position at) {
  return ((at.image * w->z.output + at.z) * w->y.output + at.y) * w->x.output + at.x;
}

// Starts to pull the same cell of the next patch into L1, unless this patch reads it too. Narrow
// vectors would ask for each line many times.
INLINE void prefetch_beside(const winograd *c, const float *cell, int column) {
  const axis *x = &c->window.x;
  int64_t step = side(c, x) * x->stride;
  if (LANES < 8 || x->dilation > 1 || column + step < points_along(c, x)) return;
  __builtin_prefetch((const void *)beyond(cell, step * x->pitch), 0, 3);
}

// A tensor that exceeds L2 is fetched a little at a time, while products keep the core busy.
typedef struct {
  int64_t index, count;
} part;

INLINE int64_t part_start(part p, int64_t all) { return quotient(p.index * all, p.count); }
INLINE int64_t part_end(part p, int64_t all) { return quotient((p.index + 1) * all, p.count); }

// Starts to fetch the inputs that are new to the block after the one at `first` and `z`. In a new
// slice, so are the rows that it shares with the block above.
INLINE void prefetch_inputs(const winograd *c, const float *x, int64_t first, int64_t z, part p) {
  const window *w = &c->window;
  int64_t down = points_along(c, &w->y), columns = side(c, &w->x) * w->x.stride;
  int64_t rows = w->z.output > 1 ? down : side(c, &w->y) * w->y.stride;
  int64_t all = c->block_patches * rows;
  bool goes_deeper = z + c->slices < w->z.output;
  first += goes_deeper ? 0 : c->block_patches;
  int64_t slices = w->z.output > 1 ? min(w->z.stride * c->slices, w->z.kernel) : 1;
  z = goes_deeper ? tap(&w->z, z + c->slices, ring_depth(c) - slices) : 0;
  ROLLED for (int64_t i = part_start(p, all); i < part_end(p, all); i++) {
    int64_t patch = quotient(i, rows);
    position at = locate_patch(c, first + patch, z);
    int64_t y = tap(&w->y, at.y, down - rows + i - patch * rows);
    int64_t place = at.image * w->batch_pitch + z * w->z.pitch + y * w->y.pitch +
                    tap(&w->x, at.x, w->x.kernel - w->x.stride) * w->x.pitch;
    ROLLED for (int64_t slice = 0; slice < slices; slice++, place += w->z.pitch) {
      ROLLED for (int64_t channel = 0; channel < c->channels; channel += FLOATS_IN_LINE) {
        UNROLL for (int64_t j = 0; j < columns; j++) {
          int64_t cell = place + j * w->x.dilation * w->x.pitch + channel;
          __builtin_prefetch((const void *)beyond(x, cell), 0, 2);
        }
      }
    }
  }
}

// The same for what the epilogue will touch, for one panel of this block.
INLINE void prefetch_outputs(const winograd *c, int64_t first, int64_t z, int64_t panel, part p,
                             epilogue_fn epilogue, const void *operands) {
  const window *w = &c->window;
  int64_t rows = side(c, &w->y), all = c->block_patches * rows;
  ROLLED for (int64_t i = part_start(p, all); i < part_end(p, all); i++) {
    position at = locate_patch(c, first + quotient(i, rows), z);
    at.y += i - quotient(i, rows) * rows;
    UNROLL for (int slice = 0; slice < c->slices; slice++, at.z++) {
      prefetch_for(epilogue, operands, side(c, &w->x), 0, first_output(w, at),
                   panel * c->vectors * LANES, c->vectors);
    }
  }
}
