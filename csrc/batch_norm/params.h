// Parameters of the fused residual addition, batch norm and leaky ReLU. `channels` is a multiple of 16.
#pragma once
#include <cstdint>

namespace sdm {

struct BatchNormParams {
  const float* input;   // (row_count, channels)
  const float* weight;  // (channels)
  const float* bias;    // (channels)
  float* statistics;    // (3, channels) the mean, the inverse standard deviation and the biased variance
  int64_t row_count;
  int64_t channels;
  float negative_slope;
};

struct BatchNormForwardParams : BatchNormParams {
  const float* residual;  // (row_count, channels), or null
  float* sum;             // (row_count, channels) input + residual, or null without a residual
  float* output;          // (row_count, channels)
  double eps;
};

// `input` is what the forward pass normalized: the sum, if it had a residual.
struct BatchNormBackwardParams : BatchNormParams {
  const float* grad_output;  // (row_count, channels)
  const float* grad_sum;     // (row_count, channels), or null
  float* grad_input;         // (row_count, channels)
  float* grad_affine;        // (2, channels) the gradients of the weight and the bias
};

}  // namespace sdm
