// Causal attention over a pack, and its gradient. attention.py mirrors the structure.
//
// A pack is a tree of prefixes in depth-first order, so token j is seen by exactly the tokens from j up to ends[j].
// A band of neighbouring queries fills the SIMD lanes. It reads, in place, the keys that any of those queries sees.
#include <math.h>
#include <omp.h>
#include <string.h>

#include "tile.h"

#define BAND (2 * LANES)

typedef struct {
  int64_t tokens, heads, key_heads, head_size;
  double scale;
  const int64_t *ends;
  const float *query, *key, *value;  // [token, head, head size]
  float *out, *log_totals;           // The second is [head, token], with room for a band past each head's end.
  float *scores;                     // Scratch: two bands for each token and thread, and BLOCK tokens more.
  int64_t *seen;                     // Scratch: one for each token and thread.
} Attention;

typedef struct {
  int64_t first, count, size, stride, key_stride;  // `count` queries from `first`; the strides are from token to token.
  int64_t offset, keys, *seen;
  const float *key, *value;
  float *log_totals;
  vec (*scores)[2], (*spare)[2];
} Band;

static Band band_at(const Attention *a, int64_t head, int64_t first) {
  int64_t size = a->head_size, room = a->tokens + BLOCK, key_head = head / (a->heads / a->key_heads);
  Band b = {first, least(BAND, a->tokens - first), size, a->heads * size, a->key_heads * size};
  b.offset = first * b.stride + head * size;
  b.key = a->key + key_head * size, b.value = a->value + key_head * size;
  b.log_totals = a->log_totals + head * (a->tokens + BAND) + first;
  b.scores = (vec(*)[2])a->scores + omp_get_thread_num() * 2 * room, b.spare = b.scores + room;
  b.seen = a->seen + omp_get_thread_num() * a->tokens;
  for (int64_t j = 0; j < first + b.count; j++) b.seen[b.keys] = j, b.keys += a->ends[j] > first;
  return b;
}

static void to_panel(const Band *b, const float *tokens, float scale, float *panel) {
  if (b->count < BAND) memset(panel, 0, b->size * BAND * sizeof(float));
  for (int64_t q = 0; q < b->count; q++)
    for (int64_t d = 0; d < b->size; d++) panel[d * BAND + q] = tokens[b->offset + q * b->stride + d] * scale;
}

// scores[s][q] = the product of key or value s with query q of the panel.
static void compare(const Band *b, const float *rows, const float *panel, vec (*scores)[2]) {
  for (int64_t s = 0; s < b->keys; s += BLOCK) {
    const float *block[BLOCK];
    for (int r = 0; r < BLOCK; r++) block[r] = rows + b->seen[least(s + r, b->keys - 1)] * b->key_stride;
    tile(2, block, panel, b->size, scores + s, (const char *)panel, 0);
  }
}

static void score(const Attention *a, const Band *b) {
  float panel[b->size * BAND];
  to_panel(b, a->query, a->scale, panel);
  compare(b, b->key, panel, b->scores);
  ivec places;
  for (int i = 0; i < LANES; i++) places[i] = b->first + i;
  for (int64_t s = 0; s < b->keys; s++) {
    int32_t from = b->seen[s], to = a->ends[from];
    if (from <= b->first && to >= b->first + BAND) continue;
    for (int v = 0; v < 2; v++) {
      ivec visible = (places + v * LANES >= from) & (places + v * LANES < to);
      b->scores[s][v] = choose(visible, b->scores[s][v], all(-INFINITY));
    }
  }
}

// Query q gets the sum of weights[s][q] times row s, times factors[q].
static void gather(const Band *b, const float *rows, vec (*weights)[2], const vec *factors, float *tokens) {
  for (int64_t d = 0; d < b->size; d += 4) {
    vec kept[4][2] = {0}, sums[4][2];
    for (int64_t s = 0; s < b->keys; s++) {
      const float *row = rows + b->seen[s] * b->key_stride + d;
      vec low = weights[s][0], high = weights[s][1];
      UNROLL for (int r = 0; r < 4; r++) kept[r][0] += row[r] * low, kept[r][1] += row[r] * high;
    }
    UNROLL for (int r = 0; r < 4; r++) sums[r][0] = kept[r][0] * factors[0], sums[r][1] = kept[r][1] * factors[1];
    for (int64_t q = 0; q < b->count; q++) {
      UNROLL for (int r = 0; r < 4; r++) tokens[b->offset + q * b->stride + d + r] = ((float *)sums[r])[q];
    }
  }
}

