// The CPU Sinkhorn solver, for problems of any size. bfgs_step.h defines the algorithm and the symbols.
//
// If the kernel matrix fits the memory budget, it is built once and each iteration reads it once. Otherwise each
// iteration costs a GEMM. It then also builds a sparsified plan, and the step is a full solve on that plan, so few
// dense iterations are needed.
#pragma once
#include "sinkhorn/bfgs_step.h"
#include "sinkhorn/marginals.h"
#include "sinkhorn/sparse_solver.h"
#include "sinkhorn/tiles.h"

namespace sdm {
namespace {

template <class T>
class SinkhornSolver {
 public:
  SinkhornSolver(const SinkhornParams<T>& shape, int thread_count, int64_t budget_bytes,
                 CancellationToken& cancellation, Arena& arena)
      : sparse_plan_bytes(SparsifiedPlan<T>::get_budget_bytes(shape, budget_bytes)),
        tiles(shape, thread_count, budget_bytes - sparse_plan_bytes, cancellation, arena),
        marginals(tiles, arena),
        sparse_plan(shape, tiles, sparse_plan_bytes, arena),
        sparse_solver(tiles, sparse_plan, marginals, arena),
        bfgs_memory(arena.allocate<T>(BfgsStep<T>::kArrayCount * tiles.stride)),
        row_offsets(arena.allocate<T>(tiles.get_padded_m())) {}

  // Solves problem `index` of the batch.
  void run(const SinkhornParams<T>& batch_params, int64_t index) {
    const SinkhornParams<T> params = select_problem(batch_params, index);
    if (!solve(params)) {
      write_nan_outputs(SingleThread{}, params);
    }
  }

 private:
  static constexpr T kInfinity = FloatTraits<T>::kInfinity;
  // The initial potentials can be approximate, so they use the cached tiles and one in this many of the others.
  static constexpr int kTilesPerSample = 12;
  // For a very small eps, that sample can be insufficient. If the first residual exceeds this value (its maximum is 2),
  // the solver reinitializes from all tiles.
  static constexpr T kRestartResidual = T(1.8);
  // A sparse step fails unless it reduces the residual to this fraction of the previous one. After kMaxFailures
  // failures, the solver falls back to BFGS steps, which converge from any potentials. It reinitializes first unless
  // the residual is below kNearConvergenceResidual, because the sparse steps may have diverged.
  static constexpr T kMaxResidualRatio = T(0.9);
  static constexpr int kMaxFailures = 6;
  static constexpr T kNearConvergenceResidual = T(1e-3);
  // A sparse step is expected to converge if its estimated residual is below this fraction of the tolerance.
  static constexpr T kConvergenceMargin = T(0.3);

  // The contents of the cached tiles at the start of an iteration.
  enum class TileState { kStale, kCosines, kKernelMatrix };

  const int64_t sparse_plan_bytes;
  const TiledMatrix<T> tiles;
  const Marginals<T> marginals;
  const SparsifiedPlan<T> sparse_plan;
  const SparseSolver<T> sparse_solver;
  T* const bfgs_memory;  // (BfgsStep::kArrayCount, stride)
  T* const row_offsets;  // (padded_m) approximately max_j (z_ij + base_j)

  // Writes the problem's outputs. Returns false instead if its weights or features are invalid, or on cancellation.
  bool solve(const SinkhornParams<T>& params) const {
    const SingleThread group;
    const RowUpdate<T> row_update(group, params);
    if (!row_update.is_valid || !tiles.pack_y(params)) {
      return false;
    }
    marginals.fill_log_a(params, row_update);

    BfgsStep<T> bfgs(bfgs_memory, int(params.n), tiles.stride);
    // The padding columns have zero mass.
    for (int64_t j = params.n; j < tiles.padded_n; ++j) {
      bfgs.base[j] = -kInfinity;
      bfgs.scaling[j] = 0;
    }
    bool is_init_sampled = !params.init && tiles.cached_tile_count < tiles.tile_count;
    TileState state = initialize_potentials(params, row_update, kTilesPerSample, bfgs);

    T previous_residual = kInfinity;
    int failure_count = 0;
    bool is_convergence_expected = false;  // If so, no sparsified plan is built for another step.
    for (int iterations = 1;; ++iterations) {
      const bool use_sparse_solver = sparse_plan.is_enabled && failure_count < kMaxFailures && !is_convergence_expected;
      const TileOrder order = use_sparse_solver ? TileOrder::kAscending : get_tile_order(iterations);
      const T log_offset = run_iteration(params, row_update, bfgs, state, order, use_sparse_solver);
      if (tiles.should_abort()) {
        return false;
      }
      const auto result = bfgs.compute_residual(group, /*normalize=*/!params.partial);
      const bool unconverged = result.residual > params.tol;  // false for NaN, which further iterations cannot fix
      if (!unconverged || iterations >= params.max_iter) {
        const T zeta = log_offset + fast_log(result.total_mass);
        write_scores(params, row_update, zeta);
        bfgs.write_outputs(group, params, iterations, result.residual);
        return true;
      }

      failure_count += is_convergence_expected;
      is_convergence_expected = false;
      if (use_sparse_solver) {
        failure_count += result.residual > kMaxResidualRatio * previous_residual;
        previous_residual = result.residual;
      }
      const bool sampled_init_failed = is_init_sampled && result.residual > kRestartResidual;
      const bool sparse_solver_failed =
          use_sparse_solver && failure_count == kMaxFailures && result.residual > kNearConvergenceResidual;
      is_init_sampled = false;
      if (sampled_init_failed || sparse_solver_failed) {
        state = initialize_potentials(params, row_update, /*tiles_per_sample=*/1, bfgs);
        continue;
      }

      if (use_sparse_solver) {
        const T expected_residual = sparse_solver.compute_step(params, row_update, result.residual, bfgs);
        is_convergence_expected = failure_count == 0 && expected_residual < kConvergenceMargin * params.tol;
      }
      const bool should_rebuild = use_sparse_solver ? bfgs.take_external_step(group) : bfgs.take_step(group);
      state = should_rebuild ? TileState::kStale : TileState::kKernelMatrix;
    }
  }

