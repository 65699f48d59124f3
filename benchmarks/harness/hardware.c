// Loops that do nothing but read memory, or nothing but multiply. Each returns the bytes or operations that it did.

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define SUMS 24  // independent ones, enough to hide the latency of every unit
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#define SUMS 12
#elif defined(__aarch64__)
#define VECTOR_BYTES 16
#define SUMS 24
#else
#define VECTOR_BYTES 16
#define SUMS 12
#endif

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

typedef float Floats __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef int Ints __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));

enum { LINE_BYTES = 64, AHEAD_BYTES = 1024 };

// Results go here, so that the compiler cannot drop the work.
static volatile Floats kept_floats;
static volatile Ints kept_ints;

// Several streams at once keep more reads in flight, and the best number differs between processors.
double read_memory(const char* memory, long size, long streams) {
  const long length = size / streams / LINE_BYTES * LINE_BYTES;
  Ints seen = {0};
  for (long offset = 0; offset < length; offset += LINE_BYTES) {
    for (long stream = 0; stream < streams; ++stream) {
      const char* line = memory + stream * length + offset;
      __builtin_prefetch(line + AHEAD_BYTES);
      seen |= *(const Ints*)line;  // one load brings in the whole line
    }
  }
  kept_ints = seen;
  return (double)length * streams;
}

#define EACH_SUM _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; ++i)

double multiply_floats(long rounds) {
  const Floats factor = kept_floats * 0 + 0.5f;
  Floats sums[SUMS];
  EACH_SUM sums[i] = factor + (float)i;
  for (long round = 0; round < rounds; ++round) {
    EACH_SUM sums[i] = sums[i] * factor + factor;
  }
  EACH_SUM kept_floats = sums[i];
  return 2.0 * (VECTOR_BYTES / 4) * SUMS * rounds;
}

// Dot products of bfloat16 pairs, where the processor has them.
double multiply_pairs(long rounds) {
#ifdef __AVX512BF16__
  const __m512bh pairs = (__m512bh)_mm512_set1_epi16(0x3f00);  // 0.5
  __m512 sums[SUMS];
  EACH_SUM sums[i] = _mm512_set1_ps(i);
  for (long round = 0; round < rounds; ++round) {
    EACH_SUM sums[i] = _mm512_dpbf16_ps(sums[i], pairs, pairs);
  }
  EACH_SUM kept_floats = sums[i];
  return 2.0 * (VECTOR_BYTES / 2) * SUMS * rounds;
#else
  return 0;
#endif
}