INLINE void scatter_by(int width, const Band *b, const float *tokens, vec (*weights)[2], float *rows) {
  for (int64_t s = 0; s < b->keys; s++)
    for (int64_t d = 0; d < b->size; d += width * LANES) {
      float *row = rows + b->seen[s] * b->size + d;
      vec kept[64 / LANES];
      UNROLL for (int v = 0; v < width; v++) kept[v] = AT(row + v * LANES);
      for (int64_t q = 0; q < b->count; q++) {
        float weight = ((float *)weights[s])[q];
        UNROLL for (int v = 0; v < width; v++) kept[v] += weight * AT(tokens + q * b->size + d + v * LANES);
      }
      UNROLL for (int v = 0; v < width; v++) AT(row + v * LANES) = kept[v];
    }
}

// Row s gains the sum of weights[s][q] times query q, times the scale.
static void scatter(const Band *b, const float *tokens, float scale, vec (*weights)[2], float *rows) {
  float near[BAND * b->size];
  for (int64_t q = 0; q < b->count; q++)
    for (int64_t d = 0; d < b->size; d += LANES)
      AT(near + q * b->size + d) = AT(tokens + b->offset + q * b->stride + d) * scale;
  if (b->size % 64)
    scatter_by(1, b, near, weights, rows);
  else
    scatter_by(64 / LANES, b, near, weights, rows);
}

void attention_forward(const Attention *a, int threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
  for (int64_t head = 0; head < a->heads; head++)
    for (int64_t first = 0; first < a->tokens; first += BAND) {
      Band b = band_at(a, head, first);
      score(a, &b);
      vec factors[2];
      for (int v = 0; v < 2; v++) {
        vec peak = all(-0x1p120f), sum = {0};
        for (int64_t s = 0; s < b.keys; s++) peak = choose(b.scores[s][v] > peak, b.scores[s][v], peak);
        for (int64_t s = 0; s < b.keys; s++) sum += b.scores[s][v] = exponential(b.scores[s][v] - peak);
        for (int i = 0; i < LANES; i++) b.log_totals[v * LANES + i] = peak[i] + logf(sum[i]);
        factors[v] = 1 / sum;
      }
      gather(&b, b.value, b.scores, factors, a->out);
    }
}

// `of_key` and `of_value` are [query head, token, head size]. One thread owns a head, so sums have a fixed order.
void attention_backward(const Attention *a, const float *of_out, float *of_query, float *of_key, float *of_value,
                        int threads) {
  int64_t size = a->head_size, whole = a->tokens * size;
  const vec factors[2] = {all(a->scale), all(a->scale)};
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t head = 0; head < a->heads; head++) {
    memset(of_key + head * whole, 0, whole * sizeof(float));
    memset(of_value + head * whole, 0, whole * sizeof(float));
    for (int64_t first = 0; first < a->tokens; first += BAND) {
      Band b = band_at(a, head, first);
      float panel[size * BAND], along[BAND] = {0};
      score(a, &b);
      to_panel(&b, of_out, 1, panel);
      compare(&b, b.value, panel, b.spare);
      for (int64_t q = 0, at = b.offset; q < b.count; q++, at += b.stride)
        along[q] = dot(of_out + at, a->out + at, size);
      for (int64_t s = 0; s < b.keys; s++)
        for (int v = 0; v < 2; v++) {
          b.scores[s][v] = exponential(b.scores[s][v] - AT(b.log_totals + v * LANES));
          b.spare[s][v] = b.scores[s][v] * (b.spare[s][v] - AT(along + v * LANES));
        }
      gather(&b, b.key, b.spare, factors, of_query);
      scatter(&b, a->query, a->scale, b.spare, of_key + head * whole);
      scatter(&b, of_out, 1, b.scores, of_value + head * whole);
    }
  }
}
