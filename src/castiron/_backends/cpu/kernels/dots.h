// Dot products inside each 32-bit lane: of four bytes, or of two 16-bit numbers. Each instruction
// sits beside its plain twin, which gives the same bits.
#pragma once

#include "small_types.h"
#include "vector.h"

typedef char chars __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES)));

typedef float any_word __attribute__((may_alias));

INLINE bits splat_word(const void *from) {
#if LANES == 8 && defined(__AVX2__)
  // The compiler would choose the integer broadcast, which on AMD takes an arithmetic unit.
  bits words;
  __asm__("vbroadcastss %1, %0" : "=x"(words) : "m"(*(const any_word *)from));
  return words;
#else
  return (bits)splat(*(const any_word *)from);
#endif
}

INLINE bits load_words(const void *from) {
  bits words;
  __builtin_memcpy(&words, from, sizeof words);
  return words;
}

// The other lanes are zero.
INLINE bits load_two_words(const void *from) {
  uint64_t __attribute__((vector_size(4 * LANES))) both = {0};
  uint64_t words;
  __builtin_memcpy(&words, from, sizeof words);
  both[0] = words;
  return (bits)both;
}

// Integer sums may be added in any order, and the compiler would choose one that spills.
INLINE bits in_order(bits sums) {
#if (LANES == 8 && defined(__AVX2__)) || (LANES == 16 && defined(__AVX512F__))
  __asm__ volatile("" : "+v"(sums));
#elif (LANES == 4 && defined(__aarch64__)) || defined(ARMV7_NEON)
  __asm__ volatile("" : "+w"(sums));
#endif
  return sums;
}

// Loads 2 * LANES signed bytes as 16-bit numbers.
INLINE bits widen_bytes(const void *from) {
  int8_t __attribute__((vector_size(2 * LANES))) raw;
  __builtin_memcpy(&raw, from, sizeof raw);
  return (bits) __builtin_convertvector(raw, shorts);
}

