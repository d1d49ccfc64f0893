// Gradients of the transport scores on the CPU, by implicit differentiation. sdm_fast/ops/transport/ has the
// derivation.
//
// At the solution, p_ij = softmax_j(z_ij + g_j) and d log S_i = theta_i d LSE_j(z_ij + g_j). For DSA, theta is eps /
// (eps + tau); for partial transport it is 0 on rows at capacity and 1 on the others. With w = dL/d log S, constraining
// the column sums to b gives the adjoint lam, and from it the gradients:
//
//     H lam = p^T (theta w),   H = diag(p^T S) - p^T diag((1 - theta) S) p,
//     dL/dz_ij = p_ij (theta_i w_i + (1 - theta_i) S_i (p lam)_i - S_i lam_j),   dL/db = lam.
//
// The tiles hold p. Conjugate gradient, preconditioned by the column sums p^T S, solves for lam with one reduction over
// the tiles per iteration.
//
// If p exceeds the memory budget, the first reduction also builds a sparsified plan. If its error is within the
// tolerance, it replaces p. Otherwise it is the preconditioner, so that few dense iterations are needed.
#pragma once
#include "sinkhorn/conjugate_gradient.h"
#include "sinkhorn/feature_gradients.h"
#include "sinkhorn/problem.h"
#include "sinkhorn/sparsified_plan.h"
#include "sinkhorn/tiles.h"

namespace sdm {
namespace {

template <class T>
class AdjointSolver {
 public:
  AdjointSolver(const SinkhornParams<T>& shape, int thread_count, int64_t budget_bytes, CancellationToken& cancellation,
                Arena& arena)
      : sparse_plan_bytes(SparsifiedPlan<T>::get_budget_bytes(shape, budget_bytes)),
        tiles(shape, thread_count, budget_bytes - sparse_plan_bytes, cancellation, arena),
        sparse_plan(shape, tiles, sparse_plan_bytes, arena),
        feature_gradients(tiles, arena),
        dense_cg(tiles.padded_n, arena),
        sparse_cg(sparse_plan.is_enabled ? tiles.padded_n : 0, arena),
        stride(tiles.stride),
        g(arena.allocate<T>(stride)),
        ones(arena.allocate<T>(stride)),
        adjoint(arena.allocate<T>(stride)),
        rhs(arena.allocate<T>(stride)),
        dense_sums(arena.allocate<T>(stride)),
        sparse_sums(arena.allocate<T>(stride)),
        mass(arena.allocate<T>(tiles.get_padded_m())),
        fixed_mass(arena.allocate<T>(tiles.get_padded_m())),
        grad_lse(arena.allocate<T>(tiles.get_padded_m())),
        worker_sums(arena.allocate<T>(tiles.worker_count * kSumsPerReduction * stride)) {}

