// What the binding asks of an instruction set's kernels.
//
// Only plain data belongs here. An inline function would be compiled once per instruction set under one name, and the
// linker could hand the AVX-512 copy to everyone. For the same reason the kernels use no templates of the standard
// library.
#pragma once

#include <cstdint>

namespace baton {

using Index = std::int64_t;

// Internal linkage, since each instruction set compiles its own.
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Activation {
  enum Kind { kNone, kRelu2, kSilu, kGeluTanh, kClampedSwiGlu } kind;  // From kSilu on they are gated.
  float alpha, limit;                                                  // of kClampedSwiGlu
};

enum class ScaleType { kFloat32, kBfloat16, kFloat16, kE4M3, kE8M0 };

// A weight as Python has it, by rows. If it is gated, up's rows follow the gate's. All but `weight` may be null.
struct Unpacked {
  const void* weight;
  const float* bias;
  const void* scales;  // One for each group. Those of Float8 are floats.
  const std::uint8_t* zeros;
  const float* row_scales;
};

struct Packed {
  char* panels;
  Index outputs, inputs;
  Activation activation;
  bool gated;
  bool batch_invariant;  // A row's sum is rounded alike, whatever the number of rows.
  Index group_size;      // of inputs that share a scale. For Float8 it is 128, or all the inputs.
  // The rest is for quantized weights, as in quantized.py.
  ScaleType scale_type;
  bool has_bias, has_zeros, has_row_scales;
};

// One call of a linear layer.
struct GemmArgs {
  const float* x;  // as `prepare` leaves it
  Index rows;
  const float* addend;  // or null. Its rows are laid out as the bias is, and are added with it.
  float* out;
};

// The linear kernels of one instruction set, for one kind of weight.
struct LinearKernels {
  Index (*packed_bytes)(const Packed&);
  void (*pack)(const Packed&, const Unpacked&, int threads);
  void (*unpack_row)(const Packed&, Index row, float* out);
  // Turns a row of inputs into `prepared_size` floats' worth of what the product reads. Null if it reads them as is.
  void (*prepare)(const Packed&, const float* x, float* prepared);
  Index (*prepared_size)(const Packed&);
  // A product is this many tasks, which may run on any threads.
  Index (*task_count)(const Packed&, Index rows);
  void (*run_task)(const Packed&, const GemmArgs&, Index task);
  // For a size that depends on the values. `packed_bytes` then gives the same, but only once they are packed.
  Index (*measure)(const Packed&, const Unpacked&, int threads) = nullptr;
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

// Some keys of some KV heads, for adjacent tokens of one sequence. Each token sees those up to its own position.
struct KeySpan {
  const std::int32_t* pages;
  Index first_token, end_token, first_key, end_key, first_kv_head, end_kv_head;
  Index part;  // which of each token's partial results it gives
};

// A token is either in blocks (prefill) or in spans (decode).
struct AttentionWork {
  Index window;        // never 0
  float soft_cap;      // or 0
  const float* sinks;  // a score for each head, or null
  const QueryBlock* blocks;
  Index block_count;
  const KeySpan* spans;
  Index span_count;
  const Index* part_starts;  // of each token's partial results, and their end
};

// [tokens, groups, size], where only the last dimension is contiguous.
struct Strided {
  const float* start;
  Index token_stride, group_stride;
};

// One recurrent layer's view of a step. The names are those of recurrent.py. Mamba-2's `beta` starts at null.
struct RecurrentLayer {
  Index groups, heads, key_size, value_size, conv_size;
  Strided queries, keys, values, gate, dt, beta;
  const float *conv_weight, *conv_bias, *rate, *dt_bias, *skip, *norm_weight;
  float eps, dt_min, dt_max;
  float* states;
};

// As `StateMetadata`, with each token's sequence.
struct StatePlan {
  Index sequences, tokens;
  const std::int32_t *query_starts, *sources, *targets, *sequence_of;
};

// The kernels of one instruction set, for one storage type.
struct Kernels {
  LinearKernels linear;
  void (*add_norm)(float* residual, const float* update, float update_scale, Norm, Index rows, Index size, float* out,
                   int threads);
  void (*mul_sigmoid)(float* x, const float* gate, Index rows, Index size, int threads);
  void (*recur)(const RecurrentLayer&, const StatePlan&, float* out, int threads);
  void (*store)(const Layer&, Rotary, Norm query_norm, Norm key_norm, int threads);
  void (*attend)(const Layer&, const AttentionWork&, float* out, int threads);
};

struct ByGroupSize {
  LinearKernels fits[3];  // for groups that are multiples of 16, of 32 and of 64
};

struct QuantizedKernels {
  ByGroupSize exact;
  ByGroupSize dynamic;  // These quantize the activations, if the level gains by that.
};

struct Level {
  Kernels float32, bfloat16, float16, float8;
  LinearKernels compressed_bfloat16;       // The inputs must be a multiple of 4. Some levels do not compress.
  LinearKernels amd_float8;                // It may be faster on AMD's processors, and slower on Intel's.
  QuantizedKernels int8, int4, fp4;
  ByGroupSize wide_int8;  // Activations keep 15 bits.
};

extern const Level kAvx512, kAvx2, kPortable;

}  // namespace baton
