// What a GEMM and attention share: a warp's product of two tiles in shared memory, and the way from
// its accumulators to an epilogue.
//
// Operands come in chunks of 16 bytes. A tile's rows lie an odd number of chunks apart, so that
// eight of them fill all banks. Accumulators are laid out as `mma` has them, for floats too.
#pragma once

#include "maths.h"

enum { CHUNK = 16 };
enum { FRAGMENT_ROWS = 16, FRAGMENT_COLUMNS = 8 };
enum { MOST_ROW_FRAGMENTS = 4, MOST_COLUMN_FRAGMENTS = 16 };
enum { MOST_WIDTH = 8 };  // of an epilogue

typedef float accumulators[MOST_ROW_FRAGMENTS][MOST_COLUMN_FRAGMENTS][4];
typedef float quad __attribute__((vector_size(16), may_alias));

// Stores the results at `width` neighbouring columns. The first is `width * strip`.
typedef void epilogue_function(const void *operands, const float sums[], int row, int strip);

typedef struct {
  int width;     // it divides the number of columns
  bool by_rows;  // whether neighbouring threads take neighbouring rows, as a planar result wants
} epilogue_shape;

INLINE int lane_index(void) { return thread_index() & (WARP - 1); }
INLINE int warp_index(void) { return quotient32(thread_index(), WARP); }
INLINE int fragment_row(int element) { return (lane_index() >> 2) + element / 2 * 8; }
INLINE int fragment_column(int element) { return (lane_index() & 3) * 2 + element % 2; }
INLINE int row_bytes(int chunks) { return (chunks | 1) * CHUNK; }

INLINE void clear(accumulators c, int rows, int columns) {
  UNROLL for (int m = 0; m < rows; m++) {
    UNROLL for (int n = 0; n < columns; n++) {
      UNROLL for (int i = 0; i < 4; i++)
        c[m][n][i] = 0;
    }
  }
}

INLINE void multiply_halves(accumulators c, int rows, int columns, const char *a, const char *b,
                            int chunks) {
  const int lane = lane_index(), pitch = row_bytes(chunks);
  a += (lane & 15) * pitch + (lane >> 4) * CHUNK;
  b += ((lane & 7) + (lane >> 4) * 8) * pitch + (lane >> 3 & 1) * CHUNK;
  UNROLL for (int k = 0; k < chunks; k += 2) {
    uint32_t left[MOST_ROW_FRAGMENTS][4], right[4];
    UNROLL for (int m = 0; m < rows; m++)
      ldmatrix(left[m], a + m * 16 * pitch + k * CHUNK);
    UNROLL for (int n = 0; n < columns; n += 2) {
      ldmatrix(right, b + n * 8 * pitch + k * CHUNK);
      UNROLL for (int m = 0; m < rows; m++) {
        mma(c[m][n], left[m], right);
        mma(c[m][n + 1], left[m], right + 2);
      }
    }
  }
}

INLINE void multiply_floats(accumulators c, int rows, int columns, const char *a, const char *b,
                            int chunks) {
  const int pitch = row_bytes(chunks);
  a += fragment_row(0) * pitch;
  b += fragment_column(0) * pitch;
  ROLLED for (int k = 0; k < chunks * CHUNK; k += CHUNK) {
    quad left[MOST_ROW_FRAGMENTS][2];
    UNROLL for (int i = 0; i < 2 * rows; i++) {
      left[i / 2][i % 2] = *(const quad *)(a + i * 8 * pitch + k);
    }
    UNROLL for (int j = 0; j < 2 * columns; j++) {
      const quad right = *(const quad *)(b + (j / 2 * 8 + j % 2) * pitch + k);
      UNROLL for (int i = 0; i < 2 * rows; i++) {
        float *sum = &c[i / 2][j / 2][i % 2 * 2 + j % 2];
        UNROLL for (int e = 0; e < 4; e++)
          *sum += left[i / 2][i % 2][e] * right[e];
      }
    }
  }
}

// c += a b', for `rows` by `columns` fragments. `columns` and `chunks` are even.
INLINE void multiply(accumulators c, int rows, int columns, const char *a, const char *b,
                     int chunks, bool halves) {
  if (halves) return multiply_halves(c, rows, columns, a, b, chunks);
  multiply_floats(c, rows, columns, a, b, chunks);
}

// The floats from one row of a block's results to the next, in shared memory.
INLINE int result_pitch(const epilogue_shape *e, int columns) {
  return columns + (e->by_rows ? 1 : 8);
}

INLINE void spill(accumulators c, int rows, int columns, float *to, int pitch) {
  UNROLL for (int m = 0; m < rows; m++) {
    UNROLL for (int n = 0; n < columns; n++) {
      UNROLL for (int i = 0; i < 4; i++) {
        to[(m * 16 + fragment_row(i)) * pitch + n * 8 + fragment_column(i)] = c[m][n][i];
      }
    }
  }
}

// A block's part of the result.
typedef struct {
  int rows, columns;
  int first_row, first_column;
  int all_rows, all_columns;
} result_tile;

// Hands the results in shared memory to the epilogue, so that neighbours store side by side.
INLINE void finish(const epilogue_shape *e, result_tile t, int threads, epilogue_function epilogue,
                   const void *operands) {
  const float *results = shared_memory();
  const int strips = t.columns / e->width, pitch = result_pitch(e, t.columns);
  ROLLED for (int item = thread_index(); item < t.rows * strips; item += threads) {
    int row = e->by_rows ? remainder32(item, t.rows) : quotient32(item, strips);
    int strip = e->by_rows ? quotient32(item, t.rows) : remainder32(item, strips);
    int column = strip * e->width;
    if (t.first_row + row >= t.all_rows || t.first_column + column >= t.all_columns) continue;
    float sums[MOST_WIDTH];
    UNROLL for (int i = 0; i < e->width; i++)
      sums[i] = results[row * pitch + column + i];
    epilogue(operands, sums, t.first_row + row, quotient32(t.first_column, e->width) + strip);
  }
}
