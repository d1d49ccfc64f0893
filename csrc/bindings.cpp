// Python bindings of the kernels. They take raw addresses instead of tensors, so the module does not depend on the
// torch version. sdm_fast/ops/native.py validates dtype, device and layout before it passes an address.
//
// A function that supports both CPU and CUDA ends in (device, stream_or_threads): -1 and the thread count on the CPU,
// or the device index and the CUDA stream on a GPU.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <chrono>
#include <string>
#include <vector>
#ifdef __GLIBC__
#include <malloc.h>
#endif
#ifdef SDM_AVX_VNNI
#include <cpuid.h>
#endif
#ifdef SDM_NEON_DOTPROD
#include <sys/auxv.h>
#endif

#include "kernel_params.h"
#include "training_kernels.h"
#include "transformer/params.h"

namespace py = pybind11;
using namespace sdm;

namespace {

// Increment this and the expected version in sdm_fast/ops/native.py whenever a name, signature or layout changes.
constexpr int kInterfaceVersion = 8;

using Address = uintptr_t;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

template <class T>
T* to_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class Kernels>
struct InstructionSet {
  std::string name;
  Kernels kernels;
};

// The dispatch tables that exist for every instruction set.
struct KernelTables {
  const CpuKernels* general;
  const TrainingKernels* training;
};

#ifdef SDM_X86
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

#ifdef SDM_AVX_VNNI
// Older versions of Clang compile AVX-VNNI, but do not have it in __builtin_cpu_supports.
bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
}
#endif

// Returns the instruction sets that this CPU supports, widest first.
std::vector<InstructionSet<KernelTables>> detect_instruction_sets() {
  std::vector<InstructionSet<KernelTables>> sets;
#ifdef SDM_X86
  if (has_avx512()) {
    sets.push_back({"avx512", {&avx512_kernels, &avx512_training_kernels}});
  }
  if (has_avx2()) {
    sets.push_back({"avx2", {&avx2_kernels, &avx2_training_kernels}});
  }
#endif
  sets.push_back({"portable", {&portable_kernels, &portable_training_kernels}});
  return sets;
}

// Returns the instruction sets of the int8 kernels that this CPU supports, fastest first. There may be none.
std::vector<InstructionSet<const TransformerKernels*>> detect_int8_instruction_sets() {
  std::vector<InstructionSet<const TransformerKernels*>> sets;
#ifdef SDM_X86
  if (has_avx512() && __builtin_cpu_supports("avx512vnni")) {
    sets.push_back({"avx512_vnni", &avx512_vnni_transformer_kernels});
  }
  if (has_avx512()) {
    sets.push_back({"avx512", &avx512_transformer_kernels});
  }
#ifdef SDM_AVX_VNNI
  if (has_avx_vnni()) {
    sets.push_back({"avx_vnni", &avx_vnni_transformer_kernels});
  }
#endif
  if (has_avx2()) {
    sets.push_back({"avx2", &avx2_transformer_kernels});
  }
#endif
#ifdef SDM_NEON_DOTPROD
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    sets.push_back({"neon_dotprod", &neon_dotprod_transformer_kernels});
  }
#endif
  return sets;
}

template <auto detect_sets>
std::vector<std::string> get_instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : detect_sets()) {
    names.push_back(set.name);
  }
  return names;
}

// The dispatch tables of the selected instruction set.
const CpuKernels* cpu_kernels = nullptr;
const TrainingKernels* training_kernels = nullptr;

void set_instruction_set(size_t index) {
  const KernelTables tables = detect_instruction_sets().at(index).kernels;
  cpu_kernels = tables.general;
  training_kernels = tables.training;
}

template <class T>
const TypedKernels<T>& get_typed_kernels() {
  if constexpr (std::is_same_v<T, float>) {
    return cpu_kernels->f32;
  } else {
    return cpu_kernels->f64;
  }
}

// ID of the thread on which Python runs signal handlers.
unsigned long main_thread_id = 0;

