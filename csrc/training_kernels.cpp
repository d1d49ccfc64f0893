// The dispatch table of the training kernels for one instruction set. See cpu_kernels.cpp.
#include "training_kernels.h"

#include "batch_norm/batch_norm.h"
#include "convolution/winograd.h"

namespace sdm {

extern const TrainingKernels SDM_KERNELS = {batch_norm_forward, batch_norm_backward, convolve_winograd,
                                            accumulate_winograd_weight_gradient};

}  // namespace sdm
