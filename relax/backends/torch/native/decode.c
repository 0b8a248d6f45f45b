// One new token for each row, through a layer of the Llama family. step.py mirrors the structures.
#include <math.h>
#include <string.h>

#include "product.h"

enum { PAGE = 16 };  // PAGE_TOKENS in pages.py.

typedef struct {
  int64_t rows, hidden, inner, heads, key_heads, head_size, table_width;
  double epsilon, scale;
  const int64_t *positions;
  const int64_t *table;  // Each row's pages.
  const float *cos, *sin;
  float *x;
  float *flat, *panels, *query, *key, *value, *gate, *up;  // Scratch.
} Step;

typedef struct {
  const float *attention_norm, *q, *k, *v, *o, *q_bias, *k_bias, *v_bias, *o_bias, *q_norm, *k_norm;
  const float *mlp_norm, *gate, *up, *down;
  float *keys, *values;  // [page, key head, PAGE, head size]
} Layer;

static void normalize(const float *x, const float *weight, int64_t size, float epsilon, float *out) {
  float scale = 1 / sqrtf(dot(x, x, size) / size + epsilon);
  for (int64_t i = 0; i < size; i += LANES) AT(out + i) = AT(x + i) * scale * AT(weight + i);
}

static void pack_normalized(const Step *s, const float *weight) {
#pragma omp for
  for (int64_t row = 0; row < s->rows; row++)
    normalize(s->x + row * s->hidden, weight, s->hidden, s->epsilon, s->flat + row * s->hidden);
  pack(s->flat, s->rows, s->hidden, s->panels);
}

static void encode_position(const Step *s, int64_t row, const float *norm, float *head) {
  int64_t half = s->head_size / 2;
  const float *cos = s->cos + row * s->head_size, *sin = s->sin + row * s->head_size;
  if (norm) normalize(head, norm, s->head_size, s->epsilon, head);
#pragma omp simd
  for (int64_t i = 0; i < half; i++) {
    float low = head[i], high = head[half + i];
    head[i] = low * cos[i] - high * sin[i];
    head[half + i] = high * cos[i] + low * sin[i];
  }
}

typedef struct {
  const int64_t *pages;
  int64_t key_head, span;
} Path;

INLINE int64_t place(const Step *s, Path path, int64_t position) {
  return ((path.pages[position / PAGE] * s->key_heads + path.key_head) * PAGE + position % PAGE) * s->head_size;
}

// One head, a stretch of keys at a time. `width` vectors of the result stay in registers.
INLINE void attend(int width, const Step *s, const Layer *layer, Path path, int64_t at) {
  const float *query = s->query + at;
  float *out = s->flat + at;
  int cold = at / s->head_size % (s->heads / s->key_heads) == 0;  // The first head to read these keys.
  enum { STRETCH = 256 };
  int64_t size = s->head_size;
  float weights[STRETCH], peak = -INFINITY, sum = 0;
  memset(out, 0, size * sizeof(float));
  for (int64_t start = 0, count; start < path.span; start += count) {
    count = least(STRETCH, path.span - start);
    int64_t places[STRETCH];
    for (int64_t t = 0; t < count; t++) places[t] = t % PAGE ? places[t - 1] + size : place(s, path, start + t);
    float before = peak;
    for (int64_t t = 0; t < count; t++) {
      vec products = {0};
      // The processor's own prefetching does not follow the jump from one page to the next.
      for (int64_t d = 0; cold && d < size; d += 64 / sizeof(float)) {
        __builtin_prefetch(layer->keys + places[least(t + PAGE, count - 1)] + d);
        __builtin_prefetch(layer->values + places[t] + d, 0, 2);
      }
      for (int64_t d = 0; d < size; d += width * LANES) {
        const float *key = layer->keys + places[t] + d;
        UNROLL for (int v = 0; v < width * LANES; v += LANES) products += AT(query + d + v) * AT(key + v);
      }
      weights[t] = total(products) * (float)s->scale;
      peak = weights[t] > peak ? weights[t] : peak;
    }
    for (int64_t t = count; t % LANES; t++) weights[t] = -INFINITY;
    vec added = {0};
    for (int64_t t = 0; t < count; t += LANES) added += AT(weights + t) = exponential(AT(weights + t) - peak);
    float fade = expf(before - peak);
    sum = sum * fade + total(added);
    for (int64_t d = 0; d < size; d += width * LANES) {
      vec kept[64 / LANES];
      UNROLL for (int v = 0; v < width; v++) kept[v] = AT(out + d + v * LANES) * fade;
      for (int64_t t = 0; t < count; t++) {
        UNROLL for (int v = 0; v < width; v++) kept[v] += weights[t] * AT(layer->values + places[t] + d + v * LANES);
      }
      UNROLL for (int v = 0; v < width; v++) AT(out + d + v * LANES) = kept[v];
    }
  }
  for (int64_t d = 0; d < size; d += LANES) AT(out + d) /= sum;
}

