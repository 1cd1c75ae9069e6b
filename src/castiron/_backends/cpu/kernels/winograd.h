// Convolution by Winograd's minimal filtering over height and width. A patch is a rectangle of
// outputs. Depth taps are more terms of the same products, so in 3-D each input
// slice is transformed once, and kept in a ring while the slices beside it need it. Three
// depth taps may have a transform of their own, in winograd_depth.h.
//
// Under dilation, a patch's outputs lie that far apart, and neighbouring patches interleave.
//
// The input's channels are contiguous. The weights are [group][panel][point][depth tap][channel]
// rows of `vectors * LANES` floats. See winograd_filters.h for another way to store them.
//
// Scratch holds the ring, with a slice for each depth tap; one panel's products,
// [patch][point][vectors * LANES], which may replace the ring; and what has just been transformed:
// the weights of one row of points, or a tile's inputs along the depth.
#pragma once

#include "tile.h"
#include "winograd_depth.h"
#include "winograd_fallback.h"
#include "winograd_filters.h"
#include "winograd_patches.h"
#include "winograd_transforms.h"

// Transforms one phase along each axis, for one vector of channels. A patch at the border comes as
// `cells`, a pointer to each of its inputs; any other as its `corner`.
INLINE void transform_input_phases(const winograd *c, const float *corner,
                                   const float *const *cells, float *to, int64_t channel,
                                   int64_t lanes, input_phase down, input_phase across) {
  const window *w = &c->window;
  int width = points_along(c, &w->x);
  vec half[MOST_POINTS][MOST_POINTS], d[MOST_POINTS], v[MOST_POINTS];
  UNROLL for (int i = 0; i < down.count; i++) {
    UNROLL for (int j = 0; j < across.count; j++) {
      int y = down.first_cell + i * down.step, x = across.first_cell + j * across.step;
      const float *cell = cells ? cells[y * width + x] : corner + cell_offset(w, y, x);
      d[j] = load_lanes(cell + channel, lanes);
      if (!cells) prefetch_beside(c, cell + channel, x);
    }
    input_transform(across.count, half[i], d);
  }
  UNROLL for (int j = 0; j < across.count; j++) {
    UNROLL for (int i = 0; i < down.count; i++) { d[i] = half[i][j]; }
    input_transform(down.count, v, d);
    UNROLL for (int i = 0; i < down.count; i++) {
      int point = (down.first_point + i) * width + across.first_point + j;
      store(to + point * c->point_pitch + channel, v[i]);
    }
  }
}

INLINE void transform_input_vector(const winograd *c, const float *corner,
                                   const float *const *cells, float *to, int64_t channel,
                                   int64_t lanes) {
  int down = points_along(c, &c->window.y), across = points_along(c, &c->window.x);
  UNROLL for (int i = 0; i < phase_count(down); i++) {
    UNROLL for (int j = 0; j < phase_count(across); j++) {
      transform_input_phases(c, corner, cells, to, channel, lanes, phase_of(down, i),
                             phase_of(across, j));
    }
  }
}

INLINE void transform_input_channels(const winograd *c, const float *corner,
                                     const float *const *cells, float *to) {
  int64_t spare = c->groups * c->channels % LANES, whole = c->groups * c->channels - spare;
  ROLLED for (int64_t channel = 0; channel < whole; channel += LANES) {
    transform_input_vector(c, corner, cells, to, channel, LANES);
  }
  if (spare) transform_input_vector(c, corner, cells, to, whole, spare);
}

