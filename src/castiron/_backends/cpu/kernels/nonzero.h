// Where a dense vector of bools is true. The result is how many there are, and then their places;
// it has room for `length + 1`. One task.
#pragma once

#include "vector.h"

typedef struct {
  int64_t length;
} nonzero;

INLINE void nonzero_task(const nonzero *t, const uint8_t *flags, int64_t *result, int64_t task) {
  (void)task;
  int64_t count = 0;
  for (int64_t place = 0; place < t->length; place++) {
    result[count + 1] = place;  // a store that may be overwritten is cheaper than a branch
    count += flags[place] != 0;
  }
  result[0] = count;
}
