// SIMD vectors of SDM_VECTOR_BYTES, the width of the target instruction set.
#pragma once
#include <cstdint>

namespace sdm {
namespace {

constexpr int kCacheLineBytes = 64;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t divisor) { return ceil_div(value, divisor) * divisor; }

// Prefetches array[index] into the L2 cache. The index may be out of bounds.
template <class T>
inline __attribute__((always_inline)) void prefetch(const T* array, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(array) + index * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*rw=*/0, /*locality=*/2);
}

template <class T>
struct Simd {
  // Arithmetic on a Vector is elementwise. It requires only the alignment of T.
  typedef T Vector __attribute__((vector_size(SDM_VECTOR_BYTES), aligned(sizeof(T)), may_alias));
  static constexpr int kLanes = SDM_VECTOR_BYTES / sizeof(T);

  // Returns a reference to the kLanes values starting at `first`, for an unaligned load or store.
  static Vector& at(T* first) { return *reinterpret_cast<Vector*>(first); }
  static const Vector& at(const T* first) { return *reinterpret_cast<const Vector*>(first); }

  static Vector max(Vector p, Vector q) { return p > q ? p : q; }

  static T reduce_sum(Vector vector) {
    return reduce(vector, [](T p, T q) { return p + q; });
  }

  static T reduce_max(Vector vector) {
    return reduce(vector, [](T p, T q) { return p > q ? p : q; });
  }

 private:
  // Horizontal tree reduction: combines the upper half of the lanes with the lower half until one lane remains.
  template <class BinaryOp>
  static T reduce(Vector vector, BinaryOp op) {
    T lanes[kLanes];
    at(lanes) = vector;
#pragma GCC unroll 4
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int k = 0; k < half; ++k) {
        lanes[k] = op(lanes[k], lanes[k + half]);
      }
    }
    return lanes[0];
  }
};

}  // namespace
}  // namespace sdm
