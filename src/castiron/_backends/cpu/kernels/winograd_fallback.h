// Winograd rounds each output in proportion to the largest products of its patch. That swamps a
// pixel whose own inputs are far smaller: one in a blank region, or beside a fill value such as
// -9999 or NaN. Such a patch is noticed by its results, and convolved directly.
//
// It also rounds each place in a patch differently. Without padding, a flat image has a flat
// result, in which a norm would magnify that pattern. So there a flat patch gets one value
// throughout.
#pragma once

#include "tile.h"
#include "vector_math.h"
#include "wide.h"
#include "winograd_patches.h"
#include "winograd_transforms.h"

enum { DIRECT_ROWS = 8, RECOVERED_CHANNELS = 32 };
enum { MOST_PIXELS = (MOST_OUTPUTS * MOST_OUTPUTS + DIRECT_ROWS - 1) / DIRECT_ROWS * DIRECT_ROWS };

INLINE float count_lanes(mask set) { return across_lanes(vec_from_bool(set), vec_add); }

// Outputs are off by about 2^-20 of their patch's `magnitude`. Where few votes decide, each must be
// less likely to come by chance.
INLINE mask is_small(const winograd *c, vec absolute, vec magnitude) {
  return absolute < magnitude * (c->swamped_lanes > 2 && !c->has_lone_lanes ? 0x1p-7f : 0x1p-9f);
}

// One channel is often small by chance, but several at one pixel seldom are, so the lanes vote.
// Lanes that are all zero lower the votes needed, down to two for the last two that are not.
INLINE bool is_swamped(const winograd *c, vec absolute, vec magnitude) {
  float needed = (float)(c->swamped_lanes * (LANES - 2));
  mask lost = ~(magnitude < __builtin_inff());
  if (c->has_lone_lanes) lost |= absolute < magnitude * 0x1p-18f;
  vec idle = vec_where(magnitude == 0, splat((float)(c->swamped_lanes - 2)), splat(0));
  vec votes = vec_where(is_small(c, absolute, magnitude), splat(LANES - 2), idle);
  return across_lanes(vec_where(lost, splat(needed), votes), vec_add) >= needed;
}

// One vector of one patch's outputs.
typedef struct {
  winograd layer;
  winograd_sources from;  // `x` at the group's channels, and `weights` at the vector's
  position at;
  int64_t down, across;
  vec magnitude;
} direct_patch;

// The channels that the pixel in row i and column j reads at one tap.
INLINE const float *tap_inputs(const direct_patch *p, int64_t i, int64_t j, int64_t kz, int64_t ky,
                               int64_t kx) {
  const window *w = &p->layer.window;
  int64_t z = tap(&w->z, p->at.z, kz), y = tap(&w->y, p->at.y + i * w->y.dilation, ky);
  int64_t x = tap(&w->x, p->at.x + j * w->x.dilation, kx);
  if (!(within(z, w->z.input) && within(y, w->y.input) && within(x, w->x.input))) {
    return p->from.zeros;
  }
  return p->from.x +
         (p->at.image * w->batch_pitch + z * w->z.pitch + y * w->y.pitch + x * w->x.pitch);
}

INLINE bool reads_only_zeros(const direct_patch *p, int64_t i, int64_t j) {
  const window *w = &p->layer.window;
  int64_t channels = p->layer.channels;
  mask found = splat_mask(false);
  ROLLED for (int64_t kz = 0; kz < w->z.kernel; kz++) {
    ROLLED for (int64_t ky = 0; ky < w->y.kernel; ky++) {
      ROLLED for (int64_t kx = 0; kx < w->x.kernel; kx++) {
        const float *inputs = tap_inputs(p, i, j, kz, ky, kx);
        ROLLED for (int64_t k = 0; k < channels; k += LANES) {
          found |= load_lanes(inputs + k, channels - k) != 0;
        }
      }
    }
  }
  return count_lanes(found) == 0;
}

