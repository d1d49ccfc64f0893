// Computes the Sinkhorn solver's next step by solving the problem on a sparsified plan. bfgs_step.h defines the
// symbols.
//
// The preceding dense iteration produced the sparsified plan, each row's log-sum-exp r, and the column sums c. With
// rows scaled by r, the sparsified plan gives the exact masses at the current potentials, and approximate column sums
// c~. Its target marginal is corrected by the same ratio, to b c~ / c. The step is therefore zero at the true solution,
// and its error decreases with its length. Only the next dense iteration tests convergence, so sparsification error
// cannot affect the accuracy of a result.
#pragma once
#include "sinkhorn/bfgs_step.h"
#include "sinkhorn/marginals.h"
#include "sinkhorn/sparsified_plan.h"

namespace sdm {
namespace {

template <class T>
class SparseSolver {
 public:
  SparseSolver(const TiledMatrix<T>& tiles, const SparsifiedPlan<T>& sparse_plan, const Marginals<T>& marginals,
               Arena& arena)
      : tiles(tiles),
        sparse_plan(sparse_plan),
        marginals(marginals),
        bfgs_memory(arena.allocate<T>(sparse_plan.is_enabled ? BfgsStep<T>::kArrayCount * tiles.stride : 0)),
        target(arena.allocate<T>(sparse_plan.is_enabled ? tiles.stride : 0)),
        absorbed(arena.allocate<T>(sparse_plan.is_enabled ? tiles.stride : 0)),
        row_lse(arena.allocate<T>(sparse_plan.is_enabled ? tiles.get_padded_m() : 0)) {}

  // Sparsifies a tile that a dense iteration has just processed.
  void sparsify_tile(int64_t tile,
                     const T* entries,      // (kTileRows, stride)
                     const T* row_offsets,  // (padded_m)
                     const T* scaling       // (padded_n)
  ) const {
    const int row_count = tiles.get_row_count(tile);
    const int64_t first_row = tile * kTileRows;
    const T* row_sums = marginals.row_sums + first_row;
    const T* log_mass = marginals.log_mass + first_row;

    T max_log_mass = -FloatTraits<T>::kInfinity;
    for (int i = 0; i < row_count; ++i) {
      max_log_mass = max(max_log_mass, log_mass[i]);
    }
    T masses[kTileRows];
    for (int i = 0; i < kTileRows; ++i) {
      const bool has_mass = i < row_count && log_mass[i] > -FloatTraits<T>::kInfinity;
      masses[i] = has_mass ? fast_exp(log_mass[i] - max_log_mass) : 0;
      row_lse[first_row + i] = has_mass ? row_offsets[first_row + i] + fast_log(row_sums[i]) : 0;
    }
    // An entry that is negligible now may matter after the step, so sparsification uses its full capacity.
    sparse_plan.sparsify_tile(tile, {entries, scaling, row_sums, masses}, /*target_error=*/0);
  }

  // Writes the step to dense_bfgs.step. dense_bfgs and `residual` are from the iteration that built the sparsified
  // plan. Returns an estimate of the residual after the step.
  T compute_step(const SinkhornParams<T>& params, const RowUpdate<T>& row_update, T residual,
                 BfgsStep<T>& dense_bfgs) const {
    const SingleThread group;
    BfgsStep<T> bfgs(bfgs_memory, int(params.n), tiles.stride);
    for (int64_t j = 0; j < params.n; ++j) {
      bfgs.scaling[j] = 1;
      bfgs.b[j] = dense_bfgs.column_sums[j];  // so that the first residual is |c - c~|_1
    }
    run_iteration(row_update, bfgs);
    const T sparse_error = bfgs.compute_residual(group, /*normalize=*/!params.partial).residual;
    initialize_subproblem(params, dense_bfgs, bfgs);

    // Solving the subproblem more accurately than it approximates the dense problem has no benefit.
    const T expected_residual = sparse_error * min(residual, T(1));
    const T tol = kToleranceRatio * max(T(params.tol), expected_residual);
    T sparse_residual = residual;
    for (int iterations = 1; iterations < kMaxIterations && !tiles.should_abort(); ++iterations) {
      sparse_residual = bfgs.compute_residual(group, /*normalize=*/!params.partial).residual;
      const bool unconverged = sparse_residual > tol;
      if (!unconverged) {
        break;
      }
      const bool should_rebuild = bfgs.take_step(group);
      if (should_rebuild && !absorb_potentials(bfgs)) {
        break;
      }
      clamp_to_trust_region(bfgs);
      run_iteration(row_update, bfgs);
    }

    for (int64_t j = 0; j < params.n; ++j) {
      const bool has_sparse_entries = bfgs.b[j] > 0;
      const T step = has_sparse_entries ? bfgs.base[j] + bfgs.shift[j] : fast_log(get_marginal_ratio(dense_bfgs, j));
      dense_bfgs.step[j] = is_nan(step) ? 0 : clamp(step, -kMaxStep, kMaxStep);
    }
    return max(sparse_residual, kErrorGrowth * expected_residual);
  }

