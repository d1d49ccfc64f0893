// The entry points of the kernels that train convolutional networks on the CPU.
#pragma once
#include "batch_norm/params.h"
#include "convolution/params.h"

namespace sdm {

struct TrainingKernels {
  void (*batch_norm_forward)(const BatchNormForwardParams&, int thread_count);
  void (*batch_norm_backward)(const BatchNormBackwardParams&, int thread_count);
  void (*convolve)(const ConvolutionParams&, int thread_count);
  void (*accumulate_weight_gradient)(const WeightGradientParams&, int worker_count);
};

extern const TrainingKernels portable_training_kernels;
extern const TrainingKernels avx2_training_kernels;
extern const TrainingKernels avx512_training_kernels;

}  // namespace sdm
