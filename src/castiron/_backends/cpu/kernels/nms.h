// Non-maximum suppression, with torchvision's arithmetic. Boxes are dense [length][4] corners, best
// first. The result is how many are kept, and then their places. It has room for
// NMS_ROOM * length + 1, and what the places cannot reach holds the boxes kept so far. One task.
#pragma once

#include "vector.h"

typedef struct {
  int64_t length;
} nms;

typedef struct {
  int64_t *group;
  float *left, *top, *right, *bottom, *area;
} kept_boxes;

// Boxes are compared this many at a time with no branch, so that the loop runs by vectors.
enum { NMS_BLOCK = 64 };

// In int64s for each box: its place, its group and five floats.
enum { NMS_ROOM = 5 };

// Each group's kept boxes lie together in one of these buckets, so few others are compared.
enum { NMS_BUCKETS = 128 };

INLINE int64_t bucket_of(int64_t group) { return group & (NMS_BUCKETS - 1); }

INLINE float greater_or_first(float a, float b) { return a < b ? b : a; }
INLINE float lesser_or_first(float a, float b) { return b < a ? b : a; }

INLINE bool is_suppressed(const kept_boxes *kept, int64_t start, int64_t stop, const float *box,
                          float area, int64_t group, double threshold) {
  for (int64_t first = start; first < stop; first += NMS_BLOCK) {
    int found = 0;
    for (int64_t i = first; i < min(first + NMS_BLOCK, stop); i++) {
      float width =
          lesser_or_first(kept->right[i], box[2]) - greater_or_first(kept->left[i], box[0]);
      float height =
          lesser_or_first(kept->bottom[i], box[3]) - greater_or_first(kept->top[i], box[1]);
      float shared = greater_or_first(0, width) * greater_or_first(0, height);
      float overlap = shared / (kept->area[i] + area - shared);
      found |= (overlap > threshold) & (kept->group[i] == group);
    }
    if (found) return true;
  }
  return false;
}

INLINE void nms_task(const nms *s, const float *boxes, const int64_t *groups,
                     const double *threshold, int64_t *result, int64_t task) {
  (void)task;
  int64_t n = s->length, count = 0;
  float *columns = (float *)(void *)(result + 1 + 2 * n);
  kept_boxes kept = {result + 1 + n,  columns,         columns + n,
                     columns + 2 * n, columns + 3 * n, columns + 4 * n};
  int64_t starts[NMS_BUCKETS] = {0}, stops[NMS_BUCKETS];
  for (int64_t place = 0; place < n; place++) starts[bucket_of(groups[place])]++;
  for (int64_t bucket = 0, before = 0; bucket < NMS_BUCKETS; bucket++) {
    stops[bucket] = before;
    before += starts[bucket];
    starts[bucket] = stops[bucket];
  }
  for (int64_t place = 0; place < n; place++) {
    const float *box = boxes + 4 * place;
    float area = (box[2] - box[0]) * (box[3] - box[1]);
    int64_t bucket = bucket_of(groups[place]), slot = stops[bucket];
    if (is_suppressed(&kept, starts[bucket], slot, box, area, groups[place], *threshold)) continue;
    stops[bucket]++;
    kept.group[slot] = groups[place];
    kept.left[slot] = box[0];
    kept.top[slot] = box[1];
    kept.right[slot] = box[2];
    kept.bottom[slot] = box[3];
    kept.area[slot] = area;
    result[++count] = place;
  }
  result[0] = count;
}
