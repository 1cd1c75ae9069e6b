#include "hash.h"

#include <string.h>

static const uint64_t prime1 = 0x9E3779B185EBCA87, prime2 = 0xC2B2AE3D27D4EB4F,
                      prime3 = 0x165667B19E3779F9, prime4 = 0x85EBCA77C2B2AE63,
                      prime5 = 0x27D4EB2F165667C5;

static uint64_t rotate(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }

static uint64_t word_at(const char *data, size_t bytes) {
  uint64_t word = 0;
  memcpy(&word, data, bytes);
  return word;
}

static uint64_t mix(uint64_t lane, uint64_t word) {
  return rotate(lane + word * prime2, 31) * prime1;
}

hasher hash_start(void) { return (hasher){{prime1 + prime2, prime2, 0, 0 - prime1}, 0}; }

void hash_stripes(hasher *state, const char *data, uint64_t bytes) {
  // Locals, since `data` might alias the state and keep it out of registers.
  uint64_t a = state->lanes[0], b = state->lanes[1], c = state->lanes[2], d = state->lanes[3];
  for (const char *end = data + bytes; data < end; data += HASH_STRIPE) {
    a = mix(a, word_at(data, 8));
    b = mix(b, word_at(data + 8, 8));
    c = mix(c, word_at(data + 16, 8));
    d = mix(d, word_at(data + 24, 8));
  }
  *state = (hasher){{a, b, c, d}, state->length + bytes};
}

uint64_t hash_finish(hasher state, const char *data, uint64_t bytes) {
  uint64_t left = bytes % HASH_STRIPE;
  hash_stripes(&state, data, bytes - left);
  data += bytes - left;

  uint64_t hash = prime5;
  if (state.length > 0) {
    const uint64_t *lanes = state.lanes;
    hash = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
    for (int i = 0; i < 4; i++) hash = (hash ^ mix(0, lanes[i])) * prime1 + prime4;
  }
  hash += state.length + left;

  for (; left >= 8; left -= 8, data += 8) {
    hash = rotate(hash ^ mix(0, word_at(data, 8)), 27) * prime1 + prime4;
  }
  for (; left >= 4; left -= 4, data += 4) {
    hash = rotate(hash ^ word_at(data, 4) * prime1, 23) * prime2 + prime3;
  }
  for (; left > 0; left--, data++) hash = rotate(hash ^ word_at(data, 1) * prime5, 11) * prime1;

  hash = (hash ^ hash >> 33) * prime2;
  hash = (hash ^ hash >> 29) * prime3;
  return hash ^ hash >> 32;
}
