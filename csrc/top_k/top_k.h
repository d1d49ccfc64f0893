// Exact maximum inner product search: the k largest entries of each row of queries @ candidates^T.
//
// The product is computed in L1-resident blocks and never stored. A row keeps its k largest entries in descending
// order, so most vectors of a block are rejected by one comparison with the k-th. Of equal entries, the lower index
// comes first.
#pragma once
#ifdef __SSE__
#include <immintrin.h>
#endif

#include "common/gemm.h"
#include "common/numeric.h"
#include "common/workspace.h"
#include "kernel_params.h"

namespace sdm {
namespace {

class TopKSearch {
  using S = Simd<float>;
  using Indices = Simd<int32_t>;

 public:
  // The queries of a tile and their lists stay in the L2 cache while the candidates are streamed.
  static constexpr int kTileRows = 192;
  static_assert(kTileRows % kWideRows == 0);

  // `panels` are the packed candidates.
  TopKSearch(const TopKParams& params, const float* panels, Arena& arena)
      : params(params),
        panels(panels),
        list_stride(S::kLanes + round_up(params.k, S::kLanes)),
        last_queries(arena.allocate<float>(kWideRows * params.dim)),
        bounds(arena.allocate<float>(kTileRows)),
        values(arena.allocate<float>(kTileRows * list_stride)),
        indices(arena.allocate<int32_t>(kTileRows * list_stride)) {}

  // Writes the results of at most kTileRows queries.
  void search_rows(int64_t first_row, int64_t row_count) const {
    const int64_t dim = params.dim;
    const float* queries = params.queries + first_row * dim;
    const int64_t full_rows = row_count / kWideRows * kWideRows;
    memset(last_queries, 0, kWideRows * dim * sizeof(float));
    memcpy(last_queries, queries + full_rows * dim, (row_count - full_rows) * dim * sizeof(float));
    clear_lists(row_count);

    for (int64_t first_column = 0; first_column < params.candidate_count; first_column += kColumns) {
      const uint64_t column_mask = get_low_bits(min<int64_t>(kColumns, params.candidate_count - first_column));
      const float* block_panels = panels + first_column * dim;
      for (int64_t row = 0; row < row_count; row += kWideRows) {
        alignas(kCacheLineBytes) float block[kWideRows][kColumns];
        const float* next_panels = block_panels + kColumns * dim + row / kWideRows * dim * kPrefetchCount;
        multiply_wide_block<OutputMode::kOverwrite, kPrefetchCount>(
            row < full_rows ? queries + row * dim : last_queries, dim, block_panels, kColumns, dim, block[0], kColumns,
            next_panels);
        if (first_column > 0) {
          scan_block(block, row, first_column, column_mask);
          continue;
        }
        // Every entry exceeds the bound of an empty list, so the first block is scanned in parts.
        for (int j = 0; j < kColumns; j += kFirstScanColumns) {
          scan_block(block, row, first_column, column_mask & (get_low_bits(kFirstScanColumns) << j));
        }
      }
    }
    for (int64_t i = 0; i < row_count; ++i) {
      for (int64_t j = 0; j < params.k; ++j) {
        params.values[(first_row + i) * params.k + j] = values[i * list_stride + S::kLanes + j];
        params.indices[(first_row + i) * params.k + j] = indices[i * list_stride + S::kLanes + j];
      }
    }
  }

 private:
  static constexpr int kColumns = kWideColumns<float>;
  static constexpr int kFirstScanColumns = 8;
  static constexpr int kPrefetchCount = ceil_div(kColumns, kTileRows / kWideRows);
  static constexpr float kInfinity = FloatTraits<float>::kInfinity;

  static constexpr uint64_t get_low_bits(int64_t count) { return ~uint64_t(0) >> (64 - count); }

  void clear_lists(int64_t row_count) const {
    for (int64_t row = 0; row < kTileRows; ++row) {
      bounds[row] = row < row_count ? -kInfinity : kInfinity;
    }
    // Each list follows a vector of +infinity, which is the predecessor of its first entry.
    for (int64_t row = 0; row < row_count; ++row) {
      for (int64_t j = 0; j < list_stride; j += S::kLanes) {
        S::at(values + row * list_stride + j) = S::Vector{} + (j == 0 ? kInfinity : -kInfinity);
        Indices::at(indices + row * list_stride + j) = Indices::Vector{};
      }
    }
  }

  // Returns a mask with one bit for each lane that exceeds `bound`.
  static SDM_INLINE uint64_t find_greater_lanes(S::Vector vector, float bound) {
#if SDM_VECTOR_BYTES == 64
    return _mm512_cmp_ps_mask(vector, _mm512_set1_ps(bound), _CMP_GT_OQ);
#elif SDM_VECTOR_BYTES == 32
    return _mm256_movemask_ps(__m256(vector > bound));
#else
    uint64_t mask = 0;
    for (int lane = 0; lane < S::kLanes; ++lane) {
      mask |= uint64_t(vector[lane] > bound) << lane;
    }
    return mask;
#endif
  }

