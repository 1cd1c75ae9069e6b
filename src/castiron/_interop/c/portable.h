// What exported code asks of the compiler that builds it.
#ifndef CASTIRON_PORTABLE_H
#define CASTIRON_PORTABLE_H

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__)
#error "-ffast-math and its parts give wrong answers here: build these files without them"
#endif
#if __FLT_EVAL_METHOD__ == 1 || __FLT_EVAL_METHOD__ == 2
#error "floats must be rounded as floats: on 32-bit x86, add -msse2 -mfpmath=sse"
#endif
#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the weights are little-endian"
#endif

#if defined(__arm__) && defined(__ARM_NEON) && !defined(__clang__)
// NEON flushes denormals on 32-bit Arm, so GCC uses it only for "unsafe" maths. The rewrites that
// come with that option are turned off again.
#pragma GCC optimize("unsafe-math-optimizations", "no-associative-math", "no-reciprocal-math", \
                     "signed-zeros", "trapping-math")
#pragma GCC optimize("no-schedule-insns")  // it would spill the register tiles
#elif defined(__arm__) && !defined(__ARM_NEON) && __ARM_ARCH_PROFILE == 'A'
#pragma message "this is many times as fast with -mfpu=neon, if the CPU has NEON"
#endif

// Steps share one signature, vectors never cross a call, and unrolling is only a wish.
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wpsabi"
#ifdef __clang__
#pragma GCC diagnostic ignored "-Wpass-failed"
#else  // it sees these in remainder loops that the layer's sizes never enter
#pragma GCC diagnostic ignored "-Waggressive-loop-optimizations"
// Nor can it tell that depthwise.h reads only the lines that it has found.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#endif
