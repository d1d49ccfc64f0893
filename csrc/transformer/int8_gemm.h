// The product of quantized activations with one panel of packed weights.
#pragma once
#include "transformer/quantization.h"

namespace sdm {
namespace {

// The microkernel's accumulators occupy 24 of 32 registers, or 12 of the 16 that 256-bit x86 has.
constexpr int kTileVectors = SDM_VECTOR_BYTES == 32 ? 2 : 4;
// This many packed groups stay in the L1 cache while all rows are multiplied with them.
constexpr int kGroupsPerPass = 4;

// Adds one group's products to `sums`, or overwrites them if IsFirst. Not inlined, so that it has all registers.
template <bool IsFirst>
__attribute__((noinline)) void run_int8_microkernel(const int32_t* activations,  // (kTileRows, kGroupWords)
                                                    const float* scales,         // (kTileRows)
                                                    const int32_t* weights,      // (kPackedGroupRows, kGroupSize)
                                                    float* sums                  // (kTileRows, kGroupSize)
) {
#pragma GCC unroll 1
  for (int column = 0; column < kGroupSize; column += kTileVectors * kLanes) {
    IntVector accumulators[kTileRows][kTileVectors];
#pragma GCC unroll 24
    for (int index = 0; index < kTileRows * kTileVectors; ++index) {
      accumulators[index / kTileVectors][index % kTileVectors] =
          Ints::at(weights + column + index % kTileVectors * kLanes);
    }
#pragma GCC unroll 1
    for (int word = 0; word < kGroupWords; ++word) {
      IntVector weight_vectors[kTileVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) {
        weight_vectors[v] = Ints::at(weights + (1 + word) * kGroupSize + column + v * kLanes);
      }
#pragma GCC unroll 6
      for (int i = 0; i < kTileRows; ++i) {
        const IntVector entries = activations[i * kGroupWords + word] + IntVector{};
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) {
          accumulators[i][v] = accumulate_products(accumulators[i][v], entries, weight_vectors[v]);
        }
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kTileRows; ++i) {
      const float scale = scales[i];
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) {
        float* out = sums + i * kGroupSize + column + v * kLanes;
        const FloatVector products = __builtin_convertvector(widen_sums(accumulators[i][v]), FloatVector);
        Floats::at(out) = IsFirst ? products * scale : products * scale + Floats::at(out);
      }
    }
  }
}

// Computes the output channels of one panel of `layer`. While a tile of rows is in cache, it then calls
// consume_rows(first_row, end_row). The result for a row does not depend on the other rows.
template <class Consumer>
void multiply_panel(const Int8Activations& input, const Int8Linear& layer, int64_t panel,
                    float* out,  // (input.padded_rows, kGroupSize)
                    Consumer consume_rows) {
  constexpr int kLineWords = kCacheLineBytes / sizeof(int32_t);
  const int32_t* panel_weights = layer.weights + panel * input.group_count * kPackedGroupWords;
  const int64_t prefetch_lines = ceil_div(kPackedGroupWords / kLineWords, input.padded_rows / kTileRows);

  for (int64_t first_group = 0; first_group < input.group_count; first_group += kGroupsPerPass) {
    const int64_t end_group = min(first_group + kGroupsPerPass, input.group_count);
    // The weights come from main memory, so each pass prefetches those of the next one.
    uintptr_t prefetch_address = reinterpret_cast<uintptr_t>(panel_weights + end_group * kPackedGroupWords);
    for (int64_t row = 0; row < input.row_count; row += kTileRows) {
      float* tile = out + row * kGroupSize;
      for (int64_t group = first_group; group < end_group; ++group) {
        for (int64_t line = 0; line < prefetch_lines; ++line, prefetch_address += kCacheLineBytes) {
          __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address), /*rw=*/0, /*locality=*/2);
        }
        const int64_t index = group * input.padded_rows + row;
        const auto microkernel = group == 0 ? run_int8_microkernel<true> : run_int8_microkernel<false>;
        microkernel(input.words + index * kGroupWords, input.scales + index, panel_weights + group * kPackedGroupWords,
                    tile);
      }
      if (end_group == input.group_count) {
        for (int column = 0; column < kGroupSize; column += kLanes) {
          const FloatVector scales = Floats::at(layer.scales + panel * kGroupSize + column);
          const FloatVector bias = Floats::at(layer.bias + panel * kGroupSize + column);
#pragma GCC unroll 6
          for (int i = 0; i < kTileRows; ++i) {
            Floats::at(tile + i * kGroupSize + column) = Floats::at(tile + i * kGroupSize + column) * scales + bias;
          }
        }
        consume_rows(row, min(row + kTileRows, input.row_count));
      }
    }
  }
}

}  // namespace
}  // namespace sdm
