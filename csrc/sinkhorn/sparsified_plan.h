// An importance-sampled sparse approximation of a transport plan that exceeds the memory budget.
//
// Each row has a threshold t. An entry above t is stored exactly. An entry v below t is stored as t with probability
// v / t. The sample is therefore unbiased for any plan, and almost exact for a concentrated one. Its rows are
// normalized to sum to 1. The random numbers are fixed, so results are bitwise reproducible.
//
// A tile's entries are stored by column block, and within a block by row. A block has kBlockColumnCount consecutive
// columns, so the slice of a vector that it accesses stays in L1 cache, and a column index takes two bytes.
#pragma once
#include "sinkhorn/sparse_vector.h"
#include "sinkhorn/tiles.h"

namespace sdm {
namespace {

// The nonzero entries of one row in one column block.
template <class T>
struct Segment {
  int row;
  int64_t first_column;
  T* values;
  const uint16_t* columns;
  int length;
};

// One tile of a sparsified plan. It has the same GEMV interface as DenseRows.
template <class T>
struct SparseRows {
  static constexpr int padded_row_count = kTileRows;

  T* values;                // the entries, before scaling by `scales`
  const uint16_t* columns;  // each entry's column index within its block
  const uint16_t* lengths;  // (block_count, kTileRows) entry count of each segment
  T* scales;                // (kTileRows)
  int64_t block_count;

  template <class Visit>
  SDM_INLINE void for_each_segment(Visit visit) const {
    int64_t start = 0;
    for (int64_t block = 0; block < block_count; ++block) {
      for (int i = 0; i < kTileRows; ++i) {
        const int length = lengths[block * kTileRows + i];
        visit(Segment<T>{i, block * kBlockColumnCount, values + start, columns + start, length});
        start += length;
      }
    }
  }

  // out = rows @ vector
  void multiply(const T* vector,  // (n)
                T* out            // (kTileRows)
  ) const {
    memset(out, 0, kTileRows * sizeof(T));
    for_each_segment([&](const Segment<T> segment) {
      const T dot = compute_sparse_dot(segment.values, segment.columns, segment.length, vector + segment.first_column);
      out[segment.row] += dot * scales[segment.row];
    });
  }

  // sums += weights @ rows
  void add_weighted_rows(const T* weights,  // (kTileRows)
                         T* sums            // (n)
  ) const {
    for_each_segment([&](const Segment<T> segment) {
      const T weight = weights[segment.row] * scales[segment.row];
      add_sparse_vector(segment.values, segment.columns, segment.length, weight, sums + segment.first_column);
    });
  }

  // Multiplies column j by scaling[j], and renormalizes the rows to sum to 1.
  void scale_columns(const T* scaling,  // (n)
                     T* row_sums        // (kTileRows) receives each row's divisor
  ) const {
    multiply(scaling, row_sums);
    for_each_segment([&](const Segment<T> segment) {
      const T* slice = scaling + segment.first_column;
      for (int k = 0; k < segment.length; ++k) {
        segment.values[k] = segment.values[k] * scales[segment.row] * slice[segment.columns[k]];
      }
    });
    for (int i = 0; i < kTileRows; ++i) {
      scales[i] = row_sums[i] > FloatTraits<T>::kTiny ? 1 / row_sums[i] : 0;
    }
  }
};

// A dense tile to sparsify. Entry (i, j) of the plan is entries_ij scaling_j / row_sums_i.
template <class T>
struct DenseTile {
  const T* entries;     // (row_count, stride)
  const T* scaling;     // (padded_n)
  const T* row_sums;    // (row_count)
  const T* importance;  // (row_count) weight of each row's error, on any scale
};

template <class T>
class SparsifiedPlan {
 public:
  // Returns the part of budget_bytes to use for a sparsified plan: 0 if the dense matrix fits, or if too few entries
  // would fit.
  static int64_t get_budget_bytes(const SinkhornParams<T>& shape, int64_t budget_bytes) {
    if (TiledMatrix<T>::get_full_matrix_bytes(shape) <= budget_bytes) {
      return 0;
    }
    const int64_t row_count = round_up(shape.m, kTileRows);
    const int64_t length_bytes = count_segments(shape) * sizeof(uint16_t);
    const int64_t entry_count =
        min(row_count * shape.n / kMinCompressionRatio, (budget_bytes - length_bytes) / kEntryBytes);
    const bool is_too_sparse = entry_count < kMinEntriesPerRowOrColumn * max(row_count, shape.n);
    return is_too_sparse ? 0 : length_bytes + entry_count * kEntryBytes;
  }