  // Writes the gradients of problem `index` of the batch.
  void run(const SinkhornBackwardParams<T>& batch_params, int64_t index) {
    const SinkhornParams<T> params = select_problem<T>(batch_params, index);
    const T* grad_output = batch_params.grad_output + index * params.m;
    T* grad_x = batch_params.grad_x + index * params.m * params.d;
    T* grad_y = batch_params.grad_y + index * params.n * params.d;
    T* grad_a = batch_params.grad_a + index * params.m;
    T* grad_b = batch_params.grad_b + index * params.n;
    T* grad_log_a = grad_a;  // in place; divided by a below
    const T total_b = sum_weights(SingleThread{}, params.b, params.n);

    initialize_row_terms(params, grad_output, total_b, grad_log_a);
    for (int64_t j = 0; j < tiles.padded_n; ++j) {
      g[j] = j < params.n ? params.potentials[j] / T(params.eps) : -FloatTraits<T>::kInfinity;
      ones[j] = 1;
    }
    if (!tiles.pack_y(params) || !run_first_reduction(params)) {
      // A feature is not finite, or the call is canceled.
      fill_with_nan(grad_x, params.m * params.d);
      fill_with_nan(grad_y, params.n * params.d);
      fill_with_nan(grad_a, params.m);
      fill_with_nan(grad_b, params.n);
      fill_with_nan(params.stats, kStatCount);
      return;
    }

    const bool is_sparse_plan_accurate = sparse_plan.is_enabled && sparse_plan.get_error_bound() <= params.tol;
    if (sparse_plan.is_enabled) {
      compute_sparse_sums();
    }
    if (sparse_plan.is_enabled && !is_sparse_plan_accurate) {
      match_column_sums();
    }
    params.stats[kResidual] =
        is_sparse_plan_accurate ? solve_sparse(rhs, adjoint, T(params.tol), params.max_iter) : solve_dense(params);

    feature_gradients.initialize(params);
    run_parallel(tiles.worker_count, [&](int worker) {
      FlushDenormalsGuard denormals_guard;
      tiles.for_each_tile(worker, [&](int64_t tile) {
        if (is_sparse_plan_accurate) {
          backpropagate_sparse(params, tile, worker, grad_x, grad_log_a);
        } else {
          backpropagate_dense(params, tile, worker, grad_x, grad_log_a);
        }
      });
    });
    feature_gradients.write_grad_y(params, grad_y);
    for (int64_t i = 0; i < params.m; ++i) {
      const T a = get_row_weight(params, i);
      grad_a[i] = a > 0 ? grad_log_a[i] / a : 0;
    }
    for (int64_t j = 0; j < params.n; ++j) {
      grad_b[j] = adjoint[j] / total_b;
    }
  }

 private:
  // The first reduction computes two sums over the rows: the right-hand side and the column sums.
  static constexpr int kSumsPerReduction = 2;
  // H can be singular. Scaling its diagonal up by a few ULP keeps it positive definite.
  static constexpr T kRidge = 1 + (sizeof(T) == 4 ? T(5e-7) : T(1e-15));
  // A column with a smaller sum is treated as empty, because dividing by the sum could overflow.
  static constexpr T kMinColumnSum = T(1e4) * FloatTraits<T>::kTiny;
  // Sparsification targets this fraction of the tolerance, because it can only estimate its error in advance.
  static constexpr T kSparseErrorRatio = T(0.25);
  // Stopping criteria of the sparse solve when it is the preconditioner.
  static constexpr T kPreconditionerTolerance = T(1e-3);
  static constexpr int kMaxPreconditionerIterations = 100;

  const int64_t sparse_plan_bytes;
  const TiledMatrix<T> tiles;
  const SparsifiedPlan<T> sparse_plan;
  const FeatureGradients<T> feature_gradients;
  const ConjugateGradient<T> dense_cg;
  const ConjugateGradient<T> sparse_cg;
  const int64_t stride;
  T* const g;            // (stride) the potentials, in units of eps
  T* const ones;         // (stride)
  T* const adjoint;      // (stride) lam
  T* const rhs;          // (stride) p^T (theta w)
  T* const dense_sums;   // (stride) p^T S
  T* const sparse_sums;  // (stride) p^T S for the sparsified plan
  T* const mass;         // (padded_m) S, with b normalized to sum to 1
  T* const fixed_mass;   // (padded_m) (1 - theta) S, the part of the mass independent of the row's LSE
  T* const grad_lse;     // (padded_m) theta w, the gradient for the row's LSE
  T* const worker_sums;  // (worker_count, kSumsPerReduction, stride)

  static void fill_with_nan(T* values, int64_t count) {
    for (int64_t k = 0; k < count; ++k) {
      values[k] = T(NAN);
    }
  }

  static T get_row_weight(const SinkhornParams<T>& params, int64_t i) {
    return params.a ? params.a[i] : 1 / T(params.m);
  }