  // Initializes the potentials. Returns the resulting state of the cached tiles.
  TileState initialize_potentials(const SinkhornParams<T>& params, const RowUpdate<T>& row_update, int tiles_per_sample,
                                  BfgsStep<T>& bfgs) const {
    if (!params.init) {
      find_column_maxima(params, tiles_per_sample, bfgs.column_sums);
    }
    bfgs.initialize(SingleThread{}, params, row_update.total_b);
    return params.init ? TileState::kStale : TileState::kCosines;
  }

  SDM_INLINE void write_scores(const SinkhornParams<T>& params, const RowUpdate<T> row_update, T zeta) const {
    const int64_t m = params.m;
    SDM_SIMD()
    for (int64_t i = 0; i < m; ++i) {
      params.scores[i] = row_update.compute_score(marginals.log_mass[i], marginals.log_a[i], zeta);
    }
  }

  // Computes maxima_j = max_i z_ij over the rows with nonzero weight, or a sample of them. Leaves z in the cached
  // tiles.
  void find_column_maxima(const SinkhornParams<T>& params, int tiles_per_sample, T* maxima /* (n) */) const {
    run_parallel(tiles.worker_count, [&](int worker) {
      T* worker_maxima = marginals.get_scratch(worker);
      const int64_t width = tiles.padded_n;
      for (int64_t j = 0; j < width; ++j) {
        worker_maxima[j] = -kInfinity;
      }
      tiles.for_each_tile(worker, [&](int64_t tile) {
        const bool is_sampled = tile / tiles.worker_count % tiles_per_sample == 0;
        if (!tiles.is_cached(tile) && !is_sampled) {
          return;
        }
        T row_masks[kTileRows];
        for (int i = 0; i < kTileRows; ++i) {
          row_masks[i] = marginals.log_a[tile * kTileRows + i] == -kInfinity ? -kInfinity : 0;
        }
        tiles.compute_cosines(params, tile, worker, [&](const DenseRows<T>& rows, int64_t first_column) {
          rows.skip_columns(first_column).update_column_maxima(row_masks, worker_maxima + first_column);
        });
      });
    });

    memcpy(maxima, marginals.get_scratch(0), params.n * sizeof(T));
    for (int worker = 1; worker < tiles.worker_count; ++worker) {
      for (int64_t j = 0; j < params.n; ++j) {
        maxima[j] = max(maxima[j], marginals.get_scratch(worker)[j]);
      }
    }
  }

  // Runs one dense iteration. Writes the masses and bfgs.column_sums, and returns the log offset of those sums.
  T run_iteration(const SinkhornParams<T>& params, const RowUpdate<T>& row_update, BfgsStep<T>& bfgs, TileState state,
                  TileOrder order, bool use_sparse_solver) const {
    return marginals.run_iteration(row_update, order, bfgs.column_sums, [&](int64_t tile, int worker) {
      const TileState tile_state = tiles.is_cached(tile) ? state : TileState::kStale;
      if (tile_state == TileState::kStale) {
        tiles.compute_kernel_matrix(params, tile, worker, bfgs.base, row_offsets + tile * kTileRows);
      }
      tiles.for_each_row_block(tile, worker, [&](const DenseRows<T>& rows, int64_t first_row) {
        if (tile_state == TileState::kCosines) {
          rows.exponentiate(bfgs.base, row_offsets + first_row);
        }
        marginals.accumulate_rows(rows, first_row, row_update, row_offsets, bfgs.scaling, worker);
      });
      if (use_sparse_solver && tiles.worker_finite[worker]) {
        sparse_solver.sparsify_tile(tile, tiles.get_tile_data(tile, worker), row_offsets, bfgs.scaling);
      }
    });
  }
};

}  // namespace
}  // namespace sdm
