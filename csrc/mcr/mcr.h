// Fused forward and backward passes of the matrix contrastive regularization (MCR) series.
// sdm_fast/ops/matrix/combinations.py defines the formulas and the symbols.
#pragma once
#include "common/gemm.h"
#include "common/l2_normalize.h"
#include "common/workspace.h"
#include "kernel_params.h"
#include "mcr/series.h"

namespace sdm {
namespace {

// One problem's views into the tensors that the forward pass saves for the backward pass.
template <class T>
struct McrProblem {
  McrProblem(const McrParams<T>& params, int64_t index)
      : is_gram(params.row_count <= params.d),
        n(min(params.row_count, params.d)),
        X{params.centered + index * params.row_count * params.d, params.row_count, params.d},
        Y{X.data + params.batch_size * params.row_count * params.d, params.row_count, params.d},
        combinations(params.combinations + index * n * n),
        combination_stride(params.batch_size * n * n) {}

  Matrix<T> get_combination(Combination index) const { return {combinations + index * combination_stride, n, n}; }

  const bool is_gram;
  const int64_t n;
  const Matrix<const T> X;
  const Matrix<const T> Y;
  T* const combinations;
  const int64_t combination_stride;
};

// Computes the linear combinations and the loss from X and Y.
template <class T>
class McrSeries {
  // For each power m, the stack holds T^m, G^m and E_m. E_1 is W.
  enum Channel { kT, kG, kE, kChannelCount };

 public:
  McrSeries(const McrForwardParams<T>& params, int thread_count, Arena& arena)
      : params(params),
        thread_count(thread_count),
        n(min(params.row_count, params.d)),
        gemm(thread_count, arena),
        stack(arena.allocate<T>(params.depth * kChannelCount * n * n)) {}

  void run(int64_t index) const {
    const McrProblem<T> problem(params, index);
    // With X and Y transposed, the covariance form has the same expressions for T and G as the Gram form.
    const Matrix<const T> X = problem.is_gram ? problem.X : problem.X.transpose();
    const Matrix<const T> Y = problem.is_gram ? problem.Y : problem.Y.transpose();
    const double square_work = double(n) * n * n;
    const double first_power_work = double(n) * n * X.columns;
    gemm.run_tasks(2, first_power_work,
                   [&](int task, const Gemm<T>& gemm) { compute_first_power(gemm, task == 0 ? kT : kG, X, Y); });

    // Step m computes E_m and, except in the last step, the next powers of T and G. Of two threads, one runs the first
    // task and one the others, so the most expensive task comes first.
    for (int64_t m = 1; m <= params.depth; ++m) {
      const bool is_last = m == params.depth;
      const bool is_t_first = m == 1 && !is_last;
      const Channel channels[] = {is_t_first ? kT : kE, is_t_first ? kE : kT, kG};
      const double work = m == 1 && !problem.is_gram ? first_power_work : square_work;
      gemm.run_tasks(is_last ? 1 : kChannelCount, work, [&](int task, const Gemm<T>& gemm) {
        if (channels[task] != kE) {
          compute_power(gemm, channels[task], m + 1);
        } else if (m > 1) {
          compute_derivative(gemm, m);
        } else if (problem.is_gram) {
          multiply_symmetric(gemm, get_term(kE, 1), get_term(kT, 1), get_term(kT, 1).transpose(), T(params.mu));
        } else {
          multiply_symmetric(gemm, get_term(kE, 1), X, X.transpose());
        }
      });
    }
    combine_matrices(stack, params.coefficients, problem.combinations, problem.combination_stride,
                     params.depth * kChannelCount, kCombinationCount,
                     /*batch_size=*/1, n, thread_count);

    gemm.run_tasks(problem.is_gram ? 2 : 1, square_work, [&](int task, const Gemm<T>& gemm) {
      if (task == 0) {
        params.loss[index] = compute_loss(problem);
      } else {
        // In the Gram form, W = mu T T^T also depends on T, which adds 2 T^T F_W to the derivative in T.
        gemm({problem.get_combination(kDerivativeT), get_term(kT, 1).transpose(), problem.get_combination(kFactorW), 2,
              OutputMode::kAccumulate});
      }
    });
  }

 private:
  Matrix<T> get_term(Channel channel, int64_t m) const {
    return {stack + ((m - 1) * kChannelCount + channel) * n * n, n, n};
  }

  // Computes out = scale * a @ b for a symmetric result, at about half the cost of a full GEMM.
  static void multiply_symmetric(const Gemm<T>& gemm, Matrix<T> out, Matrix<const T> a, Matrix<const T> b,
                                 T scale = 1) {
    gemm({out, a, b, scale, OutputMode::kOverwrite, OutputRegion::kLowerTriangle});
    mirror_lower_triangle(out);
  }

  // Computes T or G.
  void compute_first_power(const Gemm<T>& gemm, Channel channel, Matrix<const T> X, Matrix<const T> Y) const {
    const T inverse_mu = T(1 / params.mu);
    if (channel == kT) {
      gemm({get_term(kT, 1), Y, X.transpose(), inverse_mu});
    } else {
      multiply_symmetric(gemm, get_term(kG, 1), Y, Y.transpose(), inverse_mu);
    }
  }

