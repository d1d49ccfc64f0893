// The innermost CPU loops: the GEMM microkernel, and GEMV on a group of rows.
#pragma once
#include "common/simd.h"
#include "common/simd_transpose.h"
#include "common/thread_group.h"

namespace sdm {
namespace {

// The microkernel's tile is kBlockRows x kPanelColumns, or two vectors per row. Its accumulators occupy 24 of AVX-512's
// 32 registers, or 12 of the 16 in narrower instruction sets.
constexpr int kBlockRows = SDM_VECTOR_BYTES == 64 ? 12 : 6;
template <class T>
constexpr int kPanelColumns = 2 * Simd<T>::kLanes;

enum class OutputMode { kOverwrite, kAccumulate };

// Computes out = a @ b or out += a @ b. Entry (i, k) of `a` is a[i * a_row_stride + k * a_column_stride]. `b` consists
// of PanelCount panels, which are `depth` rows apart. Meanwhile it prefetches depth * PrefetchCount entries from
// `prefetch_address`; prefetching them at once would stall the core.
template <OutputMode Mode, int Rows = kBlockRows, int PanelCount = 1, int PrefetchCount = 0, class T>
void run_microkernel(const T* a,  // (Rows, depth)
                     int64_t a_row_stride, int64_t a_column_stride,
                     const T* b,  // (PanelCount, depth, kPanelColumns)
                     int64_t b_stride, int64_t depth,
                     T* out,  // (Rows, PanelCount * kPanelColumns)
                     int64_t out_stride, const T* prefetch_address = nullptr) {
  using S = Simd<T>;
  using Vector = typename S::Vector;
  constexpr int kRowVectors = 2 * PanelCount;
  Vector accumulators[Rows][kRowVectors] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    if constexpr (PrefetchCount > 0) {
      prefetch(prefetch_address, k * PrefetchCount);
    }
    Vector b_vectors[kRowVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kRowVectors; ++v) {
      b_vectors[v] = S::at(b + v / 2 * depth * b_stride + v % 2 * S::kLanes);
    }
#pragma GCC unroll 12
    for (int i = 0; i < Rows; ++i) {
      const T entry = a[i * a_row_stride];
#pragma GCC unroll 4
      for (int v = 0; v < kRowVectors; ++v) {
        accumulators[i][v] += entry * b_vectors[v];
      }
    }
    a += a_column_stride;
    b += b_stride;
  }
#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < kRowVectors; ++v) {
      if constexpr (Mode == OutputMode::kAccumulate) {
        S::at(out + v * S::kLanes) += accumulators[i][v];
      } else {
        S::at(out + v * S::kLanes) = accumulators[i][v];
      }
    }
    out += out_stride;
  }
}

// With packed panels, AVX-512 uses a tile of half the height and twice the width. It needs fewer instructions per
// multiply-add, and its row offsets fit the general-purpose registers, which makes it a tenth faster.
constexpr int kWideRows = 6;
constexpr int kWidePanelCount = kBlockRows / kWideRows;
template <class T>
constexpr int kWideColumns = kWidePanelCount* kPanelColumns<T>;

// Multiplies kWideRows rows by the packed panels of at most kWideColumns columns, and writes whole panels to `out`. Not
// inlined, so that the microkernel has all registers available.
template <OutputMode Mode, int PrefetchCount = 0, class T>
__attribute__((noinline, flatten)) void multiply_wide_block(const T* a,  // (kWideRows, depth)
                                                            int64_t a_stride,
                                                            const T* panels,  // (panels, depth, kPanelColumns)
                                                            int64_t column_count, int64_t depth, T* out,
                                                            int64_t out_stride, const T* prefetch_address = nullptr) {
  if (kWidePanelCount > 1 && column_count > kPanelColumns<T>) {
    run_microkernel<Mode, kWideRows, kWidePanelCount, PrefetchCount>(a, a_stride, 1, panels, kPanelColumns<T>, depth,
                                                                     out, out_stride, prefetch_address);
  } else {
    run_microkernel<Mode, kWideRows, 1, PrefetchCount>(a, a_stride, 1, panels, kPanelColumns<T>, depth, out, out_stride,
                                                       prefetch_address);
  }
}

constexpr int kGroupRows = 8;

// kGroupRows consecutive rows of a matrix, which stay in cache between consecutive GEMVs.
template <class T>
class RowGroup {
  using S = Simd<T>;
  using Vector = typename S::Vector;

 public:
  // If remaining_rows < kGroupRows, the missing rows alias the first one. `width` is a multiple of kLanes.
  RowGroup(const T* first_row, int remaining_rows, int64_t width, int64_t stride) : width(width), stride(stride) {
    for (int i = 0; i < kGroupRows; ++i) {
      rows[i] = first_row + (i < remaining_rows ? i : 0) * stride;
    }
  }

  // out = rows @ vector
  SDM_INLINE void multiply(const T* vector,  // (width)
                           T* out            // (kGroupRows)
  ) const {
    Vector dots[kGroupRows] = {};
    for (int64_t j = 0; j < width; j += S::kLanes) {
      const Vector values = S::at(vector + j);
#pragma GCC unroll 8
      for (int i = 0; i < kGroupRows; ++i) {
        dots[i] += S::at(rows[i] + j) * values;
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kGroupRows; i += TransposeBlock<T>::kSize) {
      TransposeBlock<T>::sum_lanes(dots + i, out + i);
    }
  }

  // maxima = max(maxima, column maxima of rows + offsets)
  SDM_INLINE void update_column_maxima(const T* offsets,  // (kGroupRows)
                                       T* maxima          // (width)
  ) const {
    T offset[kGroupRows];
    memcpy(offset, offsets, sizeof offset);
    for (int64_t j = 0; j < width; j += S::kLanes) {
      Vector maximum = S::at(maxima + j);
#pragma GCC unroll 8
      for (int i = 0; i < kGroupRows; ++i) {
        maximum = S::max(maximum, S::at(rows[i] + j) + offset[i]);
      }
      S::at(maxima + j) = maximum;
    }
  }

  // sums += weights @ rows. If ShouldPrefetch, it also prefetches the next group of rows.
  template <bool ShouldPrefetch = false>
  SDM_INLINE void add_weighted_rows(const T* weights,  // (kGroupRows), zero for the aliased rows
                                    T* sums            // (width)
  ) const {
    // Stores to `sums` cannot alias this local copy, so it stays in registers.
    T weight[kGroupRows];
    memcpy(weight, weights, sizeof weight);
    for (int64_t j = 0; j < width; j += S::kLanes) {
      Vector even = S::at(sums + j);
      Vector odd = {};
#pragma GCC unroll 4
      for (int i = 0; i < kGroupRows; i += 2) {
        even += weight[i] * S::at(rows[i] + j);
        odd += weight[i + 1] * S::at(rows[i + 1] + j);
        if constexpr (ShouldPrefetch) {
          prefetch(rows[i] + j, kGroupRows * stride);
          prefetch(rows[i + 1] + j, kGroupRows * stride);
        }
      }
      S::at(sums + j) = even + odd;
    }
  }

 private:
  const T* rows[kGroupRows];
  const int64_t width;
  const int64_t stride;
};

}  // namespace
}  // namespace sdm
