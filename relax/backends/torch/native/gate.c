// The gate of the MLP, silu(gate) * up, and its gradient, each in one pass over memory.
#include "vectors.h"

void gate_forward(const float *gate, const float *up, float *out, int64_t size, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t i = 0; i < size; i += LANES) AT(out + i) = AT(gate + i) * sigmoid(AT(gate + i)) * AT(up + i);
}

// `inner` holds the output's gradient on entry, and the recomputed output on return.
void gate_backward(const float *gate, const float *up, float *inner, float *of_gate, float *of_up, int64_t size,
                   int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t i = 0; i < size; i += LANES) {
    vec x = AT(gate + i), open = sigmoid(x), factor = AT(up + i), gradient = AT(inner + i);
    AT(of_gate + i) = gradient * factor * open * (1 + x * (1 - open));
    AT(of_up + i) = gradient * (x * open);
    AT(inner + i) = x * open * factor;
  }
}
