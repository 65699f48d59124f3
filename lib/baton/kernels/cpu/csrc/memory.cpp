#include "memory.h"

#include <cstdlib>
#include <new>
#include <utility>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace baton {
namespace {

constexpr Index kBlockBytes = 64 << 20;

thread_local std::weak_ptr<WeightBlock> open_block;
thread_local bool collecting = false;
thread_local std::vector<std::weak_ptr<WeightBlock>> collected;

}  // namespace

std::shared_ptr<char> allocate_weight(Index bytes) {
  const bool alone = bytes > kBlockBytes / 4;
  std::shared_ptr<WeightBlock> block = alone ? nullptr : open_block.lock();
  if (char* start = block ? block->allocate(bytes) : nullptr) return {block, start};

  block = std::make_shared<WeightBlock>(alone ? bytes : kBlockBytes);
  if (!alone) open_block = block;
  if (collecting) collected.push_back(block);
  return {block, block->allocate(bytes)};
}

void collect_blocks(bool on) {
  if (on) collected.clear();
  collecting = on;
  open_block.reset();
}

std::vector<std::shared_ptr<WeightBlock>> take_finished_blocks() {
  std::vector<std::shared_ptr<WeightBlock>> finished;
  const std::shared_ptr<WeightBlock> open = open_block.lock();
  for (const auto& each : std::exchange(collected, {})) {
    const std::shared_ptr<WeightBlock> block = each.lock();
    if (block && block == open) collected.push_back(block);
    if (block && block != open) finished.push_back(block);
  }
  return finished;
}

void keep_freed_memory() {
#ifdef __GLIBC__
  // The highest values to which glibc would raise these by itself.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
#endif
}

float* scratch(Scratch kind, Index floats) {
  struct Buffer {
    void* start = nullptr;
    Index bytes = 0;
    ~Buffer() { std::free(start); }
  };
  thread_local Buffer buffers[2];
  Buffer& buffer = buffers[static_cast<int>(kind)];
  if (const Index bytes = round_up(floats * sizeof(float), kAlignment); bytes > buffer.bytes) {
    void* larger;
    if (posix_memalign(&larger, kAlignment, bytes)) throw std::bad_alloc();
    std::free(buffer.start);
    buffer.start = larger;
    buffer.bytes = bytes;
  }
  return static_cast<float*>(buffer.start);
}

}  // namespace baton
