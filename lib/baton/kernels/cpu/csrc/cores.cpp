#include "cores.h"

#include <time.h>

#include <atomic>
#include <limits>

namespace baton {
namespace {

using Word = std::atomic<std::int64_t>;

struct alignas(128) Header {
  std::int64_t cores, workers;
};

struct alignas(128) Row {
  std::int64_t threads;
  Word held_until, may_borrow;
  alignas(64) Word borrowed_nanoseconds;  // It changes often, so it is not on the line that other workers poll.
};

static_assert(Word::is_always_lock_free && sizeof(Row) == 128);

const Header* header = nullptr;
Row *rows = nullptr, *own_row = nullptr;
int own_ranks = 1, own = std::numeric_limits<int>::max();

}  // namespace

void join_core_table(void* table, int worker, int ranks) {
  header = static_cast<Header*>(table);
  rows = static_cast<Row*>(table) + 1;
  own_row = rows + worker;
  own_ranks = ranks;
  own = own_row->threads / ranks;
}

int own_threads() { return own; }

// The cores that no worker holds are divided evenly among the borrowers. The first ones get any that are left over.
int allowed_threads(std::int64_t nanoseconds) {
  if (!header) return own;
  int idle = header->cores, borrowers = 0, place = -1;
  for (const Row* row = rows; row < rows + header->workers; ++row) {
    if (row->held_until.load(std::memory_order_relaxed) <= nanoseconds) continue;
    idle -= row->threads;
    if (!row->may_borrow.load(std::memory_order_relaxed)) continue;
    if (row == own_row) place = borrowers;
    ++borrowers;
  }
  if (place < 0 || idle <= 0) return own;
  return own + (idle / borrowers + (place < idle % borrowers)) / own_ranks;
}

void count_borrowed(std::int64_t nanoseconds) {
  own_row->borrowed_nanoseconds.fetch_add(nanoseconds, std::memory_order_relaxed);
}

std::int64_t monotonic_nanoseconds() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * std::int64_t{1'000'000'000} + time.tv_nsec;
}

}  // namespace baton
