// The instructions that a whole warp does together, with the layouts of the PTX ISA manual.
#include "warp.h"

#include "scalar_math.h"

typedef float row_of_8 __attribute__((vector_size(32), aligned(4)));
typedef uint16_t matrix_8x8 __attribute__((vector_size(128), aligned(2)));

static void shuffle(emulated_block *block) {
  for (int lane = 0; lane < EMULATED_LANES; lane++) {
    block->shuffled[lane] = block->given[block->sources[lane]];
  }
}

// Lane l gets the l-th word of each matrix in row-major order, or of its transpose.
static void load_matrices(emulated_block *block, bool transposed) {
  uintptr_t low_bits = 0, farthest = 0;
  for (int lane = 0; lane < EMULATED_LANES; lane++) {
    uintptr_t offset = (uintptr_t)block->rows[lane] - (uintptr_t)block->shared;
    low_bits |= offset;
    farthest = offset > farthest ? offset : farthest;
  }
  if (!is_shared(block, (void *)((uintptr_t)block->shared + farthest), 16)) {
    block->fault(EMULATED_NOT_SHARED, block->sites[0]);
  }
  if (low_bits % 16) block->fault(EMULATED_MISALIGNED, block->sites[0]);
  for (int row = 0; row < 32; row++) {
    __builtin_memcpy(&block->matrices[row / 8][row % 8 * 4], block->rows[row], 16);
  }
  if (!transposed) return;
#define COLUMN(c) c, 8 + c, 16 + c, 24 + c, 32 + c, 40 + c, 48 + c, 56 + c
  for (int m = 0; m < 4; m++) {
    matrix_8x8 *matrix = (matrix_8x8 *)block->matrices[m];
    *matrix = __builtin_shufflevector(*matrix, *matrix, COLUMN(0), COLUMN(1), COLUMN(2), COLUMN(3),
                                      COLUMN(4), COLUMN(5), COLUMN(6), COLUMN(7));
  }
#undef COLUMN
}

// Lane 4g + t holds, in order: of a, (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8), each
// with the next column; of b, (2t, g) and (2t + 8, g), each with the next row; of c, (g, 2t) and
// (g + 8, 2t), each with the next column. So `block->c` is the whole of c, in row-major order.
static void multiply_and_add(emulated_block *block) {
  float a[EMULATED_LANES * 8], b[16][8];
  const uint16_t *a_halves = (const uint16_t *)block->a;
  for (int i = 0; i < EMULATED_LANES * 8; i++) a[i] = from_float16(a_halves[i]);
  UNROLL for (int k = 0; k < 16; k++) {
    UNROLL for (int g = 0; g < 8; g++) {
      b[k][g] = from_float16(block->b[4 * g + k % 8 / 2][k / 8 * 2 + k % 2]);
    }
  }
  for (int half = 0; half < 2; half++) {
    row_of_8 *c = (row_of_8 *)block->c[half], sums[8];
    UNROLL for (int g = 0; g < 8; g++) { sums[g] = c[g]; }
    UNROLL for (int k = 0; k < 16; k++) {
      UNROLL for (int g = 0; g < 8; g++) {
        sums[g] += a[(4 * g + k % 8 / 2) * 8 + k / 8 * 4 + half * 2 + k % 2] * *(row_of_8 *)b[k];
      }
    }
    UNROLL for (int g = 0; g < 8; g++) { c[g] = sums[g]; }
  }
}

void compute_collective(emulated_block *block, emulated_collective collective) {
  if (collective == EMULATED_MMA) multiply_and_add(block);
  if (collective == EMULATED_LDMATRIX) load_matrices(block, false);
  if (collective == EMULATED_LDMATRIX_TRANSPOSED) load_matrices(block, true);
  if (collective == EMULATED_SHUFFLE) shuffle(block);
}
