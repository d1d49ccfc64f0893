// The tiled m x n kernel matrix of a transport problem on the CPU, for the forward and backward passes.
//
// Rows are partitioned into tiles, which are assigned round-robin to the workers. A tile is cached if it fits the
// memory budget and recomputed on each access otherwise, so run time degrades gradually beyond the budget. Each row is
// scaled by approximately its maximum, so no sum can overflow or underflow to zero.
#pragma once
#include "common/arena.h"
#include "common/cancellation.h"
#include "common/gemm.h"
#include "common/numeric.h"
#include "common/parallel.h"
#include "kernel_params.h"
#include "sinkhorn/dense_rows.h"

namespace sdm {
namespace {

constexpr int kTileRows = 48;
static_assert(kTileRows % kBlockRows == 0 && kTileRows % kGroupRows == 0);

enum class TileOrder { kAscending, kDescending };

// Returns the tile order of an iteration. The order alternates, so each iteration starts with the tiles still in the
// CPU cache.
constexpr TileOrder get_tile_order(int iteration) {
  return iteration % 2 == 0 ? TileOrder::kAscending : TileOrder::kDescending;
}

// Returns the approximate multiply-adds per matrix row: d per entry for the GEMM, plus a constant for the iterations.
constexpr int64_t estimate_row_work(int64_t n, int64_t d) {
  constexpr int kIterationWork = 64;
  return n * (d + kIterationWork);
}

template <class T>
struct TiledMatrix {
  using S = Simd<T>;
  using Vector = typename S::Vector;
  static constexpr int kPanelSize = kPanelColumns<T>;
  static constexpr int kL1CacheBytes = 32 << 10;

  const int64_t m;
  const int64_t n;
  const int64_t d;
  const int64_t padded_n;  // n rounded up to a multiple of kPanelSize
  const int64_t stride;    // row stride of the matrix
  const int64_t padded_d;  // d rounded up to a multiple of kPanelSize
  const int64_t tile_count;
  const int64_t cached_tile_count;  // number of leading tiles that fit the memory budget
  const int worker_count;
  const int row_block_size;  // rows processed together in an iteration
  CancellationToken& cancellation;
  T* const y_panels;             // (padded_n / kPanelSize, d, kPanelSize) packed y / (|y| eps)
  T* const cached_tiles;         // (cached_tile_count, kTileRows, stride)
  T* const scratch_tiles;        // (worker_count, kTileRows, stride) buffers for the uncached tiles
  T* const worker_normalized_x;  // (worker_count, kTileRows, padded_d) x / |x| of each worker's current tile
  bool* const worker_finite;     // (worker_count) whether all features that a worker has read are finite

  TiledMatrix(const SinkhornParams<T>& shape, int thread_count, int64_t budget_bytes, CancellationToken& cancellation,
              Arena& arena)
      : m(shape.m),
        n(shape.n),
        d(shape.d),
        padded_n(round_up(n, kPanelSize)),
        stride(get_padded_stride(padded_n)),
        padded_d(round_up(d, kPanelSize)),
        tile_count(ceil_div(m, kTileRows)),
        cached_tile_count(min<int64_t>(tile_count, budget_bytes / (kTileRows * stride * sizeof(T)))),
        worker_count(int(min<int64_t>(thread_count, tile_count))),
        row_block_size(kTileRows * stride * sizeof(T) <= kL1CacheBytes ? kTileRows : kGroupRows),
        cancellation(cancellation),
        y_panels(arena.allocate<T>(padded_n * d)),
        cached_tiles(arena.allocate<T>(cached_tile_count * kTileRows * stride)),
        scratch_tiles(arena.allocate<T>(cached_tile_count < tile_count ? worker_count * kTileRows * stride : 0)),
        worker_normalized_x(arena.allocate<T>(worker_count * kTileRows * padded_d)),
        worker_finite(arena.allocate<bool>(worker_count)) {}