  // Writes mass, fixed_mass and grad_lse, and initializes dL/d log a with the terms that do not depend on the adjoint.
  SDM_INLINE void initialize_row_terms(const SinkhornParams<T>& params,
                                       const T* grad_output,  // (m) dL/dscores
                                       T total_b,
                                       T* grad_log_a  // (m)
  ) const {
    const T dsa_theta = T(params.eps / (params.eps + params.tau_or_k));
    for (int64_t i = 0; i < params.m; ++i) {
      const T a = get_row_weight(params, i);
      const T score = params.log ? fast_exp(params.scores[i]) : params.scores[i];
      const T partial_theta = score < 1 ? T(1) : T(0);
      const T theta = params.partial ? partial_theta : dsa_theta;
      const T grad_log_score = params.log ? grad_output[i] : grad_output[i] * score;
      const T w = a == 0 ? 0 : grad_log_score;
      mass[i] = (params.partial ? score * a * T(params.tau_or_k) : score) / total_b;
      fixed_mass[i] = mass[i] * (1 - theta);
      grad_lse[i] = theta * w;
      // d log S / d log a = 1 - theta. A partial transport score is S / capacity, which subtracts 1 from that
      // derivative.
      grad_log_a[i] = (params.partial ? 0 : w) - grad_lse[i];
    }
    for (int64_t i = params.m; i < tiles.get_padded_m(); ++i) {
      mass[i] = 0;
      fixed_mass[i] = 0;
      grad_lse[i] = 0;
    }
  }

  // Calls visit(rows, first_row) on each row block of a tile of p. Recomputes the tile unless it is already cached.
  template <class Visit>
  void visit_dense_rows(const SinkhornParams<T>& params, int64_t tile, int worker, bool is_first_reduction,
                        Visit visit) const {
    const bool is_stale = is_first_reduction || !tiles.is_cached(tile);
    if (is_stale) {
      T row_offsets[kTileRows];
      tiles.compute_kernel_matrix(params, tile, worker, g, row_offsets);
    }
    tiles.for_each_row_block(tile, worker, [&](const DenseRows<T>& rows, int64_t first_row) {
      if (is_stale) {
        normalize_row_sums(rows);
      }
      visit(rows, first_row);
    });
  }

  void normalize_row_sums(const DenseRows<T>& rows) const {
    const int64_t width = tiles.padded_n;
    T row_sums[kTileRows];
    rows.multiply(ones, row_sums);
    for (int i = 0; i < rows.row_count; ++i) {
      T* row = rows.get_row(i);
      const T scale = 1 / row_sums[i];
      for (int64_t j = 0; j < width; ++j) {
        row[j] *= scale;
      }
    }
  }

  // Calls visit_tile(tile, worker, sums) on each tile to accumulate into `sums` of shape (kSumsPerReduction, stride).
  // Returns the total over the workers, which is valid until the next reduction.
  template <class VisitTile>
  const T* reduce_tiles(VisitTile visit_tile) const {
    const int64_t size = kSumsPerReduction * stride;
    run_parallel(tiles.worker_count, [&](int worker) {
      FlushDenormalsGuard denormals_guard;
      T* sums = worker_sums + worker * size;
      memset(sums, 0, size * sizeof(T));
      tiles.for_each_tile(worker, [&](int64_t tile) { visit_tile(tile, worker, sums); });
    });
    for (int worker = 1; worker < tiles.worker_count; ++worker) {
      for (int64_t j = 0; j < size; ++j) {
        worker_sums[j] += worker_sums[worker * size + j];
      }
    }
    return worker_sums;
  }

  // Computes rhs, dense_sums and the sparsified plan. Returns false if the problem must be aborted.
  bool run_first_reduction(const SinkhornParams<T>& params) const {
    double total_grad_lse = FloatTraits<T>::kTiny;
    for (int64_t i = 0; i < params.m && sparse_plan.is_enabled; ++i) {
      total_grad_lse += abs(grad_lse[i]);
    }
    const T* totals = reduce_tiles([&](int64_t tile, int worker, T* sums) {
      visit_dense_rows(params, tile, worker, /*is_first_reduction=*/true,
                       [&](const DenseRows<T>& p, int64_t first_row) {
                         p.add_weighted_rows(grad_lse + first_row, sums);
                         p.add_weighted_rows(mass + first_row, sums + stride);
                       });
      if (sparse_plan.is_enabled) {
        sparsify_tile(tile, worker, T(total_grad_lse), T(params.tol));
      }
    });
    memcpy(rhs, totals, stride * sizeof(T));
    memcpy(dense_sums, totals + stride, stride * sizeof(T));
    return !tiles.should_abort();
  }

