// The inner loop of a matrix product.
#pragma once

#include "vectors.h"

#define BLOCK 6  // Rows of weights in a block. With two vectors of sums each, they fill the registers.

// sums[r] = row r of the weights times a panel that is one or two vectors wide. Meanwhile it prefetches from `ahead`.
INLINE const char *tile(int vectors, const float *const *weights, const float *panel, int64_t features,
                        vec sums[][2], const char *ahead, int64_t stride) {
  vec kept[BLOCK][2] = {0};
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < features; k++, panel += vectors * LANES, ahead += stride) {
    __builtin_prefetch(ahead, 0, 2);
    vec x[2];
    UNROLL for (int v = 0; v < vectors; v++) x[v] = AT(panel + v * LANES);
    UNROLL for (int r = 0; r < BLOCK; r++) {
      vec weight = all(weights[r][k]);
      PIN(weight);
      UNROLL for (int v = 0; v < vectors; v++) {
        vec sum = kept[r][v] + weight * x[v];
        PIN(sum);
        kept[r][v] = sum;
      }
    }
  }
  UNROLL for (int r = 0; r < BLOCK; r++) {
    UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = kept[r][v];
  }
  return ahead;
}