// Sets one tap of `count` channels.
INLINE void recover_taps(const direct_patch *p, vec taps[], int64_t kz, int64_t place,
                         int64_t first, int64_t count) {
  const winograd *c = &p->layer;
  const window *w = &c->window;
  int64_t width = c->vectors * LANES, places = w->y.kernel * w->x.kernel;
  const float *terms = p->from.recovery + 2 * (kz * places + place) * c->recovery_terms;
  ROLLED for (int64_t k = 0; k < count; k++) {
    if (c->transforms_filters) {
      taps[k] = load(p->from.weights + ((kz * c->channels + first + k) * places + place) * width);
      continue;
    }
    wide sum = {0};
    vec rounding = splat(0);
    ROLLED for (int64_t n = 0; n < 2 * c->recovery_terms && terms[n] != 0; n += 2) {
      vec stored =
          load(p->from.weights + ((int64_t)terms[n + 1] * c->channels + first + k) * width);
      sum += WIDE(stored) * (double)terms[n];
      rounding += vec_abs(stored * (terms[n] * 0x1p-23f));
    }
    // A tap that was zero must be so again, since it may meet 1e20.
    taps[k] = vec_where(vec_abs(TO_FLOATS(sum)) <= rounding, splat(0), TO_FLOATS(sum));
  }
}

// Adds one tap's products to y, whose pixels read `inputs`. A lane takes its own group's channels
// alone, since the zeros between joined groups would pass on a NaN.
INLINE void add_tap(const direct_patch *p, vec y[], const float *const inputs[], int64_t kz,
                    int64_t place) {
  const winograd *c = &p->layer;
  int64_t channels = c->channels / c->joined, lanes = min(c->outputs / c->joined, LANES);
  prefetcher nothing = {0};
  ROLLED for (int64_t first = 0, count; first < c->channels; first += count) {
    int64_t group = first / channels;
    mask own = first_lanes((group + 1) * lanes) & ~first_lanes(group * lanes);
    vec taps[RECOVERED_CHANNELS];
    count = min((group + 1) * channels - first, RECOVERED_CHANNELS);
    recover_taps(p, taps, kz, place, first, count);
    ROLLED for (int64_t pixel = 0; pixel < p->down * p->across; pixel += DIRECT_ROWS) {
      tile t;
      tile_rows a = {.apart = 0};
      UNROLL for (int m = 0; m < DIRECT_ROWS; m++) {
        a.start[m] = inputs[pixel + m] + first, a.pitch[m] = 1;
      }
      tile_clear(&t, DIRECT_ROWS, 1);
      tile_accumulate(&t, DIRECT_ROWS, 1, &a, (const float *)taps, LANES, count, &nothing);
      UNROLL for (int m = 0; m < DIRECT_ROWS; m++) {
        y[pixel + m] += vec_where(own, t.acc[m][0], splat(0));
      }
    }
  }
}

INLINE void convolve_directly(const direct_patch *p, vec y[]) {
  const window *w = &p->layer.window;
  const float *inputs[MOST_PIXELS];
  ROLLED for (int i = 0; i < MOST_PIXELS; i++) { y[i] = splat(0), inputs[i] = p->from.zeros; }
  ROLLED for (int64_t kz = 0; kz < w->z.kernel; kz++) {
    ROLLED for (int64_t place = 0; place < w->y.kernel * w->x.kernel; place++) {
      int64_t ky = place / w->x.kernel, kx = place % w->x.kernel;
      ROLLED for (int64_t i = 0; i < p->down; i++) {
        ROLLED for (int64_t j = 0; j < p->across; j++) {
          inputs[i * p->across + j] = tap_inputs(p, i, j, kz, ky, kx);
        }
      }
      add_tap(p, y, inputs, kz, place);
    }
  }
}

// Corrects y, which is [down][across], if any of its pixels is swamped. All layers share this.
NOINLINE void correct_patch(const direct_patch *p, vec y[MOST_PIXELS]) {
  const window *w = &p->layer.window;
  ROLLED for (int64_t i = 0; i < p->down && p->at.y + i * w->y.dilation < w->y.output; i++) {
    ROLLED for (int64_t j = 0; j < p->across && p->at.x + j * w->x.dilation < w->x.output; j++) {
      if (!is_swamped(&p->layer, vec_abs(y[i * p->across + j]), p->magnitude)) continue;
      if (!reads_only_zeros(p, i, j)) return convolve_directly(p, y);
      y[i * p->across + j] = splat(0);
    }
  }
}

