// Products of a few rows with a weight matrix. A BLAS repacks the weights for each call, which costs as much as the
// arithmetic here. These read the weights once, in place, and prefetch the next block meanwhile.
// Every thread of a parallel region makes the same calls.
#pragma once

#include "tile.h"

// A panel holds two vectors' worth of rows, feature by feature. The last may hold one.
INLINE int64_t panel_width(int64_t rows_left) { return rows_left > LANES ? 2 * LANES : LANES; }

static void pack(const float *x, int64_t rows, int64_t features, float *panels) {
#pragma omp for
  for (int64_t start = 0; start < features; start += LANES)
    for (int64_t first = 0, width; first < rows; first += width) {
      width = panel_width(rows - first);
      float *to = panels + first * features + start * width;
      for (int64_t row = 0; row < width; row++) {
        vec values = first + row < rows ? AT(x + (first + row) * features + start) : all(0);
        UNROLL for (int i = 0; i < LANES; i++) to[i * width + row] = values[i];
      }
    }
}

// out = x weight' + bias, or += if `add`. It ends without a barrier. A row's result does not depend on other rows.
static void product(const float *panels, int64_t rows, int64_t features, const float *weight, const float *bias,
                    int64_t outputs, float *out, int add) {
  int64_t tiles = round_up(rows, 2 * LANES) / (2 * LANES);
  int64_t stride = round_up(BLOCK * sizeof(float), tiles) / tiles;
#pragma omp for schedule(guided, 4) nowait
  for (int64_t start = 0; start < outputs; start += BLOCK) {
    const float *weights[BLOCK];
    for (int r = 0; r < BLOCK; r++) weights[r] = weight + least(start + r, outputs - 1) * features;
    const char *ahead = (const char *)(weights[BLOCK - 1] + features);
    for (int64_t first = 0, width; first < rows; first += width) {
      width = panel_width(rows - first);
      const float *panel = panels + first * features;
      vec sums[BLOCK][2];
      ahead = width == LANES ? tile(1, weights, panel, features, sums, ahead, stride)
                             : tile(2, weights, panel, features, sums, ahead, stride);
      for (int64_t row = 0; row < least(width, rows - first); row++) {
        float *to = out + (first + row) * outputs + start;
        for (int64_t r = 0; r < least(BLOCK, outputs - start); r++)
          to[r] = ((float *)sums[r])[row] + (bias ? bias[start + r] : 0) + (add ? to[r] : 0);
      }
    }
  }
}