 private:
  // The subproblem is solved to this fraction of the tolerance, which leaves the rest for sparsification error.
  static constexpr T kToleranceRatio = T(0.25);
  static constexpr int kMaxIterations = 300;
  // A step raises entries that were too small to be stored, so the sparsification error grows by up to about this
  // factor.
  static constexpr T kErrorGrowth = 4;
  // The trust region of a step is kTrustRadius. Outside it, the log of the target marginal changes at kTargetDecayRate.
  static constexpr T kTrustRadius = 20;
  static constexpr T kTargetDecayRate = T(0.1);
  // Maximum change of a potential. A longer step depends on entries that underflowed and are missing from the
  // sparsified plan.
  static constexpr T kMaxStep = 60;

  const TiledMatrix<T>& tiles;
  const SparsifiedPlan<T>& sparse_plan;
  const Marginals<T>& marginals;
  T* const bfgs_memory;  // (BfgsStep::kArrayCount, stride)
  T* const target;       // (stride) b c~ / c
  T* const absorbed;     // (stride) the part of the step that is absorbed into the sparsified plan
  T* const row_lse;      // (padded_m) r after that part of the step

  // Returns b_j / c_j.
  static T get_marginal_ratio(const BfgsStep<T>& dense_bfgs, int64_t j) {
    return max(dense_bfgs.b[j], T(FloatTraits<T>::kTiny)) / max(dense_bfgs.column_sums[j], T(FloatTraits<T>::kTiny));
  }

  void run_iteration(const RowUpdate<T>& row_update, BfgsStep<T>& bfgs) const {
    marginals.run_iteration(row_update, TileOrder::kAscending, bfgs.column_sums, [&](int64_t tile, int worker) {
      marginals.accumulate_rows(sparse_plan.get_rows(tile), tile * kTileRows, row_update, row_lse, bfgs.scaling,
                                worker);
    });
  }

  // Sets the target marginal of `bfgs`, and zeroes its potentials. Its column sums must be c~, and are not modified.
  void initialize_subproblem(const SinkhornParams<T>& params, const BfgsStep<T>& dense_bfgs, BfgsStep<T>& bfgs) const {
    const SingleThread group;
    for (int64_t j = 0; j < params.n; ++j) {
      target[j] = bfgs.column_sums[j] * get_marginal_ratio(dense_bfgs, j);
    }
    SinkhornParams<T> sparse_params = params;
    sparse_params.b = target;
    bfgs.initialize(group, sparse_params, sum_weights(group, target, params.n));
    memcpy(target, bfgs.b, params.n * sizeof(T));
    memset(bfgs.base, 0, params.n * sizeof(T));
    memset(absorbed, 0, params.n * sizeof(T));
  }

  // Lowers the target of a column whose step exceeds kTrustRadius, and raises it if the step is below -kTrustRadius.
  // Otherwise the potentials would diverge when the sparsity pattern makes the target infeasible.
  void clamp_to_trust_region(const BfgsStep<T>& bfgs) const {
    SDM_SIMD()
    for (int64_t j = 0; j < tiles.n; ++j) {
      const T step = bfgs.base[j] + bfgs.shift[j];
      const T excess = step - clamp(step, -kTrustRadius, kTrustRadius);
      bfgs.b[j] = target[j] * fast_exp(-kTargetDecayRate * excess);
    }
  }

  // Absorbs the new bfgs.base into the sparsified plan. Returns false instead if the step exceeds kMaxStep.
  bool absorb_potentials(const BfgsStep<T>& bfgs) const {
    T* scaling = bfgs.column_sums;  // Reuses the buffer, which the next iteration overwrites.
    for (int64_t j = 0; j < tiles.n; ++j) {
      const T change = bfgs.base[j] - absorbed[j];
      if (max(abs(change), abs(bfgs.base[j])) > kMaxStep) {
        return false;
      }
      scaling[j] = fast_exp(change);
      absorbed[j] = bfgs.base[j];
    }
    run_parallel(tiles.worker_count, [&](int worker) {
      FlushDenormalsGuard denormals_guard;
      tiles.for_each_tile(worker, [&](int64_t tile) {
        T row_sums[kTileRows];
        sparse_plan.get_rows(tile).scale_columns(scaling, row_sums);
        for (int i = 0; i < kTileRows; ++i) {
          row_lse[tile * kTileRows + i] += fast_log(row_sums[i]);
        }
      });
    });
    return true;
  }
};

}  // namespace
}  // namespace sdm