  SparsifiedPlan(const SinkhornParams<T>& shape, const TiledMatrix<T>& tiles, int64_t bytes, Arena& arena)
      : is_enabled(bytes > 0),
        tiles(tiles),
        block_count(ceil_div(tiles.padded_n, kBlockColumnCount)),
        capacity_per_tile(
            is_enabled ? (bytes - count_segments(shape) * sizeof(uint16_t)) / kEntryBytes / tiles.tile_count : 0),
        values(arena.allocate<T>(is_enabled ? get_worker_offset(tiles.worker_count) : 0)),
        columns(arena.allocate<uint16_t>(is_enabled ? get_worker_offset(tiles.worker_count) : 0)),
        lengths(arena.allocate<uint16_t>(is_enabled ? count_segments(shape) : 0)),
        scales(arena.allocate<T>(is_enabled ? tiles.get_padded_m() : 0)),
        extents(arena.allocate<TileExtent>(is_enabled ? tiles.tile_count : 0)),
        uniforms(arena.allocate<T>(is_enabled ? kUniformCount + kBlockColumnCount : 0)) {
    if (is_enabled && arena.memory) {
      for (int k = 0; k < kUniformCount + kBlockColumnCount; ++k) {
        uniforms[k] = (T(hash_index(k)) + T(0.5)) / T(kHashRange);
      }
    }
  }

  const bool is_enabled;

  // Sparsifies a tile. A worker must pass its tiles in ascending order. Stores no more entries than needed to keep the
  // tile's contribution to get_error_bound() near target_error.
  void sparsify_tile(int64_t tile, const DenseTile<T>& dense, T target_error) const {
    // A worker's tiles share one buffer, so capacity that one tile does not use is available to the later ones.
    const int worker = int(tile % tiles.worker_count);
    const int64_t start = tile == worker ? get_worker_offset(worker) : extents[tile - tiles.worker_count].end;
    const int64_t capacity = get_worker_offset(worker + 1) - kBlockColumnCount - start;
    const int64_t entry_budget = capacity / ceil_div(tiles.tile_count - tile, tiles.worker_count);
    const int64_t limit = min(capacity, kMaxBudgetRatio * entry_budget);

    T thresholds[kTileRows];
    choose_thresholds(tile, dense, entry_budget, target_error, thresholds);
    while (!try_sample_tile(tile, dense, thresholds, start, start + limit)) {
      for (int i = 0; i < tiles.get_row_count(tile); ++i) {
        thresholds[i] *= kThresholdGrowth;
      }
    }
  }

  SparseRows<T> get_rows(int64_t tile) const {
    const int64_t start = extents[tile].start;
    return {values + start, columns + start, lengths + tile * block_count * kTileRows, scales + tile * kTileRows,
            block_count};
  }

  // Returns an upper bound on sum_i importance_i |sparse row i - dense row i|_1.
  T get_error_bound() const {
    double total = 0;
    for (int64_t tile = 0; tile < tiles.tile_count; ++tile) {
      total += extents[tile].error;
    }
    return T(total);
  }

 private:
  static constexpr int64_t kEntryBytes = sizeof(T) + sizeof(uint16_t);
  // At most one in this many entries is stored. With more, a sparse iteration would cost as much as a dense one.
  static constexpr int64_t kMinCompressionRatio = 10;
  // With fewer entries than this per row and per column, the approximation is too inaccurate to be useful.
  static constexpr int64_t kMinEntriesPerRowOrColumn = 32;
  // A threshold is at most row_sum / kMinSamplesPerRow, so that even a row with zero importance is rarely empty.
  static constexpr int kMinSamplesPerRow = 12;
  // A tile may use this multiple of its entry budget. Beyond that, it is resampled with higher thresholds.
  static constexpr int64_t kMaxBudgetRatio = 2;
  static constexpr T kThresholdGrowth = T(1.5);
  // Each segment reads its random numbers from one shared table, at an offset below this.
  static constexpr int kUniformCount = 2048;
  static constexpr uint32_t kHashRange = 1 << 23;

