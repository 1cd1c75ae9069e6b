// For each row of int64 keys, the places of the `count` smallest, in order; equal keys keep theirs.
// Keys are [rows][length] and places [rows][count], both dense. The places so far are kept as a
// heap, so a row takes length * log(count) steps and no scratch.
#pragma once

#include "vector.h"

typedef struct {
  int64_t rows, length, count;
  int64_t rows_per_task;
} sort;

INLINE bool sorts_after(const int64_t *keys, int64_t a, int64_t b) {
  return (keys[a] > keys[b]) | ((keys[a] == keys[b]) & (a > b));
}

// Fills the heap's hole with `place`, or with its children for as long as they sort after it.
NOINLINE void sift_down(const int64_t *keys, int64_t *heap, int64_t size, int64_t hole,
                        int64_t place) {
  for (int64_t child; (child = 2 * hole + 1) < size; hole = child) {
    child += child + 1 < size && sorts_after(keys, heap[child + 1], heap[child]);
    if (!sorts_after(keys, heap[child], place)) break;
    heap[hole] = heap[child];
  }
  heap[hole] = place;
}

NOINLINE void sort_row(const int64_t *keys, int64_t length, int64_t *heap, int64_t count) {
  for (int64_t place = count - 1; place >= 0; place--) sift_down(keys, heap, count, place, place);
  for (int64_t place = count; place < length; place++) {
    if (keys[place] < keys[heap[0]]) sift_down(keys, heap, count, 0, place);
  }
  for (int64_t size = count - 1; size > 0; size--) {
    int64_t last = heap[0];
    sift_down(keys, heap, size, 0, heap[size]);
    heap[size] = last;
  }
}

INLINE void sort_task(const sort *s, const int64_t *keys, int64_t *places, int64_t task) {
  int64_t first = task * s->rows_per_task, stop = min(first + s->rows_per_task, s->rows);
  for (int64_t row = first; row < stop && s->count > 0; row++) {
    sort_row(keys + row * s->length, s->length, places + row * s->count, s->count);
  }
}
