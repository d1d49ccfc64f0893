// CPU multithreading: work partitioning, and the single-thread group.
#pragma once
#include <cstdint>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "common/simd.h"

namespace sdm {
namespace {

// The thread group that consists of one CPU thread (see common/thread_group.h).
struct SingleThread {
  static constexpr int rank = 0;
  static constexpr int size = 1;

  template <class T>
  static T sum(T value) {
    return value;
  }

  template <class T>
  static T max(T value) {
    return value;
  }

  static void sync() {}
  static void add(int* counter, int value) { *counter += value; }

  template <class T>
  static T sum_squares(const T* row, int64_t d) {
    using S = Simd<T>;
    // Two independent accumulators hide the FMA latency.
    typename S::Vector even = {};
    typename S::Vector odd = {};
    int64_t k = 0;
    for (; k + 2 * S::kLanes <= d; k += 2 * S::kLanes) {
      even += S::at(row + k) * S::at(row + k);
      odd += S::at(row + k + S::kLanes) * S::at(row + k + S::kLanes);
    }
    T total = S::reduce_sum(even + odd);
    for (; k < d; ++k) {
      total += row[k] * row[k];
    }
    return total;
  }
};

// Enables flush-to-zero and denormals-are-zero on this thread for the guard's lifetime. Denormals are many times slower
// on some CPUs, and never affect the kernels' results significantly.
struct FlushDenormalsGuard {
#ifdef __SSE__
  static constexpr unsigned kFlushToZero = 0x8000;
  static constexpr unsigned kDenormalsAreZero = 0x0040;
  unsigned saved_csr = _mm_getcsr();

  FlushDenormalsGuard() { _mm_setcsr(saved_csr | kFlushToZero | kDenormalsAreZero); }
  ~FlushDenormalsGuard() { _mm_setcsr(saved_csr); }
#else
  FlushDenormalsGuard() {}
#endif
};

// Calls function(0) ... function(worker_count - 1) in parallel. The partition depends only on worker_count, so results
// are bitwise reproducible.
template <class Function>
void run_parallel(int worker_count, Function function) {
  if (worker_count == 1) {
    function(0);
    return;
  }
#pragma omp parallel for num_threads(worker_count) schedule(static, 1)
  for (int worker = 0; worker < worker_count; ++worker) {
    function(worker);
  }
}

// Calls function(index, worker) for each index below `count`, with denormals flushed. Each worker gets one contiguous
// range of indices.
template <class Function>
void run_parallel_for(int64_t count, int max_workers, Function function) {
  const int worker_count = count < max_workers ? int(count) : max_workers;
  if (worker_count == 0) {
    return;
  }
  run_parallel(worker_count, [&](int worker) {
    FlushDenormalsGuard denormals_guard;
    const int64_t end = count * (worker + 1) / worker_count;
    for (int64_t index = count * worker / worker_count; index < end; ++index) {
      function(index, worker);
    }
  });
}

// Returns the number of workers, from 1 to max_workers, that get at least grain_size units of work each. The grain size
// is the minimum work that amortizes waking a thread.
inline int get_worker_count(double work, double grain_size, int64_t max_workers) {
  const double grain_count = work / grain_size;
  if (grain_count < 1) {
    return 1;
  }
  return grain_count > max_workers ? int(max_workers) : int(grain_count);
}

}  // namespace
}  // namespace sdm
