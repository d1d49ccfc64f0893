// A linear layer with dynamic int16 quantization. x86 has twice the multiply throughput for int16 as for float32.
//
// Each row of the input and of the weight is scaled to the L2 norm kQuantizedRowNorm and rounded. Every entry therefore
// fits int16, and by the Cauchy-Schwarz inequality no accumulator can overflow int32.
#pragma once
#include <cstring>
#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/arena.h"
#include "common/gemm_microkernel.h"
#include "common/numeric.h"
#include "common/parallel.h"
#include "common/workspace.h"
#include "kernel_params.h"

namespace sdm {
namespace {

// Each lane holds two adjacent int16 entries of a row, or one int32 accumulator.
using Int16Pairs = Simd<int32_t>;

// Returns p.low * q.low + p.high * q.high in each lane (PMADDWD).
SDM_INLINE Int16Pairs::Vector multiply_add_pairs(Int16Pairs::Vector p, Int16Pairs::Vector q) {
#if SDM_VECTOR_BYTES == 64
  return Int16Pairs::Vector(_mm512_madd_epi16(__m512i(p), __m512i(q)));
#elif SDM_VECTOR_BYTES == 32
  return Int16Pairs::Vector(_mm256_madd_epi16(__m256i(p), __m256i(q)));
#elif defined(__aarch64__)
  const int32x4_t low_products = vmull_s16(vget_low_s16(int16x8_t(p)), vget_low_s16(int16x8_t(q)));
  return Int16Pairs::Vector(vpaddq_s32(low_products, vmull_high_s16(int16x8_t(p), int16x8_t(q))));
#else
  const auto extend_low_half = [](Int16Pairs::Vector pairs) { return ((pairs & 0xffff) ^ 0x8000) - 0x8000; };
  return extend_low_half(p) * extend_low_half(q) + (p >> 16) * (q >> 16);
#endif
}

// One worker's part of the layer. It quantizes a chunk of rows, which stays in cache while the weights are streamed.
class QuantizedGemm {
  static constexpr int kLanes = Int16Pairs::kLanes;
  static constexpr int kBlockColumns = 2 * kLanes;
  static constexpr int kChunkRows = 96;
  static_assert(kChunkRows % kBlockRows == 0 && kPanelWidth % kBlockColumns == 0);

 public:
  QuantizedGemm(const QuantizedLinearParams& params, Arena& arena)
      : params(params),
        pair_count(ceil_div(params.in_features, 2)),
        // One cache line of padding avoids cache set conflicts between the rows of a block.
        stride(round_up(pair_count, kLanes) + kCacheLineBytes / sizeof(int32_t)),
        chunk(arena.allocate<int32_t>(kChunkRows * stride)),
        row_scales(arena.allocate<float>(kChunkRows)) {}

  void run(int64_t first_row, int64_t end_row) const {
    for (; first_row < end_row; first_row += kChunkRows) {
      const int64_t row_count = min<int64_t>(kChunkRows, end_row - first_row);
      for (int64_t i = 0; i < row_count; ++i) {
        row_scales[i] = quantize_row(params.x + (first_row + i) * params.in_features, chunk + i * stride);
      }
      memset(chunk + row_count * stride, 0, (round_up(row_count, kBlockRows) - row_count) * stride * sizeof(int32_t));

      for (int64_t column = 0; column < params.out_features; column += kBlockColumns) {
        const int32_t* weights =
            params.quantized_weight + column / kPanelWidth * pair_count * kPanelWidth + column % kPanelWidth;
        for (int64_t i = 0; i < row_count; i += kBlockRows) {
          float sums[kBlockRows][kBlockColumns];
          run_int16_microkernel(chunk + i * stride, weights, sums);
          for (int64_t k = 0; k < min<int64_t>(kBlockRows, row_count - i); ++k) {
            dequantize(sums[k], row_scales[i + k], first_row + i + k, column);
          }
        }
      }
    }
  }