static void attend_any(const Step *s, const Layer *layer, Path path, int64_t at) {
  if (s->head_size % 64)
    attend(1, s, layer, path, at);
  else
    attend(64 / LANES, s, layer, path, at);
}

static void attention(const Step *s, const Layer *layer) {
  int64_t size = s->head_size, group = s->heads / s->key_heads;
#pragma omp for collapse(2) schedule(guided, 2)
  for (int64_t key_head = 0; key_head < s->key_heads; key_head++)
    for (int64_t row = 0; row < s->rows; row++) {
      Path path = {s->table + row * s->table_width, key_head, s->positions[row] + 1};
      int64_t own = row * s->key_heads + key_head, newest = place(s, path, s->positions[row]);
      encode_position(s, row, layer->k_norm, s->key + own * size);
      memcpy(layer->keys + newest, s->key + own * size, size * sizeof(float));
      memcpy(layer->values + newest, s->value + own * size, size * sizeof(float));
      for (int64_t at = own * group * size; at < (own + 1) * group * size; at += size) {
        encode_position(s, row, layer->q_norm, s->query + at);
        attend_any(s, layer, path, at);
      }
    }
}

// Attention alone, from `query` to `flat`, for other architectures. The newest keys are already in the pages.
void decode_attention(const Step *s, float *keys, float *values, int threads) {
  Layer layer = {.keys = keys, .values = values};
  int64_t group = s->heads / s->key_heads;
#pragma omp parallel for collapse(2) schedule(guided, 2) num_threads(threads)
  for (int64_t head = 0; head < s->heads; head += group)
    for (int64_t row = 0; row < s->rows; row++) {
      Path path = {s->table + row * s->table_width, head / group, s->positions[row] + 1};
      for (int64_t i = 0; i < group; i++) attend_any(s, &layer, path, (row * s->heads + head + i) * s->head_size);
    }
}

void decode_layer(const Step *s, const Layer *layer, int threads) {
  int64_t rows = s->rows, hidden = s->hidden, queries = s->heads * s->head_size, keys = s->key_heads * s->head_size;
#pragma omp parallel num_threads(threads)
  {
    pack_normalized(s, layer->attention_norm);
    product(s->panels, rows, hidden, layer->q, layer->q_bias, queries, s->query, 0);
    product(s->panels, rows, hidden, layer->k, layer->k_bias, keys, s->key, 0);
    product(s->panels, rows, hidden, layer->v, layer->v_bias, keys, s->value, 0);
#pragma omp barrier
    attention(s, layer);
    pack(s->flat, rows, queries, s->panels);
    product(s->panels, rows, queries, layer->o, layer->o_bias, hidden, s->x, 1);
#pragma omp barrier
    pack_normalized(s, layer->mlp_norm);
    product(s->panels, rows, hidden, layer->gate, 0, s->inner, s->gate, 0);
    product(s->panels, rows, hidden, layer->up, 0, s->inner, s->up, 0);
#pragma omp barrier
#pragma omp for
    for (int64_t i = 0; i < rows * s->inner; i += LANES) AT(s->gate + i) *= sigmoid(AT(s->gate + i)) * AT(s->up + i);
    pack(s->gate, rows, s->inner, s->panels);
    product(s->panels, rows, s->inner, layer->down, 0, hidden, s->x, 1);
  }
}

void decode_head(const Step *s, const float *norm, const float *weight, int64_t vocabulary, float *logits,
                 int threads) {
#pragma omp parallel num_threads(threads)
  {
    pack_normalized(s, norm);
    product(s->panels, s->rows, s->hidden, weight, 0, vocabulary, logits, 0);
  }
}