INLINE void transform_input_patch(const winograd *c, const float *x, const float *zeros,
                                  position at, float *to) {
  const window *w = &c->window;
  int down = points_along(c, &w->y), across = points_along(c, &w->x);
  int64_t top = tap(&w->y, at.y, 0), left = tap(&w->x, at.x, 0);
  int64_t corner =
      at.image * w->batch_pitch + at.z * w->z.pitch + top * w->y.pitch + left * w->x.pitch;
  if (top >= 0 && left >= 0 && tap(&w->y, at.y, down - 1) < w->y.input &&
      tap(&w->x, at.x, across - 1) < w->x.input) {
    return transform_input_channels(c, x + corner, 0, to);
  }
  const float *cells[MOST_POINTS * MOST_POINTS];
  ROLLED for (int i = 0; i < down; i++) {
    UNROLL for (int j = 0; j < across; j++) {
      bool inside =
          within(tap(&w->y, at.y, i), w->y.input) && within(tap(&w->x, at.x, j), w->x.input);
      // Without padding no output reads the outside, so it may continue a flat patch.
      const float *outside = c->is_unpadded && i + j > 0 ? cells[0] : zeros;
      cells[i * across + j] = inside ? x + (corner + cell_offset(w, i, j)) : outside;
    }
  }
  transform_input_channels(c, 0, cells, to);
}

// The points along an axis that have weights of their own.
INLINE int64_t stored_along(const winograd *c, const axis *a) {
  return weights_of_point(c->points, points_along(c, a) - 1) + 1;
}

// The rows of weights that a panel has for each depth tap and channel.
INLINE int64_t stored_rows(const winograd *c) {
  const window *w = &c->window;
  return c->transforms_filters ? w->y.kernel * w->x.kernel
                               : stored_along(c, &w->y) * stored_along(c, &w->x);
}

INLINE void winograd_tile(const winograd *c, winograd_block *b, int rows, int vectors,
                          const float *weights, int64_t point, int64_t patch) {
  if (c->slices == 2) return multiply_slice_pair(c, b, rows, vectors, weights, point, patch);
  const axis *depth = &c->window.z;
  int64_t width = c->vectors * LANES, place = point * c->point_pitch + patch * c->patch_pitch;
  tile t;
  tile_clear(&t, rows, vectors);
  ROLLED for (int64_t kz = 0; kz < depth->kernel; kz++, weights += c->channels * width) {
    if (!is_inside(depth, b->z, kz)) continue;
    const float *slice = ring_slice(c, b->ring, tap(depth, b->z, kz)) + b->first_channel;
    tile_rows a = even_rows(rows, slice + place, c->patch_pitch, 1);
    tile_accumulate(&t, rows, vectors, &a, weights, width, c->channels, &b->ahead);
  }
  UNROLL for (int m = 0; m < rows; m++) {
    float *to = b->products + (patch + m) * c->products_pitch + point * width;
    UNROLL for (int n = 0; n < vectors; n++, to += LANES) {
      store(to, c->transforms_filters ? t.acc[m][n] * b->scale : t.acc[m][n]);
    }
  }
}

// Takes patches from `patch` on in tiles of `rows`, if that is a size to use. Returns the next.
INLINE int64_t winograd_tiles(const winograd *c, winograd_block *b, bool is_used, int rows,
                              int vectors, const float *weights, int64_t point, int64_t patch) {
  if (!is_used) return patch;
  ROLLED for (; patch + rows <= b->patches; patch += rows) {
    winograd_tile(c, b, rows, vectors, weights, point, patch);
  }
  return patch;
}

INLINE void multiply_point(const winograd *c, winograd_block *b, int vectors, const float *weights,
                           int64_t point) {
  int64_t patch = winograd_tiles(c, b, true, c->rows, vectors, weights, point, 0);
  // Patches are few, so a dynamic count needs a tile for each remainder.
  bool any = c->single_rows;
  patch = winograd_tiles(c, b, any && c->rows > 5, 5, vectors, weights, point, patch);
  patch = winograd_tiles(c, b, any && c->rows > 4, 4, vectors, weights, point, patch);
  patch = winograd_tiles(c, b, any && c->rows > 3, 3, vectors, weights, point, patch);
  patch = winograd_tiles(c, b, c->short_rows > 0, c->short_rows, vectors, weights, point, patch);
  winograd_tiles(c, b, any, 1, vectors, weights, point, patch);
}

