// Vectors of the types that are smaller than a float. A register holds them as floats, which is
// exact. Loads and stores touch no memory past their lanes.
#pragma once

#include "scalar_math.h"
#include "vector.h"

typedef uint8_t uint8_lanes __attribute__((vector_size(LANES)));
typedef int8_t int8_lanes __attribute__((vector_size(LANES)));
typedef int16_t int16_lanes __attribute__((vector_size(2 * LANES)));
typedef uint16_t uint16_lanes __attribute__((vector_size(2 * LANES)));

#define RAW_ACCESS(type)                                                                   \
  INLINE type##_lanes read_##type(const type##_t *from, int64_t pitch, int64_t lanes) {    \
    type##_lanes raw = {0};                                                                \
    if (pitch == 1 && (lanes >= LANES || __builtin_constant_p(lanes))) {                   \
      __builtin_memcpy(&raw, from, sizeof *from * (uint64_t)min(lanes, LANES));            \
      return raw;                                                                          \
    }                                                                                      \
    UNROLL for (int lane = 0; lane < LANES; lane++) {                                      \
      if (lane < lanes) raw[lane] = from[lane * pitch];                                    \
    }                                                                                      \
    return raw;                                                                            \
  }                                                                                        \
  INLINE void write_##type(type##_t *to, int64_t pitch, type##_lanes raw, int64_t lanes) { \
    if (pitch == 1 && (lanes >= LANES || __builtin_constant_p(lanes))) {                   \
      __builtin_memcpy(to, &raw, sizeof *to * (uint64_t)min(lanes, LANES));                \
      return;                                                                              \
    }                                                                                      \
    UNROLL for (int lane = 0; lane < LANES; lane++) {                                      \
      if (lane < lanes) to[lane * pitch] = raw[lane];                                      \
    }                                                                                      \
  }
RAW_ACCESS(uint8)
RAW_ACCESS(int8)
RAW_ACCESS(int16)
RAW_ACCESS(uint16)

// Bytes that lie a word apart, as a picture's colours do, are where their lanes are already.
INLINE bool stored_low_bytes(void *to, int64_t pitch, mask whole, int64_t lanes) {
#if LANES == 16 && defined(__AVX512BW__)
  typedef char bytes __attribute__((vector_size(64)));
  if (pitch == 4 && lanes >= LANES) {
    __builtin_ia32_storedquqi512_mask(to, (bytes)whole, 0x1111111111111111);
    return true;
  }
#endif
  return false;
}

// A store takes whole numbers that its type can hold.
#define INTEGER_ACCESS(type)                                                                       \
  INLINE vec load_##type(const type##_t *from, int64_t pitch, int64_t lanes) {                     \
    return __builtin_convertvector(__builtin_convertvector(read_##type(from, pitch, lanes), mask), \
                                   vec);                                                           \
  }                                                                                                \
  INLINE void store_##type(type##_t *to, int64_t pitch, vec value, int64_t lanes) {                \
    mask whole = (mask)(value + INTEGER_ROUNDER);                                                  \
    if (sizeof *to == 1 && stored_low_bytes(to, pitch, whole, lanes)) return;                      \
    write_##type(to, pitch, __builtin_convertvector(whole, type##_lanes), lanes);                  \
  }
INTEGER_ACCESS(uint8)
INTEGER_ACCESS(int8)
INTEGER_ACCESS(int16)

#if LANES <= 8 && defined(__F16C__) && defined(__clang__) && defined(__FLT16_MAX__)
#define HAS_FLOAT16_LANES
typedef _Float16 float16_lanes __attribute__((vector_size(2 * LANES)));
#endif

INLINE vec widen_float16(uint16_lanes raw) {
  vec value;
#ifdef HAS_FLOAT16_LANES
  // Unlike the instruction below, this may take its operand from memory.
  value = __builtin_convertvector((float16_lanes)raw, vec);
#elif (LANES == 8 && defined(__F16C__)) || (LANES == 16 && defined(__AVX512F__))
  __asm__("vcvtph2ps %1, %0" : "=v"(value) : "v"(raw));
#elif LANES == 4 && defined(__aarch64__)
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(value) : "w"(raw));
#elif defined(ARMV7_NEON) && (__ARM_FP & 2)
  __asm__("vcvt.f32.f16 %q0, %P1" : "=w"(value) : "w"(raw));
#else
  // Subtracting makes a small half a normal float, which no flushing of denormals can touch.
  bits word = __builtin_convertvector(raw, bits), size = (word & 0x7fff) << 13;
  bits rebiased = size + (112u << 23) + ((bits)(size >= 0x0f800000) & (112u << 23));
  vec small = (vec)(size + (113u << 23)) - 0x1p-14f;
  value = (vec)((bits)vec_where(size < 0x00800000, small, (vec)rebiased) | (word & 0x8000) << 16);
#endif
  return value;
}

INLINE uint16_lanes round_to_float16(vec value) {
  uint16_lanes raw = {0};
#if (LANES == 8 && defined(__F16C__)) || (LANES == 16 && defined(__AVX512F__))
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(raw) : "v"(value));
#elif defined(HAS_FLOAT16_LANES)
  raw = (uint16_lanes) __builtin_convertvector(value, float16_lanes);
#elif LANES == 4 && defined(__aarch64__)
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(raw) : "w"(value));
#elif defined(ARMV7_NEON) && (__ARM_FP & 2)
  __asm__("vcvt.f16.f32 %P0, %q1" : "=w"(raw) : "w"(value));
#else
  ROLLED for (int lane = 0; lane < LANES; lane++) { raw[lane] = to_float16(value[lane]); }
#endif
  return raw;
}

INLINE vec widen_bfloat16(uint16_lanes raw) {
  return (vec)(__builtin_convertvector(raw, bits) << 16);
}

INLINE uint16_lanes round_to_bfloat16(vec value) {
#if LANES == 16 && defined(__AVX512BF16__)
  uint16_lanes raw;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(raw) : "v"(value));  // it flushes denormals
  return raw;
#elif LANES == 4 && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && defined(__aarch64__)
  uint16_lanes raw;
  __asm__("bfcvtn %0.4h, %1.4s" : "=w"(raw) : "w"(value));
  return raw;
#else
  bits word = (bits)value, rounded = word + 0x7fff + (word >> 16 & 1);
  vec kept = vec_where(value == value, (vec)rounded, splat(__builtin_nanf("")));
  return __builtin_convertvector((bits)kept >> 16, uint16_lanes);
#endif
}

#define HALF_ACCESS(type)                                                           \
  INLINE vec load_##type(const uint16_t *from, int64_t pitch, int64_t lanes) {      \
    return widen_##type(read_uint16(from, pitch, lanes));                           \
  }                                                                                 \
  INLINE void store_##type(uint16_t *to, int64_t pitch, vec value, int64_t lanes) { \
    write_uint16(to, pitch, round_to_##type(value), lanes);                         \
  }                                                                                 \
  INLINE vec vec_to_##type(vec value) { return widen_##type(round_to_##type(value)); }
HALF_ACCESS(float16)
HALF_ACCESS(bfloat16)