// Puts each of `bytes` into its lane's word, at a place that is still zero.
INLINE bits with_byte(bits words, int place, uint8_lanes bytes) {
#if LANES == 16 && defined(__AVX512BW__)
  typedef uint32_t quad __attribute__((vector_size(16)));
#define ALL_FOUR(lane) 0, 1, 2, 3
  bits repeated = __builtin_shufflevector((quad)bytes, (quad)bytes, EACH_QUAD(ALL_FOUR));
#undef ALL_FOUR
  bits own = (bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x01010101;
  uint64_t chosen = 0x1111111111111111u << place;
  __asm__("vpshufb %2, %1, %0%{%3%}" : "+v"(words) : "v"(repeated), "v"(own), "Yk"(chosen));
  return words;
#else
  return words | __builtin_convertvector(bytes, bits) << 8 * place;
#endif
}

INLINE shorts low_bytes(bits x) { return (shorts)((unsigned_shorts)x << 8) >> 8; }
INLINE shorts high_bytes(bits x) { return (shorts)x >> 8; }
INLINE shorts low_unsigned_bytes(bits x) { return (shorts)(x & 0x00ff00ff); }
INLINE shorts high_unsigned_bytes(bits x) { return (shorts)((unsigned_shorts)x >> 8); }

// Unsigned bytes times signed ones, summed in pairs. Each sum must fit 16 bits: x86 saturates.
INLINE shorts byte_pairs(bits u, bits s) {
#if LANES == 8 && defined(__AVX2__)
  return __builtin_ia32_pmaddubsw256((chars)u, (chars)s);
#elif LANES == 16 && defined(__AVX512BW__) && defined(__clang__)
  return __builtin_ia32_pmaddubsw512((chars)u, (chars)s);
#elif LANES == 4 && defined(RELAXED_DOT_IS_UNSIGNED)
  // Each engine chooses what the top bit of `u` means, so the loader asks before it takes this
  // code.
  typedef signed char bytes __attribute__((vector_size(16)));
  shorts pairs = __builtin_wasm_relaxed_dot_i8x16_i7x16_s_i16x8((bytes)s, (bytes)u);
  // Or clang would join it with the sums that follow. The loader does not ask about that
  // instruction, and node 20's first tier gets it wrong.
  __asm__("" : "+r"(pairs));
  return pairs;
#else
  return low_unsigned_bytes(u) * low_bytes(s) + high_unsigned_bytes(u) * high_bytes(s);
#endif
}

#ifdef ARMV7_NEON
// The low 16 bits of each lane, and then the high: NEON multiplies and widens half a register.
INLINE bits unzipped(bits x) {
  __asm__("vuzp.16 %e0, %f0" : "+w"(x));
  return x;
}
#endif

INLINE bits short_pairs(shorts a, shorts b) {
#if LANES == 4 && defined(__SSE2__)
  return (bits)__builtin_ia32_pmaddwd128(a, b);
#elif LANES == 4 && defined(__wasm_simd128__)
  return (bits)__builtin_wasm_dot_s_i32x4_i16x8(a, b);
#elif LANES == 8 && defined(__AVX2__)
  return (bits)__builtin_ia32_pmaddwd256(a, b);
#elif LANES == 16 && defined(__AVX512BW__) && defined(__clang__)
  return (bits)__builtin_ia32_pmaddwd512(a, b);
#elif defined(ARMV7_NEON)
  bits sums;
  __asm__("vmull.s16 %q0, %e1, %e2\n vmlal.s16 %q0, %f1, %f2"
          : "=&w"(sums)
          : "w"(unzipped((bits)a)), "w"(unzipped((bits)b)));
  return sums;
#else
  mask low = ((mask)((bits)a << 16) >> 16) * ((mask)((bits)b << 16) >> 16);
  return (bits)low + (bits)(((mask)a >> 16) * ((mask)b >> 16));
#endif
}

INLINE bits add_pairs(shorts x) {
#if LANES == 8 && defined(__AVX2__)
  // The compiler would keep the ones in a register, and spill a sum for it.
  static const shorts ones = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  __asm__("vpmaddwd %1, %0, %0" : "+x"(x) : "m"(ones));
  return (bits)x;
#elif defined(ARMV7_NEON)
  __asm__("vpaddl.s16 %q0, %q1" : "=w"(x) : "w"(x));
  return (bits)x;
#elif LANES == 4 && defined(__wasm_simd128__)
  return (bits)__builtin_wasm_extadd_pairwise_i16x8_s_i32x4(x);
#else
  return short_pairs(x, (shorts){0} + 1);
#endif
}

// Unsigned bytes times signed ones, exact for all values.
INLINE bits dot_bytes(bits sums, bits u, bits s) {
#if LANES == 16 && defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(u), "v"(s));
  return sums;
#elif LANES == 8 && defined(__AVXVNNI__)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(u), "x"(s));
  return sums;
#else
  return sums + short_pairs(low_unsigned_bytes(u), low_bytes(s)) +
         short_pairs(high_unsigned_bytes(u), high_bytes(s));
#endif
}

INLINE bits dot_shorts(bits sums, bits a, bits b) {
#if LANES == 16 && defined(__AVX512VNNI__)
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif LANES == 8 && defined(__AVXVNNI__)
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
#else
  return sums + short_pairs((shorts)a, (shorts)b);
#endif
}

INLINE bits dot_signed_bytes(bits sums, bits a, bits b) {
#if LANES == 4 && defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
#elif defined(ARMV7_NEON)
  shorts low, high;
  __asm__ volatile(
      "vmull.s8 %q1, %e3, %e4\n vmull.s8 %q2, %f3, %f4\n vpadal.s16 %q0, %q1\n vpadal.s16 %q0, %q2"
      : "+w"(sums), "=&w"(low), "=&w"(high)
      : "w"(unzipped(a)), "w"(unzipped(b)));
  return sums;
#else
  return sums + short_pairs(low_bytes(a), low_bytes(b)) + short_pairs(high_bytes(a), high_bytes(b));
#endif
}

INLINE bits bfloat_pairs(vec low, vec high) {
  return __builtin_convertvector(round_to_bfloat16(low), bits) |
         __builtin_convertvector(round_to_bfloat16(high), bits) << 16;
}

// The products are exact in float32. The high one is added first, as x86's instruction does. That
// flushes denormals always, and the twin only where the thread does.
INLINE vec dot_bfloats(vec sums, bits a, bits b) {
#if LANES == 16 && defined(__AVX512BF16__)
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif LANES == 4 && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && defined(__aarch64__)
  __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));  // it rounds to odd
  return sums;
#else
  sums += (vec)(a & 0xffff0000) * (vec)(b & 0xffff0000);
  return sums + (vec)(a << 16) * (vec)(b << 16);
#endif
}
