// The row and column reductions of one Sinkhorn iteration on the CPU, over a dense or a sparsified matrix. They are
// fused: one read of a row block yields both its masses and its partial column sums. bfgs_step.h defines the symbols.
#pragma once
#include "sinkhorn/problem.h"
#include "sinkhorn/tiles.h"

namespace sdm {
namespace {

template <class T>
class Marginals {
 public:
  Marginals(const TiledMatrix<T>& tiles, Arena& arena)
      : log_a(arena.allocate<T>(tiles.get_padded_m())),
        row_sums(arena.allocate<T>(tiles.get_padded_m())),
        log_mass(arena.allocate<T>(tiles.get_padded_m())),
        tiles(tiles),
        worker_sums(arena.allocate<T>(tiles.worker_count * kSumLevels * tiles.stride)),
        worker_log_offsets(arena.allocate<T>(tiles.worker_count)) {}

  T* const log_a;     // (padded_m), -infinity in the padding
  T* const row_sums;  // (padded_m) kernel matrix @ scaling, from the latest iteration
  T* const log_mass;  // (padded_m) log S, from the latest iteration

  // Initializes log_a at the start of a problem.
  SDM_INLINE void fill_log_a(const SinkhornParams<T>& params, const RowUpdate<T> row_update) const {
    const int64_t m = params.m;
    for (int64_t i = 0; i < tiles.get_padded_m(); ++i) {
      log_a[i] = i < m ? row_update.log_scale : -kInfinity;
    }
    if (params.a) {
      SDM_SIMD()
      for (int64_t i = 0; i < m; ++i) {
        log_a[i] = row_update.compute_log_weight(params.a[i]);
      }
    }
  }

  // Runs one iteration, in which visit_tile(tile, worker) must pass all rows of the tile to accumulate_rows. Writes
  // column_sums divided by exp(log_offset), and returns log_offset.
  template <class VisitTile>
  T run_iteration(const RowUpdate<T>& row_update, TileOrder order, T* column_sums /* (n) */,
                  VisitTile visit_tile) const {
    run_parallel(tiles.worker_count, [&](int worker) {
      FlushDenormalsGuard denormals_guard;
      memset(get_total_sums(worker), 0, kSumLevels * tiles.stride * sizeof(T));
      worker_log_offsets[worker] = row_update.partial ? 0 : -kInfinity;
      int64_t visited = 0;
      auto visit_and_flush = [&](int64_t tile) {
        visit_tile(tile, worker);
        if (++visited % kTilesPerFlush == 0) {
          flush_partial_sums(worker);
        }
      };
      tiles.for_each_tile(worker, visit_and_flush, order);
      flush_partial_sums(worker);
    });
    return reduce_worker_sums(column_sums);
  }

  // Computes the masses of a row block, and adds the block to the column sums. With K for the kernel matrix:
  //     row_sum_i = sum_j K_ij scaling_j,   r_i = row_offset_i + log row_sum_i,   sums_j += sum_i K_ij S_i / row_sum_i.
  template <class Rows>
  void accumulate_rows(const Rows& rows, int64_t first_row, const RowUpdate<T> row_update,
                       const T* row_offsets,  // (padded_m) log of the divisor of each row of K
                       const T* scaling,      // (padded_n)
                       int worker) const {
    const int row_count = rows.padded_row_count;
    const T* block_offsets = row_offsets + first_row;
    const T* block_log_a = log_a + first_row;
    T* block_sums = row_sums + first_row;
    T* block_log_mass = log_mass + first_row;

    rows.multiply(scaling, block_sums);
    SDM_SIMD()
    for (int i = 0; i < row_count; ++i) {
      block_log_mass[i] = row_update.compute_log_mass(block_offsets[i] + fast_log(block_sums[i]), block_log_a[i]);
    }
    T max_log_mass = -kInfinity;
    for (int i = 0; i < row_count; ++i) {
      max_log_mass = max(max_log_mass, block_log_mass[i]);
    }
    if (max_log_mass == -kInfinity) {
      return;  // All rows have zero weight.
    }
    if (!row_update.partial && max_log_mass > worker_log_offsets[worker] + kLogOffsetHeadroom) {
      raise_log_offset(worker, max_log_mass);
    }

    const T log_offset = worker_log_offsets[worker];
    T weights[kTileRows];
    SDM_SIMD()
    for (int i = 0; i < row_count; ++i) {
      // A row of a sparsified plan can be empty.
      weights[i] = fast_exp(block_log_mass[i] - log_offset) / max(block_sums[i], T(FloatTraits<T>::kTiny));
    }
    rows.add_weighted_rows(weights, get_partial_sums(worker));
  }

  // Returns a per-worker buffer of `stride` entries that is unused between iterations.
  T* get_scratch(int worker) const { return get_total_sums(worker); }

 private:
  static constexpr T kInfinity = FloatTraits<T>::kInfinity;
  // Two-level summation: a worker adds rows to its partial column sums, and flushes those to its totals every
  // kTilesPerFlush tiles. This keeps the rounding error over a million rows below the tolerance.
  static constexpr int kSumLevels = 2;
  static constexpr int kTilesPerFlush = 32;
  // DSA's masses can have any scale, so a worker divides them by exp(log_offset) and raises log_offset online. A log
  // mass may exceed log_offset by this much, so that the sums rarely need rescaling.
  static constexpr T kLogOffsetHeadroom = 10;

  const TiledMatrix<T>& tiles;
  T* const worker_sums;         // (worker_count, kSumLevels, stride) total column sums, then partial ones
  T* const worker_log_offsets;  // (worker_count)

  T* get_total_sums(int worker) const { return worker_sums + worker * kSumLevels * tiles.stride; }
  T* get_partial_sums(int worker) const { return get_total_sums(worker) + tiles.stride; }

  void raise_log_offset(int worker, T log_offset) const {
    const T scale = fast_exp(worker_log_offsets[worker] - log_offset);
    T* sums = get_total_sums(worker);
    for (int64_t j = 0; j < kSumLevels * tiles.stride; ++j) {
      sums[j] *= scale;
    }
    worker_log_offsets[worker] = log_offset;
  }

  SDM_INLINE void flush_partial_sums(int worker) const {
    T* total = get_total_sums(worker);
    T* partial = get_partial_sums(worker);
    for (int64_t j = 0; j < tiles.padded_n; ++j) {
      total[j] += partial[j];
      partial[j] = 0;
    }
  }

  // Sums the workers' column sums, rescaled to their maximum log offset, and returns that offset.
  SDM_INLINE T reduce_worker_sums(T* column_sums /* (n) */) const {
    T log_offset = -kInfinity;
    for (int worker = 0; worker < tiles.worker_count; ++worker) {
      log_offset = max(log_offset, worker_log_offsets[worker]);
    }
    memset(column_sums, 0, tiles.n * sizeof(T));
    for (int worker = 0; worker < tiles.worker_count; ++worker) {
      const T scale = fast_exp(worker_log_offsets[worker] - log_offset);
      const T* sums = get_total_sums(worker);
      for (int64_t j = 0; j < tiles.n; ++j) {
        column_sums[j] += scale * sums[j];
      }
    }
    return log_offset;
  }
};

}  // namespace
}  // namespace sdm