// Whether all cells of the patch that lie in the image are equal, in each slice.
NOINLINE bool is_flat(const direct_patch *p) {
  const winograd *c = &p->layer;
  const window *w = &c->window;
  ROLLED for (int64_t kz = 0; kz < w->z.kernel; kz++) {
    const float *corner = tap_inputs(p, 0, 0, kz, 0, 0);
    ROLLED for (int64_t i = 0; i < points_along(c, &w->y); i++) {
      mask differs = splat_mask(false);
      ROLLED for (int64_t j = 0; j < points_along(c, &w->x); j++) {
        const float *cell = tap_inputs(p, 0, 0, kz, i, j);
        ROLLED for (int64_t k = 0; cell != p->from.zeros && k < c->channels; k += LANES) {
          differs |=
              load_lanes(cell + k, c->channels - k) != load_lanes(corner + k, c->channels - k);
        }
      }
      if (count_lanes(differs) > 0) return false;
    }
  }
  return true;
}

// The largest absolute value of `count` vectors. Compared as integers, a NaN is the largest of all.
INLINE vec peak(const float *from, int64_t pitch, int count) {
  mask most = (mask)vec_abs(load(from));
  UNROLL for (int i = 1; i < count; i++) {
    mask next = (mask)vec_abs(load(from + i * pitch)), is_more = next > most;
    most = (is_more & next) | (~is_more & most);
  }
  return (vec)most;
}

// The least absolute value, among the outputs that lie in the image.
INLINE vec least_output(const winograd *c, position at, const vec y[]) {
  const window *w = &c->window;
  int down = side(c, &w->y), across = side(c, &w->x);
  vec least = vec_abs(y[0]);
  UNROLL for (int j = 0; j < across; j++) {
    vec of_column = vec_abs(y[j]);
    UNROLL for (int i = 1; i < down; i++) {
      if (!is_output(c, &w->y, at.y, i)) continue;
      of_column = vec_clamp_max(of_column, vec_abs(y[i * across + j]));
    }
    if (is_output(c, &w->x, at.x, j)) least = j ? vec_clamp_max(least, of_column) : of_column;
  }
  return least;
}

// Where few lanes read a large input, the pixels of each lane vote instead.
INLINE mask swamped_alone(const winograd *c, position at, const vec y[], vec magnitude) {
  const window *w = &c->window;
  int down = side(c, &w->y), across = side(c, &w->x);
  mask votes = {0};
  UNROLL for (int i = 0; i < down * across; i++) {
    if (!is_output(c, &w->y, at.y, i / across) || !is_output(c, &w->x, at.x, i % across)) continue;
    votes -= is_small(c, vec_abs(y[i]), magnitude);
  }
  return votes >= (down * across > 8 ? 3 : 2);
}

// Mends the outputs y that came from `products`, where they need it.
INLINE void check_patch(const winograd *c, winograd_sources from, const float *products,
                        position at, vec y[MOST_PIXELS]) {
  int down = side(c, &c->window.y), across = side(c, &c->window.x), pixels = down * across;
  // A large input shows in some output, unless the taps that it meets are zero.
  vec magnitude = peak((const float *)y, LANES, pixels);
  if (c->has_lone_lanes) {
    magnitude += 0.25f * peak(products, c->vectors * LANES, (int)points_in_patch(c));
    magnitude = vec_where(swamped_alone(c, at, y, magnitude), splat(__builtin_inff()), magnitude);
  }
  bool seems_swamped = is_swamped(c, least_output(c, at, y), magnitude);
  bool seems_flat =
      c->is_unpadded && count_lanes(vec_abs(y[0] - y[pixels - 1]) < magnitude * 0x1p-16f) > 0;
  if (__builtin_expect(!seems_swamped && !seems_flat, true)) return;

  // A copy of the layer, whose own fields would not be constants if their address escaped.
  direct_patch p = {*c, from, at, down, across, magnitude};
  if (seems_flat && is_flat(&p)) {
    ROLLED for (int i = 1; i < pixels; i++) { y[i] = y[0]; }
  } else if (seems_swamped) {
    correct_patch(&p, y);
  }
}