// Runs pending Python signal handlers, and returns whether one raised an exception such as KeyboardInterrupt.
bool is_interrupted() {
  // Acquiring the GIL can block on another thread, so signals are polled at most once per interval.
  constexpr std::chrono::milliseconds kPollInterval(100);
  static std::chrono::steady_clock::time_point last_check;
  if (PyThread_get_thread_ident() != main_thread_id) {
    return false;
  }
  const auto now = std::chrono::steady_clock::now();
  if (now - last_check < kPollInterval) {
    return false;
  }
  last_check = now;
  py::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

// Releases the GIL and runs a kernel that polls is_interrupted. Rethrows any Python exception that canceled it.
template <class Kernel>
void run_interruptibly(Kernel kernel) {
  {
    py::gil_scoped_release release;
    kernel();
  }
  if (PyErr_Occurred()) {
    throw py::error_already_set();
  }
}

// Builds the parameters common to the forward and backward passes. `init` is null and `warn_on_max_iter` is false.
template <class T>
SinkhornParams<T> make_sinkhorn_params(Address x, Address y, Address a, Address b, Address scores, Address potentials,
                                       Address stats, int64_t batch_size, int64_t m, int64_t n, int64_t d, bool partial,
                                       double tau_or_k, double eps, double tol, int max_iter, bool log) {
  SinkhornParams<T> params{};
  params.x = to_pointer<T>(x);
  params.y = to_pointer<T>(y);
  params.a = to_pointer<T>(a);
  params.b = to_pointer<T>(b);
  params.scores = to_pointer<T>(scores);
  params.potentials = to_pointer<T>(potentials);
  params.stats = to_pointer<T>(stats);
  params.batch_size = batch_size;
  params.m = m;
  params.n = n;
  params.d = d;
  params.partial = partial;
  params.tau_or_k = tau_or_k;
  params.eps = eps;
  params.tol = tol;
  params.max_iter = max_iter;
  params.log = log;
  return params;
}

template <class T>
void sinkhorn_forward(Address x, Address y, Address a, Address b, Address init, Address scores, Address potentials,
                      Address stats, int64_t batch_size, int64_t m, int64_t n, int64_t d, bool partial, double tau_or_k,
                      double eps, double tol, int max_iter, bool log, bool warn_on_max_iter, int64_t budget_bytes,
                      int device, Address stream_or_threads) {
  SinkhornParams<T> params = make_sinkhorn_params<T>(x, y, a, b, scores, potentials, stats, batch_size, m, n, d,
                                                     partial, tau_or_k, eps, tol, max_iter, log);
  params.init = to_pointer<T>(init);
  params.warn_on_max_iter = warn_on_max_iter;
  if (device < 0) {
    run_interruptibly([&] {
      get_typed_kernels<T>().sinkhorn_forward(params, {int(stream_or_threads), budget_bytes, is_interrupted});
    });
    return;
  }
#ifdef SDM_CUDA
  py::gil_scoped_release release;
  launch_sinkhorn(params, device, stream_or_threads);
#endif
}

// Solves one problem with uniform weights on the CPU and writes only its scores. Returns the residual.
template <class T>
double compute_sinkhorn_scores(Address x, Address y, Address scores, int64_t m, int64_t n, int64_t d, bool partial,
                               double tau_or_k, double eps, double tol, int max_iter, bool log, int64_t budget_bytes,
                               int thread_count) {
  constexpr Address kNull = 0;
  constexpr int kCpu = -1;
  std::vector<T> potentials(n);
  T stats[kStatCount];
  sinkhorn_forward<T>(x, y, kNull, kNull, kNull, scores, Address(potentials.data()), Address(stats), /*batch_size=*/1,
                      m, n, d, partial, tau_or_k, eps, tol, max_iter, log, /*warn_on_max_iter=*/false, budget_bytes,
                      kCpu, thread_count);
  return stats[kResidual];
}

template <class T>
void sinkhorn_backward(Address grad_output, Address x, Address y, Address a, Address b, Address scores,
                       Address potentials, Address grad_x, Address grad_y, Address grad_a, Address grad_b,
                       Address stats, int64_t batch_size, int64_t m, int64_t n, int64_t d, bool partial,
                       double tau_or_k, double eps, double tol, int max_iter, bool log, int64_t budget_bytes,
                       int thread_count) {
  const SinkhornParams<T> forward_params = make_sinkhorn_params<T>(x, y, a, b, scores, potentials, stats, batch_size, m,
                                                                   n, d, partial, tau_or_k, eps, tol, max_iter, log);
  const SinkhornBackwardParams<T> params{
      forward_params,        to_pointer<T>(grad_output), to_pointer<T>(grad_x),
      to_pointer<T>(grad_y), to_pointer<T>(grad_a),      to_pointer<T>(grad_b),
  };
  run_interruptibly([&] {
    get_typed_kernels<T>().sinkhorn_backward(params, {thread_count, budget_bytes, is_interrupted});
  });
}

void run_exact_solver(Address cost, Address a, Address b, int m, int n, double tau, int64_t max_pivots, Address parent,
                      Address potentials, Address stats) {
  run_interruptibly([&] {
    solve_exact_transport(to_pointer<double>(cost), to_pointer<double>(a), to_pointer<double>(b), m, n, tau, max_pivots,
                          is_interrupted, to_pointer<int64_t>(parent), to_pointer<double>(potentials),
                          to_pointer<double>(stats));
  });
}

template <class T>
McrParams<T> make_mcr_params(Address z1, Address z2, Address centered, Address inverse_norms, Address combinations,
                             int64_t batch_size, int64_t row_count, int64_t d) {
  return {
      to_pointer<T>(z1),
      to_pointer<T>(z2),
      to_pointer<T>(centered),
      to_pointer<T>(inverse_norms),
      to_pointer<T>(combinations),
      batch_size,
      row_count,
      d,
  };
}

template <class T>
void mcr_forward(Address z1, Address z2, Address centered, Address inverse_norms, Address combinations,
                 Address coefficients, Address loss, int64_t batch_size, int64_t row_count, int64_t d, int64_t depth,
                 double mu, int thread_count) {
  const McrParams<T> common_params =
      make_mcr_params<T>(z1, z2, centered, inverse_norms, combinations, batch_size, row_count, d);
  const McrForwardParams<T> params{common_params, to_pointer<T>(coefficients), to_pointer<T>(loss), depth, mu};
  get_typed_kernels<T>().mcr_forward(params, thread_count);
}

template <class T>
void mcr_backward(Address z1, Address z2, Address centered, Address inverse_norms, Address combinations,
                  Address grad_output, Address grad_z1, Address grad_z2, int64_t batch_size, int64_t row_count,
                  int64_t d, double shift_derivative, int thread_count) {
  const McrParams<T> common_params =
      make_mcr_params<T>(z1, z2, centered, inverse_norms, combinations, batch_size, row_count, d);
  const McrBackwardParams<T> params{common_params, to_pointer<T>(grad_output), to_pointer<T>(grad_z1),
                                    to_pointer<T>(grad_z2), shift_derivative};
  get_typed_kernels<T>().mcr_backward(params, thread_count);
}

template <class T>
void combine_matrices(Address stack, Address coefficients, Address out, int64_t term_count, int64_t output_count,
                      int64_t batch_size, int64_t n, int thread_count) {
  const int64_t out_stride = batch_size * n * n;
  get_typed_kernels<T>().combine_matrices(to_pointer<T>(stack), to_pointer<T>(coefficients), to_pointer<T>(out),
                                          out_stride, term_count, output_count, batch_size, n, thread_count);
}

void check_index_bounds(const AugmentBatchParams& params) {
  for (int64_t view = 0; view < params.batch_size; ++view) {
    const int64_t image = params.index[view];
    if (image < 0 || image >= params.image_count) {
      throw py::index_error("index holds " + std::to_string(image) + ", but there are " +
                            std::to_string(params.image_count) + " images");
    }
  }
}

void augment_images(Address images, Address index, Address augment_params, Address byte_output, Address float_output,
                    Address scratch, int64_t image_count, int64_t batch_size, int height, int width, int channels,
                    std::array<float, kMaxChannels> scale, std::array<float, kMaxChannels> offset, int device,
                    Address stream_or_threads) {
  AugmentBatchParams params{};
  params.images = to_pointer<uint8_t>(images);
  params.index = to_pointer<int64_t>(index);
  params.augment_params = to_pointer<int32_t>(augment_params);
  params.byte_output = to_pointer<uint8_t>(byte_output);
  params.float_output = to_pointer<float>(float_output);
  params.image_count = image_count;
  params.batch_size = batch_size;
  params.height = height;
  params.width = width;
  params.channels = channels;
  for (int channel = 0; channel < kMaxChannels; ++channel) {
    params.scale[channel] = scale[channel];
    params.offset[channel] = offset[channel];
  }
#ifdef SDM_CUDA
  if (device >= 0) {
    launch_augment(params, to_pointer<uint8_t>(scratch), device, stream_or_threads);
    return;
  }
#endif
  check_index_bounds(params);
  cpu_kernels->augment_images(params, int(stream_or_threads));
}

void quantized_linear_forward(Address x, Address quantized_weight, Address scales, Address bias, Address out,
                              int64_t row_count, int64_t in_features, int64_t out_features, int thread_count) {
  const QuantizedLinearParams params{
      to_pointer<float>(x),
      to_pointer<int32_t>(quantized_weight),
      to_pointer<float>(scales),
      to_pointer<float>(bias),
      to_pointer<float>(out),
      row_count,
      in_features,
      out_features,
  };
  cpu_kernels->quantized_linear_forward(params, thread_count);
}

template <auto Kernel>
auto run_search_kernel(Address queries, Address candidates, Address values, Address indices, int64_t query_count,
                       int64_t candidate_count, int64_t dim, int64_t k, int thread_count) {
  const TopKParams params{
      to_pointer<float>(queries),
      to_pointer<float>(candidates),
      to_pointer<float>(values),
      to_pointer<int64_t>(indices),
      query_count,
      candidate_count,
      dim,
      k,
  };
  return (cpu_kernels->*Kernel)(params, thread_count);
}

// The input, the weight, the bias and the statistics.
using BatchNormAddresses = std::array<Address, 4>;

BatchNormParams make_batch_norm_params(BatchNormAddresses tensors, int64_t row_count, int64_t channels,
                                       float negative_slope) {
  return {
      to_pointer<float>(tensors[0]),
      to_pointer<float>(tensors[1]),
      to_pointer<float>(tensors[2]),
      to_pointer<float>(tensors[3]),
      row_count,
      channels,
      negative_slope,
  };
}

void batch_norm_forward(BatchNormAddresses tensors, int64_t row_count, int64_t channels, float negative_slope,
                        Address residual, Address sum, Address output, double eps, int thread_count) {
  const BatchNormForwardParams params{make_batch_norm_params(tensors, row_count, channels, negative_slope),
                                      to_pointer<float>(residual), to_pointer<float>(sum), to_pointer<float>(output),
                                      eps};
  training_kernels->batch_norm_forward(params, thread_count);
}

void batch_norm_backward(BatchNormAddresses tensors, int64_t row_count, int64_t channels, float negative_slope,
                         Address grad_output, Address grad_sum, Address grad_input, Address grad_affine,
                         int thread_count) {
  const BatchNormBackwardParams params{make_batch_norm_params(tensors, row_count, channels, negative_slope),
                                       to_pointer<float>(grad_output), to_pointer<float>(grad_sum),
                                       to_pointer<float>(grad_input), to_pointer<float>(grad_affine)};
  training_kernels->batch_norm_backward(params, thread_count);
}

// `shape` has the fields of ConvolutionShape, and the addresses are the pointers of Params in order.
template <class Params, auto TrainingKernels::*kernel>
void run_convolution_kernel(std::array<int64_t, 5> shape, Address input, Address second_input, Address output,
                            int thread_count) {
  const Params params{{shape[0], shape[1], shape[2], shape[3], shape[4]},
                      to_pointer<float>(input),
                      to_pointer<float>(second_input),
                      to_pointer<float>(output)};
  (training_kernels->*kernel)(params, thread_count);
}

// Each int8 function takes an index into get_int8_instruction_sets(), because packed weights are specific to one.
const TransformerKernels& get_transformer_kernels(size_t instruction_set) {
  static const auto sets = detect_int8_instruction_sets();
  return *sets.at(instruction_set).kernels;
}

void pack_int8_weights(size_t instruction_set, Address weights, Address packed, Address scales, int64_t out_features,
                       int64_t in_features, int thread_count) {
  get_transformer_kernels(instruction_set)
      .pack_weights(to_pointer<float>(weights), to_pointer<int32_t>(packed), to_pointer<float>(scales), out_features,
                    in_features, thread_count);
}

// The layer norm's affine parameters, then the weights, scales and bias of each of the two layers.
using BranchAddresses = std::array<Address, 7>;
// image_count, token_count, width and hidden_width.
using BranchShape = std::array<int64_t, 4>;

BranchParams make_branch_params(Address tokens, Address residual, BranchAddresses parameters, BranchShape shape,
                                float norm_eps) {
  const auto get_layer = [&](int first) {
    return Int8Linear{to_pointer<int32_t>(parameters[first]), to_pointer<float>(parameters[first + 1]),
                      to_pointer<float>(parameters[first + 2])};
  };
  return {
      to_pointer<float>(tokens),
      to_pointer<float>(residual),
      to_pointer<float>(parameters[0]),
      get_layer(1),
      get_layer(4),
      shape[0],
      shape[1],
      shape[2],
      shape[3],
      norm_eps,
  };
}

void add_int8_attention(size_t instruction_set, Address tokens, Address residual, BranchAddresses parameters,
                        BranchShape shape, float norm_eps, Address sizes, Address class_attention, int64_t query_count,
                        int thread_count) {
  const AttentionParams params{make_branch_params(tokens, residual, parameters, shape, norm_eps),
                               to_pointer<float>(sizes), to_pointer<float>(class_attention), query_count};
  get_transformer_kernels(instruction_set).add_attention(params, thread_count);
}

void add_int8_mlp(size_t instruction_set, Address tokens, Address residual, BranchAddresses parameters,
                  BranchShape shape, float norm_eps, int thread_count) {
  get_transformer_kernels(instruction_set)
      .add_mlp(make_branch_params(tokens, residual, parameters, shape, norm_eps), thread_count);
}

void merge_tokens(size_t instruction_set, Address tokens, Address sizes, Address class_attention, Address merged_tokens,
                  Address merged_sizes, int64_t image_count, int64_t token_count, int64_t merged_count, int64_t width,
                  int thread_count) {
  const MergeParams params{
      to_pointer<float>(tokens),
      to_pointer<float>(sizes),
      to_pointer<float>(class_attention),
      to_pointer<float>(merged_tokens),
      to_pointer<float>(merged_sizes),
      image_count,
      token_count,
      merged_count,
      width,
  };
  get_transformer_kernels(instruction_set).merge_tokens(params, thread_count);
}

// Raises glibc's mmap and trim thresholds. Otherwise each large tensor is returned to the OS when freed, and
// page-faults again in the next training step.
void set_malloc_thresholds() {
#ifdef __GLIBC__
  constexpr int kMmapThreshold = 1 << 30;         // smaller allocations come from the heap, which reuses them
  constexpr int kLegacyMmapThreshold = 32 << 20;  // the maximum that older glibc versions accept
  constexpr int kTrimThreshold = 2047 << 20;      // the largest multiple of 1 MiB that fits an int
  if (!mallopt(M_MMAP_THRESHOLD, kMmapThreshold)) {
    mallopt(M_MMAP_THRESHOLD, kLegacyMmapThreshold);
  }
  mallopt(M_TRIM_THRESHOLD, kTrimThreshold);
#endif
}

template <class T>
void bind_typed_kernels(py::module_ module) {
  module.def("sinkhorn_forward", &sinkhorn_forward<T>);
  module.def("compute_sinkhorn_scores", &compute_sinkhorn_scores<T>);
  module.def("sinkhorn_backward", &sinkhorn_backward<T>);
  module.def("mcr_forward", &mcr_forward<T>, ReleaseGil());
  module.def("mcr_backward", &mcr_backward<T>, ReleaseGil());
  module.def("combine_matrices", &combine_matrices<T>, ReleaseGil());
#ifdef SDM_CUDA
  module.def("sinkhorn_fits_shared_memory", &sinkhorn_fits_shared_memory<T>);
#endif
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  set_instruction_set(0);  // the widest supported set
  main_thread_id = py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
#ifdef SDM_CUDA
  module.attr("CUDA_BUILD_INFO") = SDM_CUDA;
  module.def("is_cuda_usable", &is_cuda_usable);
#else
  module.attr("CUDA_BUILD_INFO") = py::none();
#endif
  module.def("get_instruction_sets", &get_instruction_sets<detect_instruction_sets>);
  module.def("get_int8_instruction_sets", &get_instruction_sets<detect_int8_instruction_sets>);
  module.def("set_instruction_set", &set_instruction_set);
  module.def("set_malloc_thresholds", &set_malloc_thresholds);
  module.def("augment_images", &augment_images, ReleaseGil());
  module.def("quantized_linear_forward", &quantized_linear_forward, ReleaseGil());
  module.def("find_top_k", &run_search_kernel<&CpuKernels::find_top_k>, ReleaseGil());
  module.def("compute_squared_distances", &run_search_kernel<&CpuKernels::compute_squared_distances>, ReleaseGil());
  module.def("batch_norm_forward", &batch_norm_forward, ReleaseGil());
  module.def("batch_norm_backward", &batch_norm_backward, ReleaseGil());
  module.def("convolve_winograd", &run_convolution_kernel<ConvolutionParams, &TrainingKernels::convolve>, ReleaseGil());
  module.def("accumulate_winograd_weight_gradient",
             &run_convolution_kernel<WeightGradientParams, &TrainingKernels::accumulate_weight_gradient>, ReleaseGil());
  module.def("pack_int8_weights", &pack_int8_weights, ReleaseGil());
  module.def("add_int8_attention", &add_int8_attention, ReleaseGil());
  module.def("add_int8_mlp", &add_int8_mlp, ReleaseGil());
  module.def("merge_tokens", &merge_tokens, ReleaseGil());
  module.def("solve_exact_transport", &run_exact_solver);
  bind_typed_kernels<float>(module.def_submodule("f32"));
  bind_typed_kernels<double>(module.def_submodule("f64"));
}