  // Computes T^m or G^m.
  void compute_power(const Gemm<T>& gemm, Channel channel, int64_t m) const {
    if (channel == kT) {
      gemm({get_term(kT, m), get_term(kT, m - 1), get_term(kT, 1)});
    } else {
      multiply_symmetric(gemm, get_term(kG, m), get_term(kG, m - 1), get_term(kG, 1));
    }
  }

  // Computes E_m = E_(m - 1) G + G^(m - 1) W. Neither term is symmetric, but their sum is.
  void compute_derivative(const Gemm<T>& gemm, int64_t m) const {
    gemm({get_term(kE, m), get_term(kE, m - 1), get_term(kG, 1), 1, OutputMode::kOverwrite,
          OutputRegion::kLowerTriangle});
    gemm({get_term(kE, m), get_term(kG, m - 1), get_term(kE, 1), 1, OutputMode::kAccumulate,
          OutputRegion::kLowerTriangle});
    mirror_lower_triangle(get_term(kE, m));
  }

  T compute_loss(const McrProblem<T>& problem) const {
    const double uniformity = compute_product_trace<T>(problem.get_combination(kFactorT), get_term(kT, 1));
    const double within_view = compute_product_trace<T>(problem.get_combination(kFactorG), get_term(kG, 1).transpose());
    const double across_views =
        compute_product_trace<T>(problem.get_combination(kFactorW), get_term(kE, 1).transpose());
    return T(uniformity + within_view + across_views);
  }

  const McrForwardParams<T>& params;
  const int thread_count;
  const int64_t n;
  const Gemm<T> gemm;
  T* const stack;  // (depth, kChannelCount, n, n)
};

// Computes the gradients of X and Y from the linear combinations.
template <class T>
class McrGradient {
 public:
  McrGradient(const McrBackwardParams<T>& params, int thread_count, Arena& arena)
      : params(params), gemm(thread_count, arena) {}

  void run(int64_t index) const {
    const McrProblem<T> problem(params, index);
    const int64_t element_count = params.row_count * params.d;
    const Matrix<const T> X = problem.X;
    const Matrix<const T> Y = problem.Y;
    const Matrix<const T> derivative_t = problem.get_combination(kDerivativeT);
    const Matrix<const T> derivative_g = problem.get_combination(kDerivativeG);
    const Matrix<T> grad_x{params.grad_z1 + index * element_count, params.row_count, params.d};
    const Matrix<T> grad_y{params.grad_z2 + index * element_count, params.row_count, params.d};

    if (problem.is_gram) {
      gemm({grad_x, derivative_t, Y});
      gemm({grad_y, derivative_t.transpose(), X});
      gemm({grad_y, derivative_g, Y, 1, OutputMode::kAccumulate});
    } else {
      gemm({grad_x, Y, derivative_t.transpose()});
      gemm({grad_x, X, problem.get_combination(kFactorW), 2, OutputMode::kAccumulate});
      gemm({grad_y, X, derivative_t});
      gemm({grad_y, Y, derivative_g, 1, OutputMode::kAccumulate});
    }
    if (params.shift_derivative != 0) {
      for (int64_t k = 0; k < element_count; ++k) {
        grad_x.data[k] -= T(params.shift_derivative) * X.data[k];
      }
    }
  }

 private:
  const McrBackwardParams<T>& params;
  const Gemm<T> gemm;
};

// Calls Task::run for each problem. If batch_size >= thread_count, it parallelizes over problems, otherwise within
// GEMMs.
template <class Task, class Params>
void for_each_view_pair(const Params& params, int thread_count) {
  constexpr double kGrainSize = 1e5;  // multiply-adds of one GEMM
  const double work = double(params.batch_size) * params.row_count * params.d * min(params.row_count, params.d);
  const int task_count = params.batch_size >= thread_count ? get_worker_count(work, kGrainSize, thread_count) : 1;
  const int threads_per_task = task_count > 1 ? 1 : thread_count;

  Arena size_probe{nullptr};
  Task(params, threads_per_task, size_probe);
  const int64_t task_bytes = size_probe.used_bytes;
  Workspace workspace(task_bytes * task_count);

  run_parallel(task_count, [&](int worker) {
    Arena arena{static_cast<char*>(workspace.data) + worker * task_bytes};
    const Task task(params, threads_per_task, arena);
    for (int64_t index = worker; index < params.batch_size; index += task_count) {
      task.run(index);
    }
  });
}

template <class T>
void mcr_forward(const McrForwardParams<T>& params, int thread_count) {
  normalize_and_center(params.z1, params.z2, params.centered, params.inverse_norms, params.batch_size, params.row_count,
                       params.d, thread_count);
  for_each_view_pair<McrSeries<T>>(params, thread_count);
}

template <class T>
void mcr_backward(const McrBackwardParams<T>& params, int thread_count) {
  for_each_view_pair<McrGradient<T>>(params, thread_count);
  const T* second_inverse_norms = params.inverse_norms + params.batch_size * params.row_count;
  normalize_and_center_backward(params.z1, params.inverse_norms, params.grad_output, params.grad_z1, params.batch_size,
                                params.row_count, params.d, thread_count);
  normalize_and_center_backward(params.z2, second_inverse_norms, params.grad_output, params.grad_z2, params.batch_size,
                                params.row_count, params.d, thread_count);
}

}  // namespace
}  // namespace sdm
