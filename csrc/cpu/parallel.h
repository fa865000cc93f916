// Task loops on OpenMP, whose thread pool torch shares.
#pragma once

#include <atomic>
#include <exception>
#include <memory>

#include "simd.h"

namespace pk {

// Hands each thread runs of consecutive task numbers.
class Tasks {
 public:
  Tasks(std::atomic<int64_t>& cursor, int64_t count, int64_t grain)
      : cursor_(cursor), count_(count), grain_(grain) {}

  bool next(int64_t& task) {
    if (next_ == end_) {
      next_ = std::min(count_, cursor_.fetch_add(grain_, std::memory_order_relaxed));
      end_ = std::min(count_, next_ + grain_);
    }
    if (next_ == end_) return false;
    task = next_++;
    return true;
  }

 private:
  std::atomic<int64_t>& cursor_;
  int64_t count_, grain_, next_ = 0, end_ = 0;
};

// Runs worker(tasks) on each thread. `work` counts the values touched; it spares small calls the
// microseconds that waking a thread takes.
template <class Worker>
void parallel(int64_t count, double work, int threads, Worker worker) {
  if (count == 0) return;
  if (work < 32768 || count == 1) threads = 1;
  std::atomic<int64_t> cursor{0};
  const int64_t grain = std::max<int64_t>(1, count / (16 * threads));
  if (threads == 1) return worker(Tasks(cursor, count, count));
  std::exception_ptr failure;
  std::atomic_flag failed = ATOMIC_FLAG_INIT;
#pragma omp parallel num_threads(threads)
  try {
    worker(Tasks(cursor, count, grain));
  } catch (...) {  // an exception that left the region would abort the process
    if (!failed.test_and_set()) failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

template <class Body>
void parallel_for(int64_t count, double work, int threads, Body body) {
  parallel(count, work, threads, [&](Tasks tasks) {
    for (int64_t task; tasks.next(task);) body(task);
  });
}

// Uninitialised, cache-aligned scratch memory that only grows.
template <class T>
class Scratch {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_ || !lines_) {
      lines_.reset(new Line[ceil_div(count, 64 / sizeof(T))]);
      capacity_ = count;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

  T* zeros(int64_t count) {
    T* values = reserve(count);
    std::fill_n(values, count, T{});
    return values;
  }

 private:
  struct alignas(64) Line {
    T values[64 / sizeof(T)];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

}  // namespace pk
