// The two residual branches of a transformer block. Only the tokens and the quantized activations leave the cache:
// layer norm, GELU and attention each end in quantization, and the last product in the residual addition.
#pragma once
#include "common/gemm.h"
#include "common/numeric.h"
#include "common/workspace.h"
#include "transformer/int8_gemm.h"

namespace sdm {
namespace {

// The buffers and the stages that both branches have.
class Branch {
 public:
  Branch(const BranchParams& params, int64_t output_rows, int64_t scratch_size, int thread_count, Arena& arena)
      : params(params),
        thread_count(thread_count),
        normalized(params.image_count * params.token_count, params.width, arena),
        hidden(output_rows, params.hidden_width, arena),
        scratch_size(round_up(scratch_size, kGroupSize)),
        scratch(arena.allocate<float>(thread_count * this->scratch_size)) {}

 protected:
  float* get_scratch(int worker) const { return scratch + worker * scratch_size; }

  void normalize_tokens() const {
    const int64_t width = params.width;
    run_parallel_for(normalized.row_count, thread_count, [&](int64_t row, int) {
      const float* token = params.tokens + row * width;
      const float mean = sum_groups(token, [](FloatVector values) { return values; }) / width;
      const float variance =
          sum_groups(token, [&](FloatVector values) { return (values - mean) * (values - mean); }) / width;
      const float inverse_std = 1 / std::sqrt(variance + params.norm_eps);
      for (int64_t first = 0; first < width; first += kGroupSize) {
        float group[kGroupSize];
#pragma GCC unroll 16
        for (int k = 0; k < kGroupSize; k += kLanes) {
          const float* affine = params.norm_affine + first + k;
          Floats::at(group + k) =
              (Floats::at(token + first + k) - mean) * inverse_std * Floats::at(affine) + Floats::at(affine + width);
        }
        normalized.quantize_group(row, first / kGroupSize, group);
      }
    });
  }

  void add_second_layer() const {
    run_parallel_for(params.width / kGroupSize, thread_count, [&](int64_t panel, int worker) {
      float* out = get_scratch(worker);
      float* residual = params.residual + panel * kGroupSize;
      const int64_t width = params.width;
      multiply_panel(hidden, params.second, panel, out, [&](int64_t first_row, int64_t end_row) {
        for (int64_t row = first_row; row < end_row; ++row) {
          const float* next_tile_row = residual + min(row + kTileRows, hidden.row_count - 1) * width;
#pragma GCC unroll 16
          for (int k = 0; k < kGroupSize; k += kLanes) {
            __builtin_prefetch(next_tile_row + k);
            Floats::at(residual + row * width + k) += Floats::at(out + row * kGroupSize + k);
          }
        }
      });
    });
  }

  const BranchParams& params;
  const int thread_count;
  const Int8Activations normalized;  // the input of the first layer
  const Int8Activations hidden;      // the input of the second layer

 private:
  // Returns the sum of function(token) over the token's channels, with independent accumulators.
  template <class Function>
  SDM_INLINE float sum_groups(const float* token, Function function) const {
    FloatVector sums[4] = {};
    for (int64_t k = 0; k < params.width; k += 4 * kLanes) {
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) {
        sums[v] += function(Floats::at(token + k + v * kLanes));
      }
    }
    return Floats::reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  const int64_t scratch_size;
  float* const scratch;  // (thread_count, scratch_size)
};

// Returns GELU(x) = max(x, 0) - t Phi(-t) for t = |x|, within 1.4e-4. The second term is a minimax polynomial that
// vanishes at t = 0 and at kMaxMagnitude, where t is clamped.
SDM_INLINE FloatVector compute_gelu(FloatVector x) {
  constexpr float kMaxMagnitude = 4;
  constexpr float kCoefficients[] = {4.85438361e-05f, -0.00143741815f, 0.0152275713f, -0.0761158169f,
                                     0.176129738f,    -0.0813419702f,  -0.370643397f, 0.496680532f};
  const FloatVector magnitude = FloatVector(IntVector(x) & INT32_MAX);
  const FloatVector limit = kMaxMagnitude + FloatVector{};
  const FloatVector t = magnitude < limit ? magnitude : limit;
  FloatVector polynomial = kCoefficients[0] + FloatVector{};
#pragma GCC unroll 7
  for (int index = 1; index < 8; ++index) {
    polynomial = polynomial * t + kCoefficients[index];
  }
  return 0.5f * (x + magnitude) - t * polynomial;
}

class MlpBranch : Branch {
 public:
  MlpBranch(const BranchParams& params, int thread_count, Arena& arena)
      : Branch(params, params.image_count * params.token_count,
               (params.image_count * params.token_count + kTileRows) * kGroupSize, thread_count, arena) {}

  void run() const {
    normalize_tokens();
    run_parallel_for(hidden.group_count, thread_count, [&](int64_t panel, int worker) {
      float* out = get_scratch(worker);
      multiply_panel(normalized, params.first, panel, out, [&](int64_t first_row, int64_t end_row) {
        for (int64_t k = first_row * kGroupSize; k < end_row * kGroupSize; k += kLanes) {
          Floats::at(out + k) = compute_gelu(Floats::at(out + k));
        }
        for (int64_t row = first_row; row < end_row; ++row) {
          hidden.quantize_group(row, panel, out + row * kGroupSize);
        }
      });
    });
    add_second_layer();
  }
};

// Computes each head's attention in float32. The logits are transposed, so softmax needs no horizontal reduction.
class AttentionBranch : Branch {
  static constexpr int kQueryBlock = kPanelColumns<float>;  // queries whose logits are computed together

 public:
  AttentionBranch(const AttentionParams& params, int thread_count, Arena& arena)
      : Branch(params, params.image_count * params.query_count, 3 * get_panel_size(params) + get_logit_size(params),
               thread_count, arena),
        attention(params) {}

