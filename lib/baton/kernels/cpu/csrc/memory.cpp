#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <new>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace baton {
namespace {

constexpr Index kAlignment = 128;
constexpr Index kHugePage = 2 << 20;
constexpr Index kBlockBytes = 64 << 20;  // what no weight touches takes no memory

Index round_up(Index size, Index unit) { return (size + unit - 1) / unit * unit; }

std::shared_ptr<char> map_block(Index bytes) {
  const Index mapped = bytes + kHugePage;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  char* aligned = reinterpret_cast<char*>(round_up(reinterpret_cast<Index>(start), kHugePage));
#ifdef MADV_HUGEPAGE
  madvise(aligned, bytes, MADV_HUGEPAGE);
#endif
  return {aligned, [=](char*) { munmap(start, mapped); }};
}

}  // namespace

std::shared_ptr<char> allocate_weight(Index bytes) {
  static std::mutex mutex;
  static std::weak_ptr<char> open_block;
  static Index used;
  if (bytes > kBlockBytes / 4) return map_block(bytes);

  std::lock_guard lock(mutex);
  std::shared_ptr<char> block = open_block.lock();
  if (!block || used + bytes > kBlockBytes) {
    open_block = block = map_block(kBlockBytes);
    used = 0;
  }
  char* start = block.get() + used;
  used += round_up(bytes, kAlignment);
  return {block, start};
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
