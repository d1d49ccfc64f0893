// Parameters and entry points of the int8 transformer kernels. Every pointer refers to contiguous, caller-owned memory.
#pragma once
#include <cstdint>

namespace sdm {

// Consecutive channels that share a quantization scale. It is also the size of an attention head, and the number of
// output channels in a panel of packed weights. All channel counts are multiples of it.
constexpr int kGroupSize = 64;
// The rows of one packed group: its zero-point correction, then four input channels per row.
constexpr int kPackedGroupRows = 1 + kGroupSize / 4;

// A linear layer with packed int8 weights.
struct Int8Linear {
  const int32_t* weights;  // (out_features / kGroupSize, in_features / kGroupSize, kPackedGroupRows, kGroupSize)
  const float* scales;     // (out_features)
  const float* bias;       // (out_features)
};

// One residual branch of a pre-norm transformer block: layer norm, a linear layer, a nonlinearity and a linear layer.
struct BranchParams {
  const float* tokens;       // (image_count, token_count, width)
  float* residual;           // the branch's output is added to this, which may be `tokens`
  const float* norm_affine;  // (2, width) the layer norm's weight and bias
  Int8Linear first;
  Int8Linear second;
  int64_t image_count;
  int64_t token_count;
  int64_t width;
  int64_t hidden_width;  // the input features of `second`
  float norm_eps;
};

// `first` has a query, a key and a value panel for each head in turn, and its queries include the softmax scale.
// `residual` is (image_count, query_count, width).
struct AttentionParams : BranchParams {
  const float* sizes;      // (image_count, token_count) the number of original tokens that each token represents
  float* class_attention;  // (heads, image_count, token_count) output: the attention weights of the first token
  int64_t query_count;     // Only this many leading tokens of each image get an output.
};

// Reduces the tokens of each image to merged_count, which is at least 3 and includes the leading class token.
struct MergeParams {
  const float* tokens;           // (image_count, token_count, width)
  const float* sizes;            // (image_count, token_count)
  const float* class_attention;  // (heads, image_count, token_count)
  float* merged_tokens;          // (image_count, merged_count, width)
  float* merged_sizes;           // (image_count, merged_count)
  int64_t image_count;
  int64_t token_count;
  int64_t merged_count;
  int64_t width;
};

// The int8 kernels of one instruction set. Packed weights are valid only for the set that packed them.
struct TransformerKernels {
  // Quantizes (out_features, in_features) weights to the `weights` and `scales` of an Int8Linear.
  void (*pack_weights)(const float* weights, int32_t* packed, float* scales, int64_t out_features, int64_t in_features,
                       int thread_count);
  void (*add_attention)(const AttentionParams&, int thread_count);
  void (*add_mlp)(const BranchParams&, int thread_count);
  void (*merge_tokens)(const MergeParams&, int thread_count);
};

extern const TransformerKernels avx2_transformer_kernels;
extern const TransformerKernels avx_vnni_transformer_kernels;
extern const TransformerKernels avx512_transformer_kernels;
extern const TransformerKernels avx512_vnni_transformer_kernels;
extern const TransformerKernels neon_dotprod_transformer_kernels;

}  // namespace sdm
