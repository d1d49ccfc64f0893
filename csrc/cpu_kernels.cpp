// The dispatch table of CPU kernels for one instruction set; CMakeLists.txt defines SDM_KERNELS and SDM_VECTOR_BYTES.
// The kernels use no standard containers: the linker could keep the AVX-512 instantiation of a template and call it on
// a CPU without AVX-512.
#include "augment/augment.h"
#include "common/l2_normalize.h"
#include "mcr/mcr.h"
#include "mcr/series.h"
#include "quantized_linear/quantized_linear.h"
#include "sinkhorn/backward.h"
#include "sinkhorn/batch.h"
#include "sinkhorn/forward.h"
#include "top_k/distances.h"
#include "top_k/top_k.h"

namespace sdm {
namespace {

template <class T>
constexpr TypedKernels<T> kTypedKernels = {
    for_each_problem<SinkhornSolver<T>, SinkhornParams<T>>,
    for_each_problem<AdjointSolver<T>, SinkhornBackwardParams<T>>,
    mcr_forward<T>,
    mcr_backward<T>,
    combine_matrices<T>,
};

}  // namespace

extern const CpuKernels SDM_KERNELS = {kTypedKernels<float>, kTypedKernels<double>,
                                       augment_images,       quantized_linear_forward,
                                       find_top_k,           compute_squared_distances};

}  // namespace sdm
