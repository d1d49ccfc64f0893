// Parameter structs and entry points of the native kernels. Every pointer refers to contiguous, caller-owned memory.
#pragma once
#include <cstdint>

namespace sdm {

// Column indices of SinkhornParams::stats.
enum SinkhornStat { kIterations, kResidual, kStatCount };

// A batch of entropic optimal transport problems with m rows, n columns and the cost 1 - cos(x_i, y_j).
template <class T>
struct SinkhornParams {
  const T* x;     // (batch_size, m, d) unlabeled features
  const T* y;     // (batch_size, n, d) labeled features
  const T* a;     // (batch_size, m) row weights, or null for 1/m
  const T* b;     // (batch_size, n) column weights, or null for 1/n
  const T* init;  // (batch_size, n) warm-start potentials, or null
  T* scores;      // (batch_size, m)
  T* potentials;  // (batch_size, n)
  T* stats;       // (batch_size, kStatCount)
  int64_t batch_size;
  int64_t m;
  int64_t n;
  int64_t d;
  bool partial;           // true: upper bounds on the row marginals (partial transport); false: a KL penalty (DSA)
  double tau_or_k;        // k if partial, else tau
  double eps;             // entropic regularization weight
  double tol;             // convergence threshold on the residual
  int max_iter;           // maximum number of Sinkhorn iterations
  bool log;               // whether to write log scores
  bool warn_on_max_iter;  // CUDA only: whether to print a warning if max_iter is reached
};

// The backward pass of solved problems. It reads scores and potentials, and writes the adjoint solve's residual to
// stats.
template <class T>
struct SinkhornBackwardParams : SinkhornParams<T> {
  const T* grad_output;  // (batch_size, m) dL/dscores
  T* grad_x;             // (batch_size, m, d)
  T* grad_y;             // (batch_size, n, d)
  T* grad_a;             // (batch_size, m)
  T* grad_b;             // (batch_size, n)
};

// The linear combinations of matrix powers that MCR needs. sdm_fast/ops/matrix/combinations.py defines their order.
enum Combination { kDerivativeT, kDerivativeG, kFactorT, kFactorG, kFactorW, kCombinationCount };

// A batch of view pairs, and the tensors that MCR's forward pass saves for its backward pass. n is min(row_count, d).
template <class T>
struct McrParams {
  const T* z1;       // (batch_size, row_count, d)
  const T* z2;       // (batch_size, row_count, d)
  T* centered;       // (2, batch_size, row_count, d) X and Y
  T* inverse_norms;  // (2, batch_size, row_count)
  T* combinations;   // (kCombinationCount, batch_size, n, n)
  int64_t batch_size;
  int64_t row_count;
  int64_t d;
};

template <class T>
struct McrForwardParams : McrParams<T> {
  const T* coefficients;  // (kCombinationCount, 1 + 3 depth) coefficients of the linear combinations
  T* loss;                // (batch_size) excludes the term in log mu
  int64_t depth;          // the highest matrix power
  double mu;
};

template <class T>
struct McrBackwardParams : McrParams<T> {
  const T* grad_output;     // (batch_size) dL/dloss
  T* grad_z1;               // (batch_size, row_count, d)
  T* grad_z2;               // (batch_size, row_count, d)
  double shift_derivative;  // 2 gamma log mu
};

// Column indices of one view's augmentation parameters. A level is signed; only the geometric ops use its sign.
enum AugmentParam {
  kFlip,
  kShiftX,
  kShiftY,
  kOp1,
  kLevel1,
  kOp2,
  kLevel2,
  kCutX,
  kCutY,
  kCutW,
  kCutH,
  kAugmentParamCount
};

constexpr int kMaxChannels = 3;

// A batch of augmented views, each computed from one source image and one row of augment_params.
struct AugmentBatchParams {
  const uint8_t* images;          // (image_count, height, width, channels)
  const int64_t* index;           // (batch_size) source image index of each view
  const int32_t* augment_params;  // (batch_size, kAugmentParamCount)
  uint8_t* byte_output;           // (batch_size, height, width, channels), or null to write float_output instead
  float* float_output;            // (batch_size, height, width, channels) pixel * scale + offset
  int64_t image_count;
  int64_t batch_size;
  int height;
  int width;
  int channels;  // 1 or 3
  float scale[kMaxChannels];
  float offset[kMaxChannels];