// Of one group.
INLINE int64_t panels_in_group(const winograd *c) {
  return ceil_div(c->outputs, c->vectors * LANES);
}

INLINE void winograd_multiply(const winograd *c, winograd_block *b, int vectors, const float *x,
                              int64_t panel, epilogue_fn epilogue, const void *operands) {
  int across = points_along(c, &c->window.x);
  int64_t stored_across = stored_along(c, &c->window.x);
  ROLLED for (int64_t i = 0; i < points_along(c, &c->window.y); i++) {
    const float *row = b->panel + weights_of_point(c->points, i) * stored_across * weight_pitch(c);
    if (c->transforms_filters) {
      row = b->spare;
      if (is_end_row(c, i)) {
        transform_filter_row(c, b->panel, b->spare, i, true);
      } else {
        transform_filter_row(c, b->panel, b->spare, i, false);
      }
    }
    ROLLED for (int64_t j = 0; j < across; j++) {
      const float *weights = row + weights_of_point(c->points, j) * weight_pitch(c);
      if (c->transforms_filters) {  // they are fetched a whole panel ahead
        b->scale = missing_scale(c, i, j);
      } else {  // points may share weights, so each starts anew
        b->ahead.next = beyond(weights, max(weight_pitch(c), 2048));
      }
      part own = {i * across + j, points_in_patch(c)};
      part of_all = {panel * own.count + own.index, panels_in_group(c) * own.count};
      if (c->prefetches_input) prefetch_inputs(c, x, b->first_patch, b->z, of_all);
      if (c->prefetches_output)
        prefetch_outputs(c, b->first_patch, b->z, panel, own, epilogue, operands);
      multiply_point(c, b, vectors, weights, i * across + j);
    }
  }
}

// Sets a patch's outputs, [down][across].
INLINE void transform_outputs(const winograd *c, const float *products, vec y[]) {
  const window *w = &c->window;
  int down = points_along(c, &w->y), across = points_along(c, &w->x);
  vec half[MOST_OUTPUTS][MOST_POINTS], m[MOST_POINTS], column[MOST_OUTPUTS];
  UNROLL for (int j = 0; j < across; j++) {
    UNROLL for (int i = 0; i < down; i++) {
      m[i] = load(products + (i * across + j) * c->vectors * LANES);
    }
    output_transform(down, side(c, &w->y), column, m);
    UNROLL for (int i = 0; i < side(c, &w->y); i++) { half[i][j] = column[i]; }
  }
  UNROLL for (int i = 0; i < side(c, &w->y); i++) {
    output_transform(across, side(c, &w->x), y + i * side(c, &w->x), half[i]);
  }
}

INLINE void store_output_vector(const winograd *c, winograd_sources from, const float *products,
                                position at, int64_t group, int64_t channel, int64_t lanes,
                                epilogue_fn epilogue, const void *operands) {
  const window *w = &c->window;
  int down = side(c, &w->y), across = side(c, &w->x);
  vec y[MOST_PIXELS];
  transform_outputs(c, products, y);
  check_patch(c, from, products, at, y);
  int64_t pixel = first_output(w, at);
  ROLLED for (int64_t i = 0; i < down && is_output(c, &w->y, at.y, i); i++) {
    if (w->x.dilation == 1 && w->x.output % across == 0) {
      epilogue(operands, y + i * across, across, group, pixel, channel, lanes);
    } else {
      UNROLL for (int j = 0; j < across; j++) {
        if (!is_output(c, &w->x, at.x, j)) continue;
        epilogue(operands, y + i * across + j, 1, group, pixel + j * w->x.dilation, channel, lanes);
      }
    }
    pixel += w->y.dilation * w->x.output;
  }
}

