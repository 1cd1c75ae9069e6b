// XXH64 with seed 0, from its specification.
#pragma once

#include <stdint.h>

#define HASH_STRIPE 32

typedef struct {
  uint64_t lanes[4];
  uint64_t length;
} hasher;

hasher hash_start(void);
// `bytes` is a multiple of HASH_STRIPE.
void hash_stripes(hasher *state, const char *data, uint64_t bytes);
// Takes the last part, of any length.
uint64_t hash_finish(hasher state, const char *data, uint64_t bytes);