  // A row affects the gradients through its mass and through grad_lse, so its importance averages both fractions.
  void sparsify_tile(int64_t tile, int worker, T total_grad_lse, T tol) const {
    T importance[kTileRows];
    T row_sums[kTileRows];
    for (int i = 0; i < kTileRows; ++i) {
      const int64_t row = tile * kTileRows + i;
      importance[i] = (mass[row] + abs(grad_lse[row]) / total_grad_lse) / 2;
      row_sums[i] = 1;
    }
    sparse_plan.sparsify_tile(tile, {tiles.get_tile_data(tile, worker), ones, row_sums, importance},
                              kSparseErrorRatio * tol);
  }

  // Computes the sparsified plan's own column sums, with which its H is also positive definite. An empty column uses
  // the dense sum.
  void compute_sparse_sums() const {
    const T* totals = reduce_tiles([&](int64_t tile, int, T* sums) {
      sparse_plan.get_rows(tile).add_weighted_rows(mass + tile * kTileRows, sums);
    });
    for (int64_t j = 0; j < tiles.padded_n; ++j) {
      sparse_sums[j] = totals[j] > kMinColumnSum ? totals[j] : dense_sums[j];
    }
  }

  // Rescales the sparsified plan's columns toward the dense column sums, which improves it as a preconditioner.
  void match_column_sums() const {
    T* scaling = adjoint;  // Reuses the buffer, which is not needed yet.
    divide_by_sums(sparse_sums, dense_sums, scaling);
    run_parallel(tiles.worker_count, [&](int worker) {
      FlushDenormalsGuard denormals_guard;
      T row_sums[kTileRows];
      tiles.for_each_tile(worker, [&](int64_t tile) { sparse_plan.get_rows(tile).scale_columns(scaling, row_sums); });
    });
    compute_sparse_sums();
  }

  // Adds these rows' contribution to p^T diag(fixed_mass) p vector, the second term of H vector, to `sums`.
  template <class Rows>
  SDM_INLINE void add_coupling(const Rows& p, int64_t first_row, const T* vector, T* sums) const {
    T weights[kTileRows];
    p.multiply(vector, weights);
    for (int i = 0; i < p.padded_row_count; ++i) {
      weights[i] *= fixed_mass[first_row + i];
    }
    p.add_weighted_rows(weights, sums);
  }

  // Computes out = H vector from the column sums and the total of add_coupling. Returns false if the problem must be
  // aborted.
  bool finish_hessian_product(const T* column_sums, const T* vector, const T* coupling, T* out) const {
    for (int64_t j = 0; j < tiles.padded_n; ++j) {
      out[j] = column_sums[j] * kRidge * vector[j] - coupling[j];
    }
    return !tiles.should_abort();
  }

  void divide_by_sums(const T* column_sums, const T* vector, T* out) const {
    SDM_SIMD()
    for (int64_t j = 0; j < tiles.padded_n; ++j) {
      out[j] = column_sums[j] > kMinColumnSum ? vector[j] / column_sums[j] : T(0);
    }
  }

  // Solves H solution = target with the sparsified plan instead of p. Returns the relative residual.
  T solve_sparse(const T* target, T* solution, T tol, int max_iter) const {
    auto multiply = [&](const T* vector, T* out) {
      const T* coupling = reduce_tiles([&](int64_t tile, int, T* sums) {
        add_coupling(sparse_plan.get_rows(tile), tile * kTileRows, vector, sums);
      });
      return finish_hessian_product(sparse_sums, vector, coupling, out);
    };
    auto precondition = [&](const T* residual, T* out) { divide_by_sums(sparse_sums, residual, out); };
    return sparse_cg.solve(target, solution, tol, max_iter, multiply, precondition);
  }

