#include "batch.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace baton {
namespace {

constexpr Index kTasksPerThread = 4;
constexpr Index kMostDecodeTokens = 17;  // of a segment: a token and its drafts
constexpr Index kRowUnit = 32, kMostRows = 256;
constexpr Index kFewestKeys = 128, kSpansPerDoubling = 8;

bool divides(const Batch::Indices& starts, std::size_t parts, Index total) {
  return starts.size() == parts + 1 && starts.front() == 0 && starts.back() == total &&
         std::is_sorted(starts.begin(), starts.end());
}

// The size of the even parts, each a multiple of `unit` and about `most` at most, that cover `total`.
Index even_part(Index total, Index most, Index unit) {
  const Index parts = (total + most - 1) / most;
  return round_up((total + parts - 1) / parts, unit);
}

// The length of the span that starts so many keys after a token's first. Spans grow, so a long context has few.
Index span_keys(Index offset) {
  Index keys = kFewestKeys;
  while (2 * keys * kSpansPerDoubling <= offset) keys *= 2;
  return keys;
}

}  // namespace

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

Batch::Batch(Shape shape, Indices positions, Indices slots, Indices query_starts, Indices page_starts, Indices pages,
             const Indices& kv_lengths, Indices sequence_positions)
    : shape_(shape),
      positions_(std::move(positions)),
      slots_(std::move(slots)),
      query_starts_(std::move(query_starts)),
      page_starts_(std::move(page_starts)),
      pages_(std::move(pages)),
      sequence_positions_(std::move(sequence_positions)) {
  require(shape.heads > 0 && shape.kv_heads > 0 && shape.heads % shape.kv_heads == 0,
          "heads must be a multiple of kv_heads");
  require(shape.head_size > 0 && shape.head_size % 2 == 0, "head_size must be even");
  require(shape.page_size > 0, "page_size must be positive");
  require(shape.planes == 1 || shape.planes == 2, "planes must be 1 or 2");
  require(slots_.size() == positions_.size() && sequence_positions_.size() == positions_.size(),
          "slots, positions and sequence_positions must have the same length");
  require(divides(query_starts_, kv_lengths.size(), positions_.size()),
          "query_starts must divide the tokens among the sequences");
  require(divides(page_starts_, kv_lengths.size(), pages_.size()),
          "page_starts must divide the pages among the sequences");
  for (std::size_t s = 0; s < kv_lengths.size(); ++s) {
    const Index length = kv_lengths[s], first = query_starts_[s], end = query_starts_[s + 1];
    require(end - first <= length && length <= (page_starts_[s + 1] - page_starts_[s]) * shape.page_size,
            "kv_lengths must count a sequence's new tokens, and fit in its pages");
    for (Index token = first; token < end; ++token) {
      require(positions_[token] == length - (end - token), "positions must be the last of each sequence");
    }
    longest_ = std::max(longest_, length);
  }
  for (const Index page : pages_) {
    require(page >= 0, "pages must not be negative");
    pages_needed_ = std::max(pages_needed_, page + 1);
  }
  for (const Index slot : slots_) {
    require(slot >= 0, "slots must not be negative");
    pages_needed_ = std::max(pages_needed_, slot / shape.page_size + 1);
  }
}

Layer Batch::layer(float* qkv, void* pool, Index pool_pages, Scales scales) const {
  require(pages_needed_ <= pool_pages, "pages and slots must lie within the pool");
  const Index tokens = positions_.size();
  return {shape_, tokens, positions_.data(), sequence_positions_.data(), slots_.data(), qkv, pool, scales};
}

void Batch::require_rotary(Index rows) const {
  for (const Index position : sequence_positions_) {
    require(0 <= position && position < rows, "sequence_positions must lie within the rotary table");
  }
}

Batch::Division Batch::divide(Index window, int threads) const {
  require(window >= 0, "window must not be negative");
  Division division{window ? window : longest_, {}, {}, std::vector<Index>(positions_.size() + 1)};
  const Index group = shape_.heads / shape_.kv_heads, tasks = kTasksPerThread * std::max(threads, 1);
  const Index most_rows = std::clamp<Index>(positions_.size() * shape_.heads / tasks, kRowUnit, kMostRows);

  std::vector<KeySpan> spans;
  for (std::size_t s = 0; s + 1 < query_starts_.size(); ++s) {
    const std::int32_t* pages = pages_.data() + page_starts_[s];
    const Index first = query_starts_[s], end = query_starts_[s + 1], rows = (end - first) * group;
    if (end - first > kMostDecodeTokens) {
      const Index step = even_part(rows, most_rows, kRowUnit);
      for (Index kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
        for (Index row = first * group; row < end * group; row += step) {
          division.blocks.push_back({pages, kv_head, row, std::min(row + step, end * group)});
        }
      }
      continue;
    }
    // Tokens that start at the same key share their spans, so that those keys are read once.
    const auto first_key = [&](Index token) { return std::max<Index>(positions_[token] + 1 - division.window, 0); };
    for (Index token = first, next = first; token < end; token = next) {
      while (next < end && first_key(next) == first_key(token)) ++next;
      const Index start = first_key(token), end_key = positions_[next - 1] + 1;
      for (Index key = start, part = 0; key < end_key; ++part) {
        const Index first_token = token + std::max<Index>(key - positions_[token], 0);
        const Index span_end = std::min(key + span_keys(key - start), end_key);
        spans.push_back({pages, first_token, next, key, span_end, 0, 0, part});
        for (Index each = first_token; each < next; ++each) ++division.part_starts[each + 1];
        key = span_end;
      }
    }
  }
  std::partial_sum(division.part_starts.begin(), division.part_starts.end(), division.part_starts.begin());

  const Index most_heads = std::clamp<Index>(spans.size() * shape_.kv_heads / (2 * tasks), 1, shape_.kv_heads);
  const Index step = even_part(shape_.kv_heads, most_heads, 1);
  for (KeySpan span : spans) {
    for (; span.first_kv_head < shape_.kv_heads; span.first_kv_head += step) {
      span.end_kv_head = std::min(span.first_kv_head + step, shape_.kv_heads);
      division.spans.push_back(span);
    }
  }
  return division;
}

}  // namespace baton