  struct TileExtent {
    int64_t start;  // index of the tile's first entry
    int64_t end;
    T error;  // the tile's contribution to get_error_bound()
  };

  const TiledMatrix<T>& tiles;
  const int64_t block_count;
  const int64_t capacity_per_tile;  // in entries
  T* const values;                  // each worker's entries start at get_worker_offset(worker)
  uint16_t* const columns;          // same layout as `values`
  uint16_t* const lengths;          // (tile_count, block_count, kTileRows)
  T* const scales;                  // (padded_m) reciprocal of a row's sum, or 0 for an empty row
  TileExtent* const extents;        // (tile_count)
  T* const uniforms;                // (kUniformCount + kBlockColumnCount) uniform random numbers in (0, 1)

  static int64_t count_segments(const SinkhornParams<T>& shape) {
    return round_up(shape.m, kTileRows) * ceil_div(shape.n, kBlockColumnCount);
  }

  // Returns the offset of a worker's buffer. Each buffer ends in kBlockColumnCount extra entries for an overflowing
  // segment.
  int64_t get_worker_offset(int worker) const {
    const int64_t preceding_tiles =
        tiles.tile_count / tiles.worker_count * worker + min<int64_t>(worker, tiles.tile_count % tiles.worker_count);
    return preceding_tiles * capacity_per_tile + worker * kBlockColumnCount;
  }

  // Returns a pseudorandom hash of `key` in [0, kHashRange).
  static uint32_t hash_index(uint64_t key) {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    constexpr int kHalfBits = 32;
    for (int round = 0; round < 3; ++round) {
      key = (key + 1) * kGoldenRatio;
      key ^= key >> kHalfBits;
    }
    return uint32_t(key % kHashRange);
  }

  // Sets each row's threshold so that its importance-weighted entries are compared with one cutoff for the whole tile.
  void choose_thresholds(int64_t tile, const DenseTile<T>& dense, int64_t entry_budget, T target_error,
                         T* thresholds  // (kTileRows)
  ) const {
    const int row_count = tiles.get_row_count(tile);
    T total_importance = FloatTraits<T>::kTiny;
    for (int i = 0; i < row_count; ++i) {
      total_importance += dense.importance[i];
    }
    T weights[kTileRows];
    for (int i = 0; i < row_count; ++i) {
      weights[i] = dense.importance[i] / total_importance;
    }

    // Reserves part of the budget for the minimum samples of low-importance rows, which the cutoff ignores.
    const T cutoff =
        choose_cutoff(row_count, dense, weights, entry_budget - row_count * kMinSamplesPerRow / 2, target_error);
    for (int i = 0; i < row_count; ++i) {
      const bool is_low_importance = cutoff * kMinSamplesPerRow >= weights[i];
      const T relative_threshold = is_low_importance ? T(1) / kMinSamplesPerRow : cutoff / weights[i];
      thresholds[i] = max(dense.row_sums[i] * relative_threshold, T(FloatTraits<T>::kTiny));
    }
  }