  // Solves H adjoint = rhs. Returns the relative residual.
  T solve_dense(const SinkhornParams<T>& params) const {
    auto multiply = [&](const T* vector, T* out) {
      const T* coupling = reduce_tiles([&](int64_t tile, int worker, T* sums) {
        visit_dense_rows(params, tile, worker, /*is_first_reduction=*/false,
                         [&](const DenseRows<T>& p, int64_t first_row) { add_coupling(p, first_row, vector, sums); });
      });
      return finish_hessian_product(dense_sums, vector, coupling, out);
    };
    auto precondition = [&](const T* residual, T* out) {
      if (sparse_plan.is_enabled) {
        solve_sparse(residual, out, kPreconditionerTolerance, kMaxPreconditionerIterations);
      } else {
        divide_by_sums(dense_sums, residual, out);
      }
    };
    return dense_cg.solve(rhs, adjoint, T(params.tol), params.max_iter, multiply, precondition);
  }

  // Completes dL/d log a for these rows, and computes term_i in dL/dz_ij = p_ij (term_i - S_i lam_j).
  template <class Rows>
  SDM_INLINE void compute_row_terms(const Rows& p, int64_t first_row,
                                    T* terms,      // (kTileRows)
                                    T* grad_log_a  // (m)
  ) const {
    p.multiply(adjoint, terms);
    const int64_t row_count = min<int64_t>(p.padded_row_count, tiles.m - first_row);
    for (int i = 0; i < row_count; ++i) {
      const int64_t row = first_row + i;
      const T constraint_term = fixed_mass[row] * terms[i];
      grad_log_a[row] -= constraint_term;
      terms[i] = grad_lse[row] + constraint_term;
    }
  }

  // Converts a dense tile from p to dL/dz in place, and backpropagates it to the features.
  void backpropagate_dense(const SinkhornParams<T>& params, int64_t tile, int worker, T* grad_x, T* grad_log_a) const {
    const int64_t width = tiles.padded_n;
    visit_dense_rows(params, tile, worker, /*is_first_reduction=*/false, [&](const DenseRows<T>& p, int64_t first_row) {
      T terms[kTileRows];
      compute_row_terms(p, first_row, terms, grad_log_a);
      for (int i = 0; i < p.row_count; ++i) {
        const T term = terms[i];
        const T row_mass = mass[first_row + i];
        T* __restrict__ row = p.get_row(i);
        for (int64_t j = 0; j < width; ++j) {
          row[j] *= term - row_mass * adjoint[j];
        }
      }
    });
    feature_gradients.add_tile(params, tile, worker, grad_x, [&] {
      feature_gradients.multiply_dense(tiles.get_tile_data(tile, worker), tiles.get_row_count(tile), worker);
    });
  }

  // Converts a tile of the sparsified plan from p to dL/dz in place, and backpropagates it to the features.
  void backpropagate_sparse(const SinkhornParams<T>& params, int64_t tile, int worker, T* grad_x, T* grad_log_a) const {
    const SparseRows<T> p = sparse_plan.get_rows(tile);
    const int64_t first_row = tile * kTileRows;
    T terms[kTileRows];
    compute_row_terms(p, first_row, terms, grad_log_a);
    p.for_each_segment([&](const Segment<T> segment) {
      const T term = terms[segment.row] * p.scales[segment.row];
      const T row_mass = mass[first_row + segment.row] * p.scales[segment.row];
      const T* block_adjoint = adjoint + segment.first_column;
      for (int k = 0; k < segment.length; ++k) {
        segment.values[k] *= term - row_mass * block_adjoint[segment.columns[k]];
      }
    });
    feature_gradients.add_tile(params, tile, worker, grad_x, [&] { feature_gradients.multiply_sparse(p, worker); });
  }
};

}  // namespace
}  // namespace sdm
