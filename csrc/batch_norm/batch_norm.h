// Residual addition, training-mode batch norm and leaky ReLU on channels-last feature maps. The forward and the
// backward pass each read them twice: for two sums per channel, and for the result.
#pragma once
#include "batch_norm/params.h"
#include "common/parallel.h"
#include "common/thread_group.h"
#include "common/workspace.h"

namespace sdm {
namespace {

class BatchNorm {
  using S = Simd<float>;
  using Vector = S::Vector;
  static constexpr int kChunkRows = 64;      // Sums are float32 within a chunk of rows, and float64 across chunks.
  static constexpr double kGrainSize = 3e4;  // values

 public:
  BatchNorm(const BatchNormParams& params, int thread_count)
      : params(params),
        channels(params.channels),
        worker_count(get_worker_count(double(params.row_count) * channels, kGrainSize, thread_count)),
        workspace(worker_count * 2 * channels * (sizeof(double) + sizeof(float))),
        totals(static_cast<double*>(workspace.data)),
        chunk_sums(reinterpret_cast<float*>(totals + worker_count * 2 * channels)) {}

  void run_forward(const BatchNormForwardParams forward) const {
    const float* values = forward.residual ? forward.sum : forward.input;
    const int64_t channels = this->channels;
    // Subtracting a chunk's first row avoids cancellation in the variance, if the mean is much larger.
    sum_chunks(
        [=](int64_t offset, int64_t chunk_offset, int64_t, Vector& sum, Vector& sum_of_squares) {
          Vector value = S::at(forward.input + offset);
          if (forward.residual) {
            value += S::at(forward.residual + offset);
            S::at(forward.sum + offset) = value;
          }
          const Vector shifted = value - S::at(values + chunk_offset);
          sum += shifted;
          sum_of_squares += shifted * shifted;
        },
        [=](int64_t chunk_offset) { return values[chunk_offset]; });

    for (int64_t channel = 0; channel < channels; ++channel) {
      const double mean = totals[channel] / params.row_count;
      const double variance = max(0.0, totals[channels + channel] / params.row_count - mean * mean);
      params.statistics[channel] = mean;
      params.statistics[channels + channel] = 1 / std::sqrt(variance + forward.eps);
      params.statistics[2 * channels + channel] = variance;
    }
    for_each_vector([=](int64_t offset, int64_t channel) {
      const Vector result = apply_affine(forward, normalize(forward, values + offset, channel), channel);
      S::at(forward.output + offset) = result > 0 ? result : result * forward.negative_slope;
    });
  }

  void run_backward(const BatchNormBackwardParams backward) const {
    const int64_t channels = this->channels;
    const auto get_gradient = [=](Vector normalized, int64_t offset, int64_t channel) {
      const Vector gradient = S::at(backward.grad_output + offset);
      return apply_affine(backward, normalized, channel) > 0 ? gradient : gradient * backward.negative_slope;
    };
    sum_chunks(
        [=](int64_t offset, int64_t, int64_t channel, Vector& grad_weight, Vector& grad_bias) {
          const Vector normalized = normalize(backward, backward.input + offset, channel);
          const Vector gradient = get_gradient(normalized, offset, channel);
          grad_weight += gradient * normalized;
          grad_bias += gradient;
        },
        [](int64_t) { return 0.f; });

    for (int64_t index = 0; index < 2 * channels; ++index) {
      backward.grad_affine[index] = totals[index];
    }
    const float inverse_count = 1.0 / params.row_count;
    for_each_vector([=](int64_t offset, int64_t channel) {
      const Vector normalized = normalize(backward, backward.input + offset, channel);
      const Vector projection =
          normalized * S::at(backward.grad_affine + channel) + S::at(backward.grad_affine + channels + channel);
      const Vector scale = S::at(backward.weight + channel) * S::at(backward.statistics + channels + channel);
      const Vector result = scale * (get_gradient(normalized, offset, channel) - projection * inverse_count);
      S::at(backward.grad_input + offset) = backward.grad_sum ? result + S::at(backward.grad_sum + offset) : result;
    });
  }

 private:
  static SDM_INLINE Vector normalize(const BatchNormParams& params, const float* values, int64_t channel) {
    return (S::at(values) - S::at(params.statistics + channel)) * S::at(params.statistics + params.channels + channel);
  }

  static SDM_INLINE Vector apply_affine(const BatchNormParams& params, Vector normalized, int64_t channel) {
    return normalized * S::at(params.weight + channel) + S::at(params.bias + channel);
  }

  // Calls function(offset, channel) for each vector of the feature maps.
  template <class Function>
  void for_each_vector(Function function) const {
    run_parallel_for(worker_count, worker_count, [&](int64_t worker, int) {
      const Function local_function = function;  // Stores cannot alias this copy, so its captures stay in registers.
      const int64_t channels = this->channels;
      const int64_t end = params.row_count * (worker + 1) / worker_count;
      for (int64_t row = params.row_count * worker / worker_count; row < end; ++row) {
        for (int64_t channel = 0; channel < channels; channel += S::kLanes) {
          local_function(row * channels + channel, channel);
        }
      }
    });
  }

  // Sums two terms per channel over all rows, into `totals`.
  //
  // accumulate(offset, chunk_offset, channel, first, second) adds the terms of one vector. chunk_offset is that of the
  // same channels in the chunk's first row. If get_shift(chunk_offset) is s != 0, the terms must be x - s and its
  // square, and the totals are those of x and its square.
  template <class Accumulate, class GetShift>
  void sum_chunks(Accumulate accumulate, GetShift get_shift) const {
    run_parallel_for(worker_count, worker_count, [&](int64_t worker, int) {
      const Accumulate local_accumulate = accumulate;
      const int64_t channels = this->channels;
      double* worker_totals = totals + worker * 2 * channels;
      float* sums = chunk_sums + worker * 2 * channels;
      memset(worker_totals, 0, 2 * channels * sizeof(double));
      const int64_t end = params.row_count * (worker + 1) / worker_count;
      for (int64_t first = params.row_count * worker / worker_count; first < end; first += kChunkRows) {
        const int64_t count = min<int64_t>(kChunkRows, end - first);
        memset(sums, 0, 2 * channels * sizeof(float));
        for (int64_t row = first; row < first + count; ++row) {
          for (int64_t channel = 0; channel < channels; channel += S::kLanes) {
            local_accumulate(row * channels + channel, first * channels + channel, channel, S::at(sums + channel),
                             S::at(sums + channels + channel));
          }
        }
        for (int64_t channel = 0; channel < channels; ++channel) {
          const double shift = get_shift(first * channels + channel);
          worker_totals[channel] += sums[channel] + count * shift;
          worker_totals[channels + channel] += sums[channels + channel] + shift * (2 * sums[channel] + count * shift);
        }
      }
    });
    for (int64_t index = 2 * channels; index < worker_count * 2 * channels; ++index) {
      totals[index % (2 * channels)] += totals[index];
    }
  }

  const BatchNormParams& params;
  const int64_t channels;
  const int worker_count;
  const Workspace workspace;
  double* const totals;     // (worker_count, 2, channels)
  float* const chunk_sums;  // (worker_count, 2, channels)
};

inline void batch_norm_forward(const BatchNormForwardParams& params, int thread_count) {
  BatchNorm(params, thread_count).run_forward(params);
}

inline void batch_norm_backward(const BatchNormBackwardParams& params, int thread_count) {
  BatchNorm(params, thread_count).run_backward(params);
}

}  // namespace
}  // namespace sdm
