// Vectors of floats, in the notation that GCC and Clang share.
#pragma once

#include <stdint.h>

#if !defined(__AVX2__) || !defined(__FMA__)
#error "the kernels need a processor with AVX2 and FMA"
#endif

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

// Forces a value into a register at this point. GCC would otherwise hoist all loads, and then run out of registers.
#if LANES == 8 || defined(__AVX512F__)
#define PIN(value) __asm__ volatile("" : "+v"(value))
#else
#define PIN(value)
#endif

#define AT(pointer) (*(vec *)(pointer))

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

INLINE vec all(float value) { return value - (vec){0}; }

INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

INLINE float total(vec values) {
  typedef float four __attribute__((vector_size(16)));
  union { vec whole; four parts[LANES / 4]; } split = {values};
  four sum = split.parts[0];
  UNROLL for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// e^x as 2^n e^r, with |r| <= ln(2) / 2, where eight terms of the series reach a float's precision. NaN stays NaN.
INLINE vec exponential(vec x) {
  ivec vanishes = x < -87.0f;
  x = choose(x > 88.0f, all(88), choose(vanishes, all(0), x));
  vec shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;  // The sum's low bits hold n.
  vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f, series = all(1.0f / 5040);
  const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLL for (int i = 0; i < 7; i++) series = series * r + terms[i];
  return choose(vanishes, all(0), series * (vec)((((ivec)shifted + 127) & 0xff) << 23));
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

INLINE float dot(const float *a, const float *b, int64_t size) {
  vec sum = {0};
  for (int64_t i = 0; i < size; i += LANES) sum += AT(a + i) * AT(b + i);
  return total(sum);
}
