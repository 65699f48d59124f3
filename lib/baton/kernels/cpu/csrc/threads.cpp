// A step is hundreds of jobs of some tens of microseconds each. OpenMP would end each at a barrier that every thread
// must reach, so one thread without a core would stall them all. Here a helper is only an offer: the caller takes
// whatever no one else has, and waits only for helpers that have joined in. So a helper on a borrowed core can also
// leave between any two tasks, when the core's owner is back.
#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "cores.h"

namespace baton {
namespace {

constexpr int kMaxThreads = 256;
// Outlasts the Python between two kernels of a step. After it a thread sleeps.
constexpr std::chrono::microseconds kPatience{200};

// Where a thread waits for a condition on atomics.
class alignas(128) Signal {
 public:
  template <class Condition>
  void wait(Condition holds, bool yielding) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (!holds()) {
      if (std::chrono::steady_clock::now() < deadline) {
        if (yielding) std::this_thread::yield();
        continue;
      }
      std::unique_lock lock(mutex_);
      ++sleepers_;
      changed_.wait(lock, holds);
      --sleepers_;
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_{0};
};

class Pool {
 public:
  std::mutex in_use;

  void run(Index count, int threads, Task task, const void* context) {
    for (; started_ < threads; ++started_) std::thread(&Pool::help, this, started_).detach();
    for (int i = 0; i < threads; ++i) {
      shares_[i].next.store(count * i / threads, std::memory_order_relaxed);
      shares_[i].end = count * (i + 1) / threads;
    }
    task_ = task;
    context_ = context;
    error_ = nullptr;
    threads_ = threads;
    ++job_;
    for (int i = 1; i < threads; ++i) posted_[i].notify();
    work(0, threads, [] { return true; });
    threads_ = 0;
    // The caller keeps its core, because the whole step would wait for it to get the core back.
    left_.wait([&] { return joined_ == 0; }, /*yielding=*/false);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(128) Share {
    std::atomic<Index> next;
    Index end;
  };

  void help(int self) {
    for (std::uint64_t seen = 0;;) {
      posted_[self].wait([&] { return job_ != seen && self < threads_; }, /*yielding=*/true);
      // Join first and look again: then the job is either seen closed, or stays until we leave.
      ++joined_;
      seen = job_;
      if (const int threads = threads_; self < threads) {
        self < own_threads() ? work(self, threads, [] { return true; }) : work_on_borrowed_core(self, threads);
      }
      if (--joined_ == 0) left_.notify();
    }
  }

  void work_on_borrowed_core(int self, int threads) {
    const std::int64_t began = monotonic_nanoseconds();
    work(self, threads, [&] { return self < allowed_threads(began); });
    count_borrowed(monotonic_nanoseconds() - began);
  }

  // A thread's own share first, then what remains of the others'.
  template <class Condition>
  void work(int self, int threads, Condition may_run) {
    try {
      for (int i = 0; i < threads; ++i) {
        Share& share = shares_[(self + i) % threads];
        for (Index index; may_run() && (index = share.next++) < share.end;) task_(context_, index);
      }
    } catch (...) {
      std::lock_guard lock(error_mutex_);
      error_ = std::current_exception();
    }
  }

  Share shares_[kMaxThreads];
  Task task_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<std::uint64_t> job_{0};
  std::atomic<int> threads_{0};  // of the open job, or 0
  std::atomic<int> joined_{0};
  int started_ = 1;
  Signal posted_[kMaxThreads], left_;  // A job wakes only the helpers that it may use.
  std::mutex error_mutex_;
  std::exception_ptr error_;
};

}  // namespace

void run_tasks(Index count, int threads, Task task, const void* context) {
  static Pool& pool = *new Pool;  // never destroyed, as its threads never end
  threads = static_cast<int>(std::min<Index>({count, threads, kMaxThreads}));
  if (threads > own_threads()) threads = std::min(threads, allowed_threads(monotonic_nanoseconds()));
  if (std::unique_lock lock(pool.in_use, std::defer_lock); threads > 1 && lock.try_lock()) {
    return pool.run(count, threads, task, context);
  }
  for (Index index = 0; index < count; ++index) task(context, index);
}

}  // namespace baton
