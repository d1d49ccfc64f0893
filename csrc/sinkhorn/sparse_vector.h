// Operations on a sparse vector of at most kBlockColumnCount entries, whose columns are distinct.
#pragma once
#if SDM_VECTOR_BYTES == 64
#include <immintrin.h>
#endif

#include "common/simd.h"
#include "common/thread_group.h"

namespace sdm {
namespace {

constexpr int kBlockColumnCount = 1024;

// Returns the dot product with the vector `dense`.
template <class T>
SDM_INLINE T compute_sparse_dot(const T* values, const uint16_t* columns, int length, const T* dense) {
  // Independent accumulators hide the FMA latency.
  constexpr int kAccumulatorCount = 4;
  T sums[kAccumulatorCount] = {};
  int k = 0;
  for (; k + kAccumulatorCount <= length; k += kAccumulatorCount) {
    for (int lane = 0; lane < kAccumulatorCount; ++lane) {
      sums[lane] += values[k + lane] * dense[columns[k + lane]];
    }
  }
  for (; k < length; ++k) {
    sums[0] += values[k] * dense[columns[k]];
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// Adds `weight` times the sparse vector to `dense`.
template <class T>
SDM_INLINE void add_sparse_vector(const T* values, const uint16_t* columns, int length, T weight, T* dense) {
#pragma GCC unroll 4
  for (int k = 0; k < length; ++k) {
    dense[columns[k]] += weight * values[k];
  }
}

// Lookup table from an 8-bit mask to the indices of its set bits and their count.
struct CompressTable {
  static constexpr int kMaskBits = 8;
  static constexpr int kMaskCount = 1 << kMaskBits;
  uint16_t positions[kMaskCount][kMaskBits] = {};
  uint8_t counts[kMaskCount] = {};

  constexpr CompressTable() {
    for (int mask = 0; mask < kMaskCount; ++mask) {
      for (int flag = 0; flag < kMaskBits; ++flag) {
        if (mask >> flag & 1) {
          positions[mask][counts[mask]++] = uint16_t(flag);
        }
      }
    }
  }
};

// Writes the indices of the flags that are 1, and returns their count (branch-free stream compaction).
inline int compress_indices(const uint8_t* flags,  // (count) each 0 or 1
                            int count,             // a multiple of eight
                            uint16_t* positions    // (count); entries past the result are also overwritten
) {
  static constexpr CompressTable kTable;
  // Multiplying by this packs the lowest bits of eight little-endian bytes into the highest byte.
  constexpr uint64_t kBitPackMultiplier = 0x0102040810204080;
  constexpr int kHighestByteShift = 56;
  typedef uint16_t Positions __attribute__((vector_size(sizeof kTable.positions[0])));

  int index_count = 0;
  Positions first = {};
  for (int j = 0; j < count; j += CompressTable::kMaskBits) {
    uint64_t bytes;
    memcpy(&bytes, flags + j, sizeof bytes);
    const uint64_t mask = bytes * kBitPackMultiplier >> kHighestByteShift;
    Positions indices;
    memcpy(&indices, kTable.positions[mask], sizeof indices);
    indices += first;
    memcpy(positions + index_count, &indices, sizeof indices);
    index_count += kTable.counts[mask];
    first += CompressTable::kMaskBits;
  }
  return index_count;
}

// Stores the entries of row * scaling that exceed threshold * uniform, and returns their count. All arrays have `width`
// entries, a multiple of kPanelColumns. The outputs are also overwritten past that count.
template <class T>
SDM_INLINE int sample_entries(const T* row, const T* scaling, const T* uniform, int width, T threshold, T* values,
                              uint16_t* columns) {
  uint8_t is_sampled[kBlockColumnCount + CompressTable::kMaskBits];
  SDM_SIMD()
  for (int j = 0; j < width; ++j) {
    is_sampled[j] = row[j] * scaling[j] > threshold * uniform[j];
  }
  memset(is_sampled + width, 0, CompressTable::kMaskBits);

  const int length = compress_indices(is_sampled, int(round_up(width, CompressTable::kMaskBits)), columns);
  for (int k = 0; k < length; ++k) {
    values[k] = row[columns[k]] * scaling[columns[k]];
  }
  return length;
}

#if SDM_VECTOR_BYTES == 64
// AVX-512 compresses a vector in one instruction.
SDM_INLINE int sample_entries(const float* row, const float* scaling, const float* uniform, int width, float threshold,
                              float* values, uint16_t* columns) {
  using S = Simd<float>;
  Simd<int32_t>::Vector indices = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  int length = 0;
  for (int j = 0; j < width; j += S::kLanes, indices += S::kLanes) {
    const __m512 entries = S::at(row + j) * S::at(scaling + j);
    const __mmask16 mask = _mm512_cmp_ps_mask(entries, threshold * S::at(uniform + j), _CMP_GT_OQ);
    _mm512_storeu_ps(values + length, _mm512_maskz_compress_ps(mask, entries));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(columns + length),
                        _mm512_cvtepi32_epi16(_mm512_maskz_compress_epi32(mask, __m512i(indices))));
    length += __builtin_popcount(mask);
  }
  return length;
}
#endif

}  // namespace
}  // namespace sdm
