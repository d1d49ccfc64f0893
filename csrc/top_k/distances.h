// Euclidean distances between queries and the candidates that a search has found for them.
#pragma once
#include "common/parallel.h"
#include "common/thread_group.h"
#include "kernel_params.h"

namespace sdm {
namespace {

// Writes values_ij = |queries_i - candidates[indices_ij]|^2. Returns false instead if an index is out of range.
inline bool compute_squared_distances(const TopKParams& params, int thread_count) {
  using S = Simd<float>;
  constexpr double kGrainSize = 1e6;  // subtractions
  const int64_t dim = params.dim;
  for (int64_t pair = 0; pair < params.query_count * params.k; ++pair) {
    if (params.indices[pair] < 0 || params.indices[pair] >= params.candidate_count) {
      return false;
    }
  }
  const int worker_count = get_worker_count(double(params.query_count) * params.k * dim, kGrainSize, thread_count);
  run_parallel_for(params.query_count, worker_count, [&](int64_t row, int) {
    const float* query = params.queries + row * dim;
    for (int64_t pair = row * params.k; pair < (row + 1) * params.k; ++pair) {
      const float* candidate = params.candidates + params.indices[pair] * dim;
      S::Vector sums = {};
      int64_t column = 0;
      for (; column + S::kLanes <= dim; column += S::kLanes) {
        const S::Vector difference = S::at(query + column) - S::at(candidate + column);
        sums += difference * difference;
      }
      float sum = S::reduce_sum(sums);
      for (; column < dim; ++column) {
        sum += (query[column] - candidate[column]) * (query[column] - candidate[column]);
      }
      params.values[pair] = sum;
    }
  });
  return true;
}

}  // namespace
}  // namespace sdm
