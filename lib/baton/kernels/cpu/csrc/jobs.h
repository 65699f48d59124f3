// What the binding asks of an instruction set's kernels.
//
// Only plain data belongs here. An inline function would be compiled once per instruction set under one name, and the
// linker could hand the AVX-512 copy to everyone. For the same reason the kernels use no templates of the standard
// library.
#pragma once

#include <cstdint>

namespace baton {

using Index = std::int64_t;

// A weight as a checkpoint has it. With `up`, `weight` is the gate, and `bias` is the gate's and then up's.
struct Unpacked {
  const void* weight;
  const void* up;
  const float* bias;
  const float* scales;  // of Float8 only: for each output, one for every 128 inputs. Likewise the gate's, then up's.
};

struct Packed {
  char* panels;
  Index outputs, inputs;
  bool gated;
  bool gelu;  // The gate's activation is GELU in its tanh form, and not SiLU.
};

struct Norm {
  const float* weight;
  float eps;
};

struct Shape {
  Index heads, kv_heads, head_size, page_size;
  Index planes;  // 2, or 1 where the keys are also the values
};

// What a layer's keys and values are divided by as they are stored.
struct Scales {
  float keys, values;
};

// Each position has the cosines of `size` / 2 angles, and then their sines. They rotate a head's first `size` values.
struct Rotary {
  const float* table;
  Index size;
};

// One layer's view of a step. A token's row of `qkv` has its query heads, then its key heads, then its value heads.
struct Layer {
  Shape shape;
  Index tokens;
  const std::int32_t* positions;           // from the start of the block table
  const std::int32_t* sequence_positions;  // from the start of the sequence
  const std::int32_t* slots;
  float* qkv;
  void* pool;
  Scales scales;
};

// Queries of one sequence that share a KV head. Row r is query head r % group of token r / group.
struct QueryBlock {
  const std::int32_t* pages;
  Index kv_head, first_row, end_row;
};

// Some of the keys that one token sees, for all of its heads.
struct KeySpan {
  const std::int32_t* pages;
  Index token, first_key, end_key;
};

// A token is either in blocks (prefill) or in spans (decode). Its spans are adjacent.
struct AttentionWork {
  Index window;        // never 0
  float soft_cap;      // or 0
  const float* sinks;  // a score for each head, or null
  const QueryBlock* blocks;
  Index block_count;
  const KeySpan* spans;
  Index span_count;
};

// The kernels of one instruction set, for one storage type.
struct Kernels {
  Index (*packed_bytes)(const Packed&);
  void (*pack)(const Packed&, const Unpacked&, int threads);
  void (*unpack_row)(const Packed&, Index row, float* out);
  // `addend` may be null. Its rows are laid out as the bias is, and are added with it.
  void (*linear)(const Packed&, const float* x, const float* addend, Index rows, float* out, int threads);
  void (*add_norm)(float* residual, const float* update, Norm, Index rows, Index size, float* out, int threads);
  void (*store)(const Layer&, Rotary, Norm query_norm, Norm key_norm, int threads);
  void (*attend)(const Layer&, const AttentionWork&, float* out, int threads);
};

struct Level {
  Kernels float32, bfloat16, float16, float8;
};

extern const Level kAvx512, kAvx2, kPortable;

}  // namespace baton