  // Returns the row stride for `width`. A multiple of a large power of two causes cache set conflicts, so it is padded.
  static int64_t get_padded_stride(int64_t width) {
    constexpr int kConflictingMultiple = 256;
    return width % kConflictingMultiple == 0 ? width + kPanelSize : width;
  }

  static int64_t get_full_matrix_bytes(const SinkhornParams<T>& shape) {
    return round_up(shape.m, kTileRows) * get_padded_stride(round_up(shape.n, kPanelSize)) * sizeof(T);
  }

  // Returns padded_m, which is m rounded up to a multiple of kTileRows.
  int64_t get_padded_m() const { return tile_count * kTileRows; }

  int get_row_count(int64_t tile) const { return int(min<int64_t>(kTileRows, m - tile * kTileRows)); }

  bool is_cached(int64_t tile) const { return tile < cached_tile_count; }

  // Returns the tile's entries, (kTileRows, stride).
  T* get_tile_data(int64_t tile, int worker) const {
    return is_cached(tile) ? cached_tiles + tile * kTileRows * stride : scratch_tiles + worker * kTileRows * stride;
  }

  T* get_normalized_x(int worker) const { return worker_normalized_x + worker * kTileRows * padded_d; }

  // Calls visit(tile) for each of the worker's tiles. Returns early on a non-finite feature or on cancellation.
  template <class Visit>
  SDM_INLINE void for_each_tile(int worker, Visit visit, TileOrder order = TileOrder::kAscending) const {
    const int64_t worker_tile_count = ceil_div(tile_count - worker, worker_count);
    for (int64_t visited = 0; visited < worker_tile_count; ++visited) {
      if (!worker_finite[worker] || cancellation.poll(kTileRows * estimate_row_work(padded_n, d))) {
        return;
      }
      const int64_t position = order == TileOrder::kAscending ? visited : worker_tile_count - 1 - visited;
      visit(worker + position * worker_count);
    }
  }

  // Calls visit(rows, first_row) for each block of a tile's rows. A block stays in cache between consecutive GEMVs.
  template <class Visit>
  SDM_INLINE void for_each_row_block(int64_t tile, int worker, Visit visit) const {
    const int row_count = get_row_count(tile);
    for (int i = 0; i < row_count; i += row_block_size) {
      const DenseRows<T> row_block(get_tile_data(tile, worker) + i * stride, min(row_block_size, row_count - i),
                                   padded_n, stride);
      visit(row_block, tile * kTileRows + i);
    }
  }

  // Returns whether a feature is not finite or the call is canceled.
  bool should_abort() const {
    for (int worker = 0; worker < worker_count; ++worker) {
      if (!worker_finite[worker]) {
        return true;
      }
    }
    return cancellation.is_canceled();
  }

  // Packs y into y_panels at the start of a problem. Returns false if the problem must be aborted.
  bool pack_y(const SinkhornParams<T>& params) const {
    run_parallel(worker_count, [&](int worker) {
      worker_finite[worker] = true;
      for (int64_t first_column = worker * kPanelSize; first_column < padded_n;
           first_column += worker_count * kPanelSize) {
        const int column_count = int(min<int64_t>(kPanelSize, n - first_column));
        T* normalized = get_normalized_x(worker);
        if (!normalize_rows(params.y + first_column * d, column_count, normalized)) {
          worker_finite[worker] = false;
        }
        memset(normalized + column_count * padded_d, 0, (kPanelSize - column_count) * padded_d * sizeof(T));
        copy_scaled<T>({normalized, d, kPanelSize, 1, padded_d}, T(1 / params.eps), y_panels + first_column * d,
                       kPanelSize);
      }
    });
    return !should_abort();
  }

