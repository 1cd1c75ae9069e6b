// Independent chains of fused multiply-adds on the widest vectors: all that a core can compute.

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif

typedef float Vector __attribute__((ext_vector_type(LANES)));

// Returns the number of floating-point operations done.
__attribute__((min_vector_width(512), visibility("default"))) double multiply_add(long steps) {
  // Volatile, so that the compiler can neither work out the sums nor drop them.
  volatile Vector opaque = 1e-3f;
  const Vector x = opaque;
  Vector sums[CHAINS];
#pragma clang loop unroll(full)
  for (int chain = 0; chain < CHAINS; chain++) sums[chain] = opaque;
  for (long step = 0; step < steps; step++) {
#pragma clang loop unroll(full)
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * x + x;
  }
#pragma clang loop unroll(full)
  for (int chain = 0; chain < CHAINS; chain++) opaque = sums[chain];
  return 2.0 * LANES * CHAINS * (double)steps;
}
