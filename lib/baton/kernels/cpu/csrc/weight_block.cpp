#include "weight_block.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <new>
#include <system_error>

namespace baton {
namespace {

constexpr Index kHugePage = 2 << 20;
constexpr Index kSampleStride = 4096 + 8;

void check(bool succeeded, const char* call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

void write_all(int file, const char* from, Index bytes, Index offset) {
  for (Index done = 0; done < bytes;) {
    const Index written = pwrite(file, from + done, bytes - done, offset + done);
    check(written > 0 || errno == EINTR, "pwrite");
    done += std::max<Index>(written, 0);
  }
}

// Fills the page tables now, and not in the first step. Unlike MADV_HUGEPAGE, MADV_COLLAPSE gives shared memory huge
// pages with the system's default settings. An older kernel refuses either call, which only costs speed.
void populate([[maybe_unused]] char* start, [[maybe_unused]] Index bytes) {
#ifdef __linux__
  constexpr int kPopulateRead = 22, kCollapse = 25;  // Older headers lack these.
  for (Index offset = 0; offset + kHugePage <= bytes; offset += kHugePage) {
    if (madvise(start + offset, kHugePage, kCollapse) && errno != EAGAIN) break;
  }
  madvise(start, bytes, kPopulateRead);
#endif
}

}  // namespace

WeightBlock::Region::Region(Index bytes) : mapped(round_up(bytes, kHugePage) + kHugePage) {
  mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  start = reinterpret_cast<char*>(round_up(reinterpret_cast<Index>(mapping), kHugePage));
}

WeightBlock::Region::~Region() { munmap(mapping, mapped); }

char* WeightBlock::Region::map(int file, Index bytes) const {
  check(mmap(start, bytes, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED, "mmap");
  populate(start, bytes);
  return start;
}

WeightBlock::WeightBlock(Index capacity) : region_(capacity), capacity_(round_up(capacity, kAlignment)) {
#ifdef MADV_HUGEPAGE
  madvise(region_.start, capacity, MADV_HUGEPAGE);
#endif
}

WeightBlock::~WeightBlock() {
  if (file_ >= 0) close(file_);
}

char* WeightBlock::allocate(Index bytes) {
  if (used_ + bytes > capacity_) return nullptr;
  char* start = region_.start + used_;
  used_ += round_up(bytes, kAlignment);
  return start;
}

Index WeightBlock::shared_bytes() const { return round_up(used_, sysconf(_SC_PAGESIZE)); }

std::uint64_t WeightBlock::digest() const {
  std::uint64_t digest = used_, word;
  for (Index offset = 0; offset < used_; offset += kSampleStride) {
    std::memcpy(&word, region_.start + offset, sizeof word);
    digest = (digest ^ digest >> 32 ^ word) * 0x9e3779b97f4a7c15;
  }
  return digest;
}

void WeightBlock::copy_to(int file) const {
  const Index bytes = shared_bytes();
  check(ftruncate(file, bytes) == 0, "ftruncate");
  // Only a range with a page in it can be collapsed, and a full one would have to be copied again.
  for (Index offset = 0; offset < bytes; offset += kHugePage) write_all(file, region_.start + offset, 1, offset);
  Region(bytes).map(file, bytes);
  write_all(file, region_.start, bytes, 0);
}

int WeightBlock::replace_with(int file) {
  const Index bytes = shared_bytes();
  struct stat status;
  check(fstat(file, &status) == 0, "fstat");
  if (status.st_size != bytes || std::memcmp(Region(bytes).map(file, bytes), region_.start, bytes)) return -1;
  check((file_ = fcntl(file, F_DUPFD_CLOEXEC, 0)) >= 0, "fcntl");
  try {
    region_.map(file, bytes);
  } catch (const std::system_error&) {
    throw std::bad_alloc();  // The private memory may be gone too, so the load cannot go on.
  }
  madvise(region_.start + bytes, round_up(bytes, kHugePage) - bytes, MADV_DONTNEED);  // the rest of its last huge page
  return file_;
}

}  // namespace baton