  // L2-normalizes at most kTileRows rows, and zero-pads them to a multiple of kBlockRows. Returns whether all are
  // finite.
  bool normalize_rows(const T* __restrict__ features,  // (row_count, d)
                      int64_t row_count,
                      T* __restrict__ normalized  // (round_up(row_count, kBlockRows), padded_d)
  ) const {
    T inverse_norms[kTileRows];
    bool all_finite = true;
    for (int64_t i = 0; i < row_count; ++i) {
      inverse_norms[i] = compute_inverse_norm(SingleThread{}, features + i * d, d);
      all_finite &= !is_nan(inverse_norms[i]);
    }
    for (int64_t i = 0; i < row_count; ++i) {
      const T inverse_norm = inverse_norms[i];
      if (d < padded_d) {
        // The padding lies within the last panel, which is two vectors.
        S::at(normalized + padded_d - kPanelSize) = Vector{};
        S::at(normalized + padded_d - S::kLanes) = Vector{};
      }
      for (int64_t k = 0; k < d; ++k) {
        normalized[k] = features[k] * inverse_norm;
      }
      features += d;
      normalized += padded_d;
    }
    const int64_t padding_rows = round_up(row_count, kBlockRows) - row_count;
    memset(normalized, 0, padding_rows * padded_d * sizeof(T));
    return all_finite;
  }

  // Writes z = cos / eps to the tile, and the tile's normalized rows to get_normalized_x(worker). While a chunk of
  // columns is in cache, it calls visit_chunk(rows, first_column), where `rows` ends with that chunk.
  template <class VisitChunk>
  void compute_cosines(const SinkhornParams<T>& params, int64_t tile, int worker, VisitChunk visit_chunk) const {
    const int row_count = get_row_count(tile);
    T* normalized = get_normalized_x(worker);
    T* z = get_tile_data(tile, worker);
    if (!normalize_rows(params.x + tile * kTileRows * d, row_count, normalized)) {
      worker_finite[worker] = false;
    }
    for (int64_t first_column = 0; first_column < padded_n; first_column += kChunkColumns) {
      const int64_t end_column = min(first_column + kChunkColumns, padded_n);
      for (int64_t j = first_column; j < end_column; j += kWideColumns<T>) {
        multiply_panels(normalized, row_count, j, z);
      }
      visit_chunk(DenseRows<T>(z, row_count, end_column, stride), first_column);
    }
  }

  // Writes the kernel matrix exp(z + base - row_offset) to the tile, as compute_cosines and DenseRows::exponentiate do.
  void compute_kernel_matrix(const SinkhornParams<T>& params, int64_t tile, int worker,
                             const T* base,  // (padded_n)
                             T* row_offsets  // (kTileRows)
  ) const {
    compute_cosines(params, tile, worker, [&](const DenseRows<T>& rows, int64_t first_column) {
      rows.exponentiate(base, row_offsets, first_column);
    });
  }

 private:
  static constexpr int kChunkColumns = 1024 / sizeof(T);

  // Computes kWideColumns columns of the tile `z`. Each row block prefetches a part of the panels that follow them.
  SDM_INLINE void multiply_panels(const T* normalized, int row_count, int64_t first_column, T* z) const {
    constexpr int kPrefetchCount = ceil_div(kWideColumns<T>, kTileRows / kWideRows);
    const int64_t next_column = first_column + kWideColumns<T> < padded_n ? first_column + kWideColumns<T> : 0;
    for (int i = 0; i < row_count; i += kWideRows) {
      prefetch_block(z + i * stride + next_column);
      multiply_wide_block<OutputMode::kOverwrite, kPrefetchCount>(
          normalized + i * padded_d, padded_d, y_panels + first_column * d, padded_n - first_column, d,
          z + i * stride + first_column, stride, y_panels + next_column * d + i / kWideRows * d * kPrefetchCount);
    }
  }

  // Prefetches a block that the microkernel is about to write. Its rows are too far apart for the hardware prefetcher.
  SDM_INLINE void prefetch_block(const T* block /* (kWideRows, kWideColumns) */) const {
    for (int i = 0; i < kWideRows; ++i) {
      for (int j = 0; j < kWideColumns<T>; j += kCacheLineBytes / sizeof(T)) {
        prefetch(block, i * stride + j);
      }
    }
  }
};

}  // namespace
}  // namespace sdm
