// A block of consecutive rows of a dense kernel matrix, with the operations that a Sinkhorn iteration needs.
#pragma once
#include "common/gemm_microkernel.h"
#include "common/numeric.h"

namespace sdm {
namespace {

template <class T>
class DenseRows {
  using S = Simd<T>;
  using Vector = typename S::Vector;
  static constexpr int kPanelSize = kPanelColumns<T>;

 public:
  // `width` is a multiple of kPanelColumns.
  DenseRows(T* entries, int row_count, int64_t width, int64_t stride)
      : row_count(row_count),
        padded_row_count(int(round_up(row_count, kGroupRows))),
        entries(entries),
        width(width),
        stride(stride) {}

  const int row_count;
  const int padded_row_count;  // row_count rounded up to a multiple of kGroupRows

  T* get_row(int i) const { return entries + i * stride; }

  // out = rows @ vector
  SDM_INLINE void multiply(const T* vector,  // (width)
                           T* out            // (padded_row_count)
  ) const {
    for (int i = 0; i < row_count; i += kGroupRows) {
      get_row_group(i).multiply(vector, out + i);
    }
  }

  // sums += weights @ rows
  SDM_INLINE void add_weighted_rows(const T* weights,  // (padded_row_count), zero in the padding
                                    T* sums            // (width)
  ) const {
    for (int i = 0; i < row_count; i += kGroupRows) {
      if (row_count == kGroupRows && width <= kMaxPrefetchWidth) {
        get_row_group(i).template add_weighted_rows</*ShouldPrefetch=*/true>(weights + i, sums);
      } else {
        get_row_group(i).add_weighted_rows(weights + i, sums);
      }
    }
  }

  // maxima = max(maxima, column maxima of rows + offsets)
  SDM_INLINE void update_column_maxima(const T* offsets,  // (padded_row_count)
                                       T* maxima          // (width)
  ) const {
    for (int i = 0; i < row_count; i += kGroupRows) {
      get_row_group(i).update_column_maxima(offsets + i, maxima);
    }
  }

  DenseRows skip_columns(int64_t count) const { return {entries + count, row_count, width - count, stride}; }

  // Converts each row's entries from `first_column` on from z to exp(z + base - row_offset). Those before it must be
  // converted already. row_offset is at most max_j (z_j + base_j), and at most kOffsetHeadroom below it.
  void exponentiate(const T* __restrict__ base,   // (width), -infinity in the padding
                    T* __restrict__ row_offsets,  // (padded_row_count)
                    int64_t first_column = 0) const {
    for (int i = 0; i < padded_row_count; ++i) {
      const T row_max = i < row_count ? compute_row_max(get_row(i), base, first_column) : 0;
      if (first_column == 0) {
        row_offsets[i] = max(row_max, -FloatTraits<T>::kMax);  // The first columns can all have zero weight.
      } else if (row_max > row_offsets[i] + kOffsetHeadroom) {
        scale_entries(get_row(i), first_column, fast_exp(row_offsets[i] - row_max));
        row_offsets[i] = row_max;
      }
    }
    for (int i = 0; i < row_count; ++i) {
      T* __restrict__ z = get_row(i);
      const T row_offset = row_offsets[i];
      for (int64_t panel = first_column; panel < width; panel += kPanelSize) {
        if (first_column == 0) {
          prefetch(z + panel, kGroupRows * stride);
          prefetch(z + panel + S::kLanes, kGroupRows * stride);
        }
        SDM_SIMD()
        for (int64_t j = panel; j < panel + kPanelSize; ++j) {
          z[j] = fast_exp(z[j] + base[j] - row_offset);
        }
      }
    }
  }

 private:
  // With this headroom, the converted part of a row rarely needs rescaling.
  static constexpr T kOffsetHeadroom = 5;
  // Two groups of wider rows do not fit the L2 cache.
  static constexpr int64_t kMaxPrefetchWidth = (16 << 10) / sizeof(T);

  T* const entries;  // (row_count, stride)
  const int64_t width;
  const int64_t stride;

  RowGroup<T> get_row_group(int first) const { return {get_row(first), row_count - first, width, stride}; }

  static void scale_entries(T* row, int64_t count, T scale) {
    for (int64_t j = 0; j < count; ++j) {
      row[j] *= scale;
    }
  }

  SDM_INLINE T compute_row_max(const T* z, const T* base, int64_t first_column) const {
    Vector even_maxima = S::at(z + first_column) + S::at(base + first_column);
    Vector odd_maxima = even_maxima;
    for (int64_t j = first_column; j < width; j += kPanelSize) {
      even_maxima = S::max(even_maxima, S::at(z + j) + S::at(base + j));
      odd_maxima = S::max(odd_maxima, S::at(z + j + S::kLanes) + S::at(base + j + S::kLanes));
    }
    return S::reduce_max(S::max(even_maxima, odd_maxima));
  }
};

}  // namespace
}  // namespace sdm