  // Returns the lowest cutoff whose expected entry count fits entry_budget, or a higher one if its error stays below
  // target_error. Both are estimated from a histogram of a sample of the entries, normalized to a total mass of 1.
  T choose_cutoff(int row_count, const DenseTile<T>& dense,
                  const T* weights,  // (row_count) importances, normalized to sum to 1
                  int64_t entry_budget, T target_error) const {
    constexpr int kSampleStride = 97;
    // Margin for sampling error: the sample can miss this many rare entries by chance.
    constexpr int kUnseenSamples = 4;
    // A float's bin is its exponent and its two highest mantissa bits. The bins cover [0, 1).
    constexpr int kBinShift = FloatTraits<float>::kMantissaBits - 2;
    constexpr uint32_t kBinCount = FloatTraits<float>::kExponentBias << 2;
    constexpr uint32_t kFirstNormalBin = 1 << 2;

    int counts[kBinCount] = {};
    int64_t sample_count = 0;
    for (int i = 0; i < row_count; ++i) {
      const T* row = dense.entries + i * tiles.stride;
      const T scale = weights[i] / dense.row_sums[i];
      for (int64_t j = hash_index(i) % kSampleStride; j < tiles.n; j += kSampleStride) {
        const uint32_t bin = bit_cast<uint32_t>(float(row[j] * dense.scaling[j] * scale)) >> kBinShift;
        ++counts[min(bin, kBinCount - 1)];
        ++sample_count;
      }
    }

    double entries_above = double(sample_count) * kSampleStride;
    double mass_below = 0;
    for (uint32_t bin = 0; bin < kBinCount; ++bin) {
      const double cutoff = bit_cast<float>(bin << kBinShift);
      const double next_cutoff = bit_cast<float>((bin + 1) << kBinShift);
      const double bin_entries = double(counts[bin]) * kSampleStride;
      const double mass = bin_entries * (cutoff + next_cutoff) / 2;
      const bool fits = bin >= kFirstNormalBin && entries_above + mass_below / cutoff <= entry_budget;
      const double unseen_mass = kUnseenSamples * kSampleStride * cutoff;
      if (fits && 2 * (mass_below + mass + unseen_mass) >= target_error) {
        return T(cutoff);
      }
      entries_above -= bin_entries;
      mass_below += mass;
    }
    return 1;
  }

  // Samples the tile and stores its entries from index `start`. Returns false if they extend past `limit`.
  bool try_sample_tile(int64_t tile, const DenseTile<T>& dense,
                       const T* thresholds,  // (row_count)
                       int64_t start, int64_t limit) const {
    const int row_count = tiles.get_row_count(tile);
    uint16_t* tile_lengths = lengths + tile * block_count * kTileRows;
    memset(tile_lengths, 0, block_count * kTileRows * sizeof(uint16_t));
    double stored_sums[kTileRows] = {};
    double exact_sums[kTileRows] = {};  // sums of the entries that are stored exactly

    int64_t end = start;
    for (int64_t block = 0; block < block_count; ++block) {
      const int64_t first_column = block * kBlockColumnCount;
      const int width = int(min<int64_t>(kBlockColumnCount, tiles.padded_n - first_column));
      for (int i = 0; i < row_count; ++i) {
        const int64_t segment = (tile * block_count + block) * kTileRows + i;
        const int length = sample_entries(dense.entries + i * tiles.stride + first_column, dense.scaling + first_column,
                                          uniforms + hash_index(segment) % kUniformCount, width, thresholds[i],
                                          values + end, columns + end);
        clamp_to_threshold(values + end, length, thresholds[i], stored_sums[i], exact_sums[i]);
        lengths[segment] = uint16_t(length);
        end += length;
        if (end > limit) {
          return false;
        }
      }
    }

    double error = 0;
    for (int i = 0; i < kTileRows; ++i) {
      const double scale = stored_sums[i] > 0 ? 1 / stored_sums[i] : 0;
      scales[tile * kTileRows + i] = T(scale);
      if (i < row_count) {
        // Two rows that each sum to 1 and overlap by this mass have an L1 distance of at most 2 (1 - overlap).
        const double overlap = exact_sums[i] * min(scale, 1.0 / dense.row_sums[i]);
        error += dense.importance[i] * 2 * max(0.0, 1 - overlap);
      }
    }
    extents[tile] = {start, end, T(error)};
    return true;
  }

  // Clamps the values to at least `threshold`. Adds all of them to stored_sum, and the unchanged ones to exact_sum.
  static SDM_INLINE void clamp_to_threshold(T* segment, int length, T threshold, double& stored_sum,
                                            double& exact_sum) {
    T exact = 0;
    T clamped = 0;
    SDM_SIMD(reduction(+ : exact, clamped))
    for (int k = 0; k < length; ++k) {
      const bool is_exact = segment[k] >= threshold;
      exact += is_exact ? segment[k] : T(0);
      clamped += is_exact ? T(0) : threshold;
      segment[k] = max(segment[k], threshold);
    }
    stored_sum += double(exact) + clamped;
    exact_sum += exact;
  }
};

}  // namespace
}  // namespace sdm
