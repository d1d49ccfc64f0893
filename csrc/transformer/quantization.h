// Symmetric int8 quantization. Activations have a scale per token and group, and weights a scale per output channel.
//
// Without VNNI, x86 sums a group's products in two int16 values: one for the entries 4i and 4i + 1, and one for the
// entries 4i + 2 and 4i + 3. The scales limit the L2 norm of each such half of a group, so by the Cauchy-Schwarz
// inequality neither sum overflows. All instruction sets use these limits, and thus compute the same integer sums.
#pragma once
#include <utility>

#include "common/arena.h"
#include "common/parallel.h"
#include "transformer/int8_instructions.h"
#include "transformer/params.h"

namespace sdm {
namespace {

constexpr int kGroupVectors = kGroupSize / kLanes;
constexpr int kGroupWords = kGroupSize / 4;  // 32-bit words in a quantized group
constexpr int kPackedGroupWords = kPackedGroupRows * kGroupSize;
constexpr int32_t kZeroPointBytes = int32_t(kZeroPoint * 0x01010101u);

struct QuantizationLimits {
  int max_entry;
  int max_half_norm;  // before rounding, which adds at most sqrt(32) / 2 < 3
};
constexpr QuantizationLimits kActivationLimits = {127, 252};
constexpr QuantizationLimits kWeightLimits = {64, 125};
static_assert((kActivationLimits.max_half_norm + 3) * (kWeightLimits.max_half_norm + 3) <= INT16_MAX);
static_assert(2 * UINT8_MAX * kWeightLimits.max_entry <= INT16_MAX, "PMADDUBSW must not saturate");

template <int Distance, size_t... Lanes>
SDM_INLINE FloatVector swap_lanes(FloatVector vector, std::index_sequence<Lanes...>) {
#ifdef __clang__
  return __builtin_shufflevector(vector, vector, (Lanes ^ Distance)...);
#else
  return __builtin_shuffle(vector, IntVector{(Lanes ^ Distance)...});
#endif
}

// A butterfly reduction: for each of Distances in turn, combines lane i with lane i ^ distance if that exists.
template <int Distance, int... Distances, class BinaryOp>
SDM_INLINE FloatVector reduce_lanes(FloatVector vector, BinaryOp op) {
  if constexpr (Distance < kLanes) {
    vector = op(vector, swap_lanes<Distance>(vector, std::make_index_sequence<kLanes>()));
  }
  if constexpr (sizeof...(Distances) > 0) {
    vector = reduce_lanes<Distances...>(vector, op);
  }
  return vector;
}

// Returns the smallest scale at which a group is within `limits`. It is positive, or NaN if the group is not finite.
SDM_INLINE float compute_group_scale(const float* group, QuantizationLimits limits) {
  constexpr float kMinSquaredScale = 1e-36f;
  const auto add = [](FloatVector p, FloatVector q) { return p + q; };
  const auto maximum = [](FloatVector p, FloatVector q) { return Floats::max(p, q); };
  FloatVector max_squares = {};
  FloatVector sums = {};
#pragma GCC unroll 16
  for (int k = 0; k < kGroupSize; k += kLanes) {
    const FloatVector squares = Floats::at(group + k) * Floats::at(group + k);
    max_squares = maximum(max_squares, squares);
    sums += squares;
  }
  const FloatVector half_sums = reduce_lanes<1, 4, 8>(sums, add);
  const FloatVector bounds = maximum(max_squares * (1.f / (limits.max_entry * limits.max_entry)),
                                     half_sums * (1.f / (limits.max_half_norm * limits.max_half_norm)));
  const float zero_or_nan = 0 * (half_sums[0] + half_sums[2]);
  return std::sqrt(reduce_lanes<1, 2, 4, 8>(bounds, maximum)[0] + kMinSquaredScale) + zero_or_nan;
}

// Writes round(group / scale) plus a zero point as kGroupSize bytes.
SDM_INLINE void round_group(const float* group, float scale, int32_t zero_point_bytes, int32_t* words) {
  const float inverse_scale = 1 / scale;
  const auto get_scaled = [&](int vector) { return Floats::at(group + vector * kLanes) * inverse_scale; };
#pragma GCC unroll 4
  for (int v = 0; v < kGroupVectors; v += 4) {
    const IntVector bytes = round_to_int8(get_scaled(v), get_scaled(v + 1), get_scaled(v + 2), get_scaled(v + 3));
    Ints::at(words + v / 4 * kLanes) = bytes ^ zero_point_bytes;
  }
}

constexpr int kTileRows = 6;  // of the int8 microkernel

// A quantized (row_count, width) matrix. Its rows are padded to whole tiles, whose results are discarded.
struct Int8Activations {
  Int8Activations(int64_t row_count, int64_t width, Arena& arena)
      : row_count(row_count),
        padded_rows(round_up(row_count, kTileRows)),
        group_count(width / kGroupSize),
        words(arena.allocate<int32_t>(group_count * padded_rows * kGroupWords)),
        scales(arena.allocate<float>(group_count * padded_rows)) {}

  SDM_INLINE void quantize_group(int64_t row, int64_t group_index, const float* group) const {
    const int64_t index = group_index * padded_rows + row;
    const float scale = compute_group_scale(group, kActivationLimits);
    round_group(group, scale, kZeroPointBytes, words + index * kGroupWords);
    scales[index] = scale;
  }

  const int64_t row_count;
  const int64_t padded_rows;
  const int64_t group_count;
  int32_t* const words;  // (group_count, padded_rows, kGroupWords)
  float* const scales;   // (group_count, padded_rows)
};

// Writes the first row of a packed group: the initial sums that cancel the activations' zero point.
inline void write_zero_point_correction(int32_t* packed_group) {
  for (int column = 0; column < kGroupSize; column += kLanes) {
    IntVector sums = {};
    for (int row = 1; row < kPackedGroupRows; ++row) {
      sums =
          accumulate_products(sums, kZeroPointBytes + IntVector{}, Ints::at(packed_group + row * kGroupSize + column));
    }
    Ints::at(packed_group + column) = negate_sums(sums);
  }
}

void pack_panel(const float* weights, int32_t* packed, float* scales, int64_t in_features) {
  for (int column = 0; column < kGroupSize; ++column) {
    scales[column] = 0;
    for (int64_t k = 0; k < in_features && !is_nan(scales[column]); k += kGroupSize) {
      scales[column] = max(scales[column], compute_group_scale(weights + column * in_features + k, kWeightLimits));
    }
  }
  for (int64_t k = 0; k < in_features; k += kGroupSize, packed += kPackedGroupWords) {
    for (int column = 0; column < kGroupSize; ++column) {
      int32_t words[kGroupWords];
      round_group(weights + column * in_features + k, scales[column], 0, words);
      for (int word = 0; word < kGroupWords; ++word) {
        packed[(1 + word) * kGroupSize + column] = words[word];
      }
    }
    write_zero_point_correction(packed);
  }
}

void pack_weights(const float* weights, int32_t* packed, float* scales, int64_t out_features, int64_t in_features,
                  int thread_count) {
  const int64_t panel_words = in_features / kGroupSize * kPackedGroupWords;
  run_parallel_for(out_features / kGroupSize, thread_count, [&](int64_t panel, int) {
    const int64_t column = panel * kGroupSize;
    pack_panel(weights + column * in_features, packed + panel * panel_words, scales + column, in_features);
  });
}

}  // namespace
}  // namespace sdm