  // The stages of a view alternate between two scratch images (ping-pong buffers).
  static constexpr int kScratchImageCount = 2;
};

constexpr int kQuantizedRowNorm = 32000;  // L2 norm of a row after quantization to int16
constexpr int kPanelWidth = 32;           // output features per packed weight panel

// A linear layer with int16 weights. Each int32_t packs two adjacent weights of a row.
struct QuantizedLinearParams {
  const float* x;                   // (row_count, in_features)
  const int32_t* quantized_weight;  // (panels, ceil(in_features / 2), kPanelWidth), zero-padded
  const float* scales;              // (out_features) quantization scale of each weight row
  const float* bias;                // (out_features)
  float* out;                       // (row_count, out_features)
  int64_t row_count;
  int64_t in_features;
  int64_t out_features;
};

// The k largest inner products of each query with the candidates, in descending order. 1 <= k <= candidate_count.
struct TopKParams {
  const float* queries;     // (query_count, dim)
  const float* candidates;  // (candidate_count, dim)
  float* values;            // (query_count, k)
  int64_t* indices;         // (query_count, k)
  int64_t query_count;
  int64_t candidate_count;
  int64_t dim;
  int64_t k;
};

// Returns whether the caller requests cancellation. A canceled kernel leaves its outputs undefined. Only the thread
// that called the kernel may invoke it.
using InterruptCheck = bool (*)();

// Resource limits of a Sinkhorn kernel on the CPU.
struct CpuResources {
  int thread_count;
  int64_t budget_bytes;  // memory budget for the m x n kernel matrix and its sparsified approximation
  InterruptCheck is_interrupted;
};

// The CPU kernels for one floating-point type. Their definitions in sinkhorn/ and mcr/ give the formulas and shapes.
template <class T>
struct TypedKernels {
  void (*sinkhorn_forward)(const SinkhornParams<T>&, const CpuResources&);
  void (*sinkhorn_backward)(const SinkhornBackwardParams<T>&, const CpuResources&);
  void (*mcr_forward)(const McrForwardParams<T>&, int thread_count);
  void (*mcr_backward)(const McrBackwardParams<T>&, int thread_count);
  void (*combine_matrices)(const T* stack, const T* coefficients, T* out, int64_t out_stride, int64_t term_count,
                           int64_t output_count, int64_t batch_size, int64_t n, int thread_count);
};

// The CPU kernels of one instruction set.
struct CpuKernels {
  TypedKernels<float> f32;
  TypedKernels<double> f64;
  void (*augment_images)(const AugmentBatchParams&, int thread_count);
  void (*quantized_linear_forward)(const QuantizedLinearParams&, int thread_count);
  void (*find_top_k)(const TopKParams&, int thread_count);
  bool (*compute_squared_distances)(const TopKParams&, int thread_count);
};

extern const CpuKernels portable_kernels;
extern const CpuKernels avx2_kernels;
extern const CpuKernels avx512_kernels;

// Solves unregularized DSA (eps = 0). The plan's support is a forest whose nodes are the m rows and then the n columns.
void solve_exact_transport(const double* cost,  // (m, n)
                           const double* a,     // (m) positive, summing to 1
                           const double* b,     // (n) positive, summing to 1
                           int m, int n, double tau, int64_t max_pivots, InterruptCheck is_interrupted,
                           int64_t* parent,     // (m + n) each node's parent in the forest, or -1 at a root
                           double* potentials,  // (n)
                           double* stats);      // (2) the number of pivots and the duality gap

// Returns whether the driver supports this module's CUDA runtime and the module has code for `device`.
bool is_cuda_usable(int device);

// Returns whether an m x n problem fits in the shared memory of one thread block, as launch_sinkhorn requires.
template <class T>
bool sinkhorn_fits_shared_memory(int64_t m, int64_t n, int device);

template <class T>
void launch_sinkhorn(const SinkhornParams<T>&, int device, uintptr_t stream);

void launch_augment(const AugmentBatchParams&,
                    uint8_t* scratch,  // (batch_size, kScratchImageCount, height, width, channels)
                    int device, uintptr_t stream);

}  // namespace sdm