 private:
  // Writes the quantized row to `pairs`. Returns its quantization scale, which is NaN if the row is not finite.
  float quantize_row(const float* row, int32_t* pairs) const {
    // Adding this leaves the nearest integer in the low mantissa bits.
    constexpr float kRoundingBias = 1.5f * (1 << 23);
    typedef int16_t AliasedInt16 __attribute__((may_alias));
    const float inverse_norm = compute_inverse_norm(SingleThread{}, row, params.in_features);
    memset(pairs, 0, pair_count * sizeof(int32_t));
    if (!(inverse_norm > 0)) {
      return inverse_norm;
    }
    AliasedInt16* quantized = reinterpret_cast<AliasedInt16*>(pairs);
    SDM_SIMD()
    for (int64_t k = 0; k < params.in_features; ++k) {
      quantized[k] = int16_t(bit_cast<int32_t>(row[k] * inverse_norm * kQuantizedRowNorm + kRoundingBias));
    }
    return 1 / inverse_norm / kQuantizedRowNorm;
  }

  // Not inlined, so that the microkernel has all registers available.
  __attribute__((noinline)) void run_int16_microkernel(const int32_t* quantized_rows, const int32_t* weights,
                                                       float (&out)[kBlockRows][kBlockColumns]) const {
    Int16Pairs::Vector sums[kBlockRows][2] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < pair_count; ++k) {
      const Int16Pairs::Vector first_half = Int16Pairs::at(weights + k * kPanelWidth);
      const Int16Pairs::Vector second_half = Int16Pairs::at(weights + k * kPanelWidth + kLanes);
#pragma GCC unroll 12
      for (int i = 0; i < kBlockRows; ++i) {
        const Int16Pairs::Vector entry = quantized_rows[i * stride + k] + Int16Pairs::Vector{};
        sums[i][0] += multiply_add_pairs(entry, first_half);
        sums[i][1] += multiply_add_pairs(entry, second_half);
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kBlockRows; ++i) {
      Simd<float>::at(out[i]) = __builtin_convertvector(sums[i][0], Simd<float>::Vector);
      Simd<float>::at(out[i] + kLanes) = __builtin_convertvector(sums[i][1], Simd<float>::Vector);
    }
  }

  SDM_INLINE void dequantize(const float* sums, float row_scale, int64_t row, int64_t column) const {
    using S = Simd<float>;
    float* out = params.out + row * params.out_features + column;
    const float* scales = params.scales + column;
    const float* bias = params.bias + column;
    const int64_t count = min<int64_t>(kBlockColumns, params.out_features - column);
    int64_t j = 0;
    for (; j + kLanes <= count; j += kLanes) {
      S::at(out + j) = S::at(sums + j) * S::at(scales + j) * row_scale + S::at(bias + j);
    }
    for (; j < count; ++j) {
      out[j] = sums[j] * scales[j] * row_scale + bias[j];
    }
  }

  const QuantizedLinearParams& params;
  const int64_t pair_count;  // int16 pairs per row
  const int64_t stride;      // row stride of `chunk`
  int32_t* const chunk;      // (kChunkRows, stride)
  float* const row_scales;
};

void quantized_linear_forward(const QuantizedLinearParams& params, int thread_count) {
  constexpr double kGrainSize = 1e6;  // multiply-adds
  const int worker_count =
      get_worker_count(double(params.row_count) * params.in_features * params.out_features, kGrainSize, thread_count);
  const int64_t rows_per_worker = round_up(ceil_div(params.row_count, worker_count), kBlockRows);
  Arena size_probe{nullptr};
  QuantizedGemm(params, size_probe);
  Workspace workspace(size_probe.used_bytes * worker_count);

  run_parallel(worker_count, [&](int worker) {
    Arena arena{static_cast<char*>(workspace.data) + worker * size_probe.used_bytes};
    QuantizedGemm(params, arena).run(worker * rows_per_worker, min(params.row_count, (worker + 1) * rows_per_worker));
  });
}

}  // namespace
}  // namespace sdm