  void run() const {
    normalize_tokens();
    const int64_t panel_size = get_panel_size(params);
    run_parallel_for(hidden.group_count, thread_count, [&](int64_t head, int worker) {
      float* projections = get_scratch(worker);
      for (int part = 0; part < 3; ++part) {
        multiply_panel(normalized, params.first, 3 * head + part, projections + part * panel_size, [](auto...) {});
      }
      for (int64_t image = 0; image < params.image_count; ++image) {
        const float* queries = projections + image * params.token_count * kGroupSize;
        for (int64_t first_query = 0; first_query < attention.query_count; first_query += kQueryBlock) {
          attend(head, image, first_query, queries, queries + panel_size, queries + 2 * panel_size,
                 projections + 3 * panel_size);
        }
      }
    });
    add_second_layer();
  }

 private:
  // The microkernels read and write whole tiles, so both buffers are padded. The padding affects no stored result.
  static int64_t get_panel_size(const BranchParams& params) {
    return (params.image_count * params.token_count + max(kQueryBlock, kBlockRows)) * kGroupSize;
  }
  static int64_t get_logit_size(const BranchParams& params) { return (params.token_count + kBlockRows) * kQueryBlock; }

  // Writes one head's output for up to kQueryBlock queries of one image to `hidden`.
  __attribute__((noinline, flatten)) void attend(int64_t head, int64_t image, int64_t first_query, const float* queries,
                                                 const float* keys, const float* values,
                                                 float* weights  // (token_count, kQueryBlock)
  ) const {
    const int64_t token_count = params.token_count;
    const int64_t query_count = min<int64_t>(kQueryBlock, attention.query_count - first_query);
    alignas(kCacheLineBytes) float transposed_queries[kGroupSize * kQueryBlock];
    const Matrix<const float> query_block{queries + first_query * kGroupSize, kQueryBlock, kGroupSize};
    copy_scaled(query_block.transpose(), 1.f, transposed_queries, kQueryBlock);
    for (int64_t key = 0; key < token_count; key += kBlockRows) {
      run_microkernel<OutputMode::kOverwrite>(keys + key * kGroupSize, kGroupSize, 1, transposed_queries, kQueryBlock,
                                              kGroupSize, weights + key * kQueryBlock, kQueryBlock);
    }

    float inverse_sums[kQueryBlock];
    for (int query = 0; query < query_count; query += kLanes) {
      Floats::at(inverse_sums + query) = 1 / exponentiate(weights + query, attention.sizes + image * token_count);
    }
    if (first_query == 0) {
      float* class_attention = attention.class_attention + (head * params.image_count + image) * token_count;
      for (int64_t key = 0; key < token_count; ++key) {
        class_attention[key] = weights[key * kQueryBlock] * inverse_sums[0];
      }
    }

    for (int query = 0; query < query_count; query += kBlockRows) {
      alignas(kCacheLineBytes) float out[kBlockRows][kGroupSize];
      for (int column = 0; column < kGroupSize; column += kPanelColumns<float>) {
        run_microkernel<OutputMode::kOverwrite>(weights + query, 1, kQueryBlock, values + column, kGroupSize,
                                                token_count, out[0] + column, kGroupSize);
      }
      for (int i = 0; i < min<int64_t>(kBlockRows, query_count - query); ++i) {
        for (int k = 0; k < kGroupSize; k += kLanes) {
          Floats::at(out[i] + k) *= inverse_sums[query + i];
        }
        hidden.quantize_group(image * attention.query_count + first_query + query + i, head, out[i]);
      }
    }
  }

  // Replaces the logits of kLanes queries by unnormalized softmax weights, and returns their sums. A merged token
  // counts as often as its size.
  SDM_INLINE FloatVector exponentiate(float* logits, const float* sizes) const {
    const int64_t token_count = params.token_count;
    FloatVector max_logits = Floats::at(logits);
    for (int64_t key = 1; key < token_count; ++key) {
      max_logits = Floats::max(max_logits, Floats::at(logits + key * kQueryBlock));
    }
    FloatVector sums = {};
    for (int64_t key = 0; key < token_count; ++key) {
      const FloatVector weights = sizes[key] * approximate_exp(Floats::at(logits + key * kQueryBlock) - max_logits);
      Floats::at(logits + key * kQueryBlock) = weights;
      sums += weights;
    }
    return sums;
  }

  // Returns exp(x) for x <= 0 with a relative error of 6e-5, in half the instructions of fast_exp.
  static SDM_INLINE FloatVector approximate_exp(FloatVector x) {
    using Traits = FloatTraits<float>;
    using BitVector = Simd<uint32_t>::Vector;
    constexpr float kLn2 = Traits::kLn2High + Traits::kLn2Low;
    constexpr float kRoundingBias = (3 << (Traits::kMantissaBits - 1)) + Traits::kExponentBias;
    x = Floats::max(Traits::kMinLog + FloatVector{}, x);
    const FloatVector rounded = x * (1 / kLn2) + kRoundingBias;
    const FloatVector r = x - (rounded - kRoundingBias) * kLn2;
    const FloatVector two_to_k = FloatVector(BitVector(rounded) << Traits::kMantissaBits);
    return (1.f + r * (1.f + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24))))) * two_to_k;
  }

  const AttentionParams& attention;
};

template <class BranchType, class Params>
void run_branch(const Params& params, int thread_count) {
  Arena size_probe{nullptr};
  BranchType(params, thread_count, size_probe);
  Workspace workspace(size_probe.used_bytes);
  Arena arena{static_cast<char*>(workspace.data)};
  BranchType(params, thread_count, arena).run();
}

}  // namespace
}  // namespace sdm