INLINE void store_output_patch(const winograd *c, winograd_sources from, const float *products,
                               position at, int64_t group, int64_t channel, epilogue_fn epilogue,
                               const void *operands) {
  int64_t spare = c->outputs % LANES, end = min(channel + c->vectors * LANES, c->outputs);
  ROLLED for (; channel + LANES <= end; channel += LANES, products += LANES) {
    store_output_vector(c, from, products, at, group, channel, LANES, epilogue, operands);
    from.weights += LANES;
  }
  if (spare && channel < end)
    store_output_vector(c, from, products, at, group, channel, spare, epilogue, operands);
}

// What the `previous` task left in the ring is used again.
INLINE void winograd_task(const winograd *c, const float *x, const float *weights,
                          const float *zeros, const float *recovery, float *scratch,
                          int64_t previous, int64_t task, epilogue_fn epilogue,
                          const void *operands) {
  const window *w = &c->window;
  int64_t width = c->vectors * LANES, group_panels = panels_in_group(c);
  int64_t panels = c->groups * group_panels, panel_blocks = ceil_div(panels, c->block_panels);
  int64_t depths = ceil_div(w->z.output, c->slices), per_block = panel_blocks * depths;
  int64_t patches = w->batch * patches_along(c, &w->y) * patches_along(c, &w->x);
  int64_t first = task / per_block / c->bundles * c->block_patches;
  int64_t first_group = task / per_block % c->bundles * c->groups;
  winograd_block b = {.ring = scratch,
                      .products = scratch + c->products_offset,
                      .z = task / panel_blocks % depths * c->slices,
                      .first_patch = first,
                      .patches = min(c->block_patches, patches - first)};

  b.spare = b.products + c->slices * c->block_patches * c->products_pitch;

  bool ring_is_warm = previous >= 0 && previous / per_block == task / per_block;
  int64_t ring_start = tap(&w->z, previous / panel_blocks % depths * c->slices, 0);
  ROLLED for (int64_t kz = 0; kz < ring_depth(c); kz++) {
    int64_t z = tap(&w->z, b.z, kz);
    if (ring_is_warm && within(z - ring_start, ring_depth(c))) continue;
    float *slice = ring_slice(c, b.ring, z);
    if (within(z, w->z.input)) {
      ROLLED for (int64_t patch = 0; patch < b.patches; patch++) {
        transform_input_patch(c, x + first_group * c->channels, zeros,
                              locate_patch(c, first + patch, z), slice + patch * c->patch_pitch);
      }
    } else if (c->slices == 2) {
      ROLLED for (int64_t i = 0; i < c->slice_pitch; i += LANES) { store(slice + i, splat(0)); }
    }
  }

  int64_t panel_pitch = stored_rows(c) * ring_depth(c) * c->channels * width;
  int64_t panel = task % panel_blocks * c->block_panels, end = min(panel + c->block_panels, panels);
  ROLLED for (; panel < end; panel++) {
    int64_t group = c->groups == 1 ? 0 : panel / group_panels, own = panel - group * group_panels;
    b.first_channel = group * c->channels;
    b.panel = weights + (first_group * group_panels + panel) * panel_pitch;
    b.ahead = (prefetcher){beyond(b.panel, panel_pitch), c->prefetch_count, c->prefetch_pitch};
    if (c->in_registers) {
      multiply_in_registers(c, &b);
    } else if (c->short_vectors && own == group_panels - 1) {
      winograd_multiply(c, &b, c->short_vectors, x, panel, epilogue, operands);
    } else {
      winograd_multiply(c, &b, c->vectors, x, panel, epilogue, operands);
    }
    winograd_sources from = {x + (first_group + group) * c->channels, b.panel, zeros, recovery};
    ROLLED for (int64_t slice = 0; slice < c->slices && b.z + slice < w->z.output; slice++) {
      const float *products = b.products + slice * c->block_patches * c->products_pitch;
      ROLLED for (int64_t patch = 0; patch < b.patches; patch++) {
        store_output_patch(c, from, products + patch * c->products_pitch,
                           locate_patch(c, first + patch, b.z + slice), first_group + group,
                           own * width, epilogue, operands);
      }
    }
  }
}