  // Inserts the entries that exceed their row's bound. They are collected first, which avoids a branch for each row.
  SDM_INLINE void scan_block(const float (*block)[kColumns], int64_t first_row, int64_t first_column,
                             uint64_t column_mask) const {
    uint64_t masks[kWideRows];
    unsigned pending_rows = 0;
    for (int i = 0; i < kWideRows; ++i) {
      uint64_t mask = 0;
      for (int j = 0; j < kColumns; j += S::kLanes) {
        mask |= find_greater_lanes(S::at(block[i] + j), bounds[first_row + i]) << j;
      }
      masks[i] = mask & column_mask;
      pending_rows |= unsigned(masks[i] != 0) << i;
    }
    // Consecutive insertions go to different rows where possible, so that none waits for the stores of the last one.
    while (pending_rows) {
      for (unsigned rows = pending_rows; rows; rows &= rows - 1) {
        const int i = __builtin_ctz(rows);
        const int j = __builtin_ctzll(masks[i]);
        const int64_t list = (first_row + i) * list_stride + S::kLanes;
        insert_entry(block[i][j], int32_t(first_column + j), values + list, indices + list);
        bounds[first_row + i] = values[list + params.k - 1];
        masks[i] &= masks[i] - 1;
        pending_rows &= ~(unsigned(masks[i] == 0) << i);
      }
    }
  }

  // Branch-free sorted insertion: each smaller entry is replaced by its predecessor, or by the new one if that is less.
  SDM_INLINE void insert_entry(float value, int32_t index, float* row_values, int32_t* row_indices) const {
    const S::Vector new_values = S::Vector{} + value;
    const Indices::Vector new_indices = Indices::Vector{} + index;
    for (int64_t j = list_stride - 2 * S::kLanes; j >= 0; j -= S::kLanes) {
      const S::Vector current = S::at(row_values + j);
      const S::Vector previous = S::at(row_values + j - 1);
      const Indices::Vector current_indices = Indices::at(row_indices + j);
      const Indices::Vector previous_indices = Indices::at(row_indices + j - 1);
      S::at(row_values + j) = current < value ? (previous < value ? previous : new_values) : current;
      Indices::at(row_indices + j) =
          current < value ? (previous < value ? previous_indices : new_indices) : current_indices;
    }
  }

  const TopKParams& params;
  const float* const panels;
  const int64_t list_stride;
  float* const last_queries;  // (kWideRows, dim) the queries after the last full block, and zeros
  float* const bounds;        // (kTileRows) the k-th entry of each list
  float* const values;        // (kTileRows, list_stride)
  int32_t* const indices;     // (kTileRows, list_stride)
};

inline void find_top_k(const TopKParams& params, int thread_count) {
  constexpr double kGrainSize = 4e6;  // multiply-adds
  const double work = double(params.query_count) * params.candidate_count * params.dim;
  const int worker_count = get_worker_count(work, kGrainSize, thread_count);
  const int64_t panel_groups = ceil_div(params.candidate_count, kWideColumns<float>);
  const int64_t group_size = kWideColumns<float> * params.dim;
  const int64_t panel_bytes = panel_groups * group_size * sizeof(float);
  Arena sizing{nullptr};
  TopKSearch(params, nullptr, sizing);
  const Workspace workspace(panel_bytes + worker_count * sizing.used_bytes);

  float* panels = static_cast<float*>(workspace.data);
  const Matrix<const float> candidates{params.candidates, params.candidate_count, params.dim};
  memset(panels + (panel_groups - 1) * group_size, 0, group_size * sizeof(float));
  run_parallel_for(panel_groups, worker_count, [&](int64_t group, int) {
    const auto rows = candidates.slice_rows(group * kWideColumns<float>, kWideColumns<float>);
    pack_panels(rows.transpose(), 1.f, panels + group * group_size);
  });

  run_parallel(worker_count, [&](int worker) {
    FlushDenormalsGuard denormals_guard;
    Arena arena{static_cast<char*>(workspace.data) + panel_bytes + worker * sizing.used_bytes};
    const TopKSearch search(params, panels, arena);
    const int64_t end_row = params.query_count * (worker + 1) / worker_count;
    for (int64_t row = params.query_count * worker / worker_count; row < end_row; row += TopKSearch::kTileRows) {
      search.search_rows(row, min<int64_t>(TopKSearch::kTileRows, end_row - row));
    }
  });
}

}  // namespace
}  // namespace sdm
