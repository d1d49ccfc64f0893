// Blocked GEMM for dense matrices of any shape and layout, built on gemm_microkernel.h.
//
// It packs a chunk of B into L2-resident panels, then runs the microkernel on them and each L1-resident strip of A
// (Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication", 2008).
#pragma once
#include "common/arena.h"
#include "common/gemm_microkernel.h"
#include "common/parallel.h"
#include "common/simd_transpose.h"

namespace sdm {
namespace {

// A strided matrix view. One of its two strides is 1.
template <class T>
struct Matrix {
  T* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride = columns;
  int64_t column_stride = 1;

  T& operator()(int64_t i, int64_t j) const { return data[i * row_stride + j * column_stride]; }
  operator Matrix<const T>() const { return {data, rows, columns, row_stride, column_stride}; }

  Matrix transpose() const { return {data, columns, rows, column_stride, row_stride}; }

  // Both slices start at index `first` and have at most `count` rows or columns.
  Matrix slice_rows(int64_t first, int64_t count) const {
    return {data + first * row_stride, min(count, rows - first), columns, row_stride, column_stride};
  }
  Matrix slice_columns(int64_t first, int64_t count) const { return transpose().slice_rows(first, count).transpose(); }
};

// Writes scale * source to `destination`, whose row stride is `stride`.
template <class T>
SDM_INLINE void copy_scaled(Matrix<const T> source, T scale, T* __restrict__ destination, int64_t stride) {
  const bool is_transposed = source.column_stride != 1;
  const int step = is_transposed ? TransposeBlock<T>::kSize : Simd<T>::kLanes;
  const int64_t vectorized_rows = is_transposed ? source.rows / step * step : source.rows;
  const int64_t vectorized_columns = source.columns / step * step;

  if (is_transposed) {
    for (int64_t j = 0; j < vectorized_columns; j += step) {
      for (int64_t i = 0; i < vectorized_rows; i += step) {
        TransposeBlock<T>::transpose(&source(i, j), source.column_stride, scale, destination + i * stride + j, stride);
      }
    }
  } else {
    for (int64_t i = 0; i < vectorized_rows; ++i) {
      const T* row = &source(i, 0);
      for (int64_t j = 0; j < vectorized_columns; j += step) {
        Simd<T>::at(destination + i * stride + j) = scale * Simd<T>::at(row + j);
      }
    }
  }

  const int64_t first_remainder_row = vectorized_columns < source.columns ? 0 : vectorized_rows;
  for (int64_t i = first_remainder_row; i < source.rows; ++i) {
    for (int64_t j = i < vectorized_rows ? vectorized_columns : 0; j < source.columns; ++j) {
      destination[i * stride + j] = scale * source(i, j);
    }
  }
}

// Packs scale * b into panels, and zero-pads the last panel.
template <class T>
void pack_panels(Matrix<const T> b, T scale, T* panels /* (panels, depth, kPanelColumns) */) {
  constexpr int kPanelSize = kPanelColumns<T>;
  const int64_t depth = b.rows;
  const int64_t full_panel_columns = b.columns / kPanelSize * kPanelSize;
  // Reads b in memory order: one panel at a time if it is transposed, otherwise kRowsPerCopy rows at a time.
  constexpr int kRowsPerCopy = 4;
  const int64_t rows_per_copy = b.column_stride == 1 ? kRowsPerCopy : depth;
  for (int64_t k = 0; k < depth; k += rows_per_copy) {
    for (int64_t j = 0; j < full_panel_columns; j += kPanelSize) {
      Matrix<const T> slice = b.slice_rows(k, rows_per_copy).slice_columns(j, kPanelSize);
      slice.columns = kPanelSize;  // A compile-time constant lets the compiler unroll the copy.
      copy_scaled<T>(slice, scale, panels + j * depth + k * kPanelSize, kPanelSize);
    }
  }
  if (full_panel_columns < b.columns) {
    T* last_panel = panels + full_panel_columns * depth;
    memset(last_panel, 0, depth * kPanelSize * sizeof(T));
    copy_scaled<T>(b.slice_columns(full_panel_columns, kPanelSize), scale, last_panel, kPanelSize);
  }
}

// Copies the lower triangle of a square matrix to its upper triangle.
template <class T>
void mirror_lower_triangle(Matrix<T> matrix) {
  constexpr int kSize = TransposeBlock<T>::kSize;
  const int64_t stride = matrix.row_stride;
  for (int64_t first = 0; first < matrix.rows; first += kSize) {
    const int64_t end = min(first + kSize, matrix.rows);
    const int64_t blocked_columns = end - first == kSize ? first : 0;
    for (int64_t j = 0; j < blocked_columns; j += kSize) {
      TransposeBlock<T>::transpose(&matrix(first, j), stride, 1, &matrix(j, first), stride);
    }
    for (int64_t i = first; i < end; ++i) {
      for (int64_t j = blocked_columns; j < i; ++j) {
        matrix(j, i) = matrix(i, j);
      }
    }
  }
}

// The entries of a GEMM output that must be computed. The others are left unspecified.
enum class OutputRegion { kFull, kLowerTriangle };

// out = scale * a @ b, or out += scale * a @ b. The rows of `out` are contiguous.
template <class T>
struct GemmParams {
  Matrix<T> out;
  Matrix<const T> a;
  Matrix<const T> b;
  T scale = 1;
  OutputMode mode = OutputMode::kOverwrite;
  OutputRegion region = OutputRegion::kFull;
};

// Runs GEMMs on up to thread_count threads.
template <class T>
class Gemm {
  static constexpr int kPanelSize = kPanelColumns<T>;
  static constexpr int kChunkDepth = 1024 / sizeof(T);
  static constexpr int kChunkColumns = 256;
  static constexpr int kStripRows = 12;
  // One cache line of padding avoids cache set conflicts between the rows of a strip.
  static constexpr int kStripStride = kChunkDepth + kCacheLineBytes / sizeof(T);
  static constexpr int kScratchSize = kChunkDepth * kChunkColumns + kStripRows * kStripStride;
  static_assert(kStripRows % kWideRows == 0 && kChunkColumns % kWideColumns<T> == 0);

  // Split-K needs a copy of the output per worker, so it is limited to outputs with at most this many entries.
  static constexpr int64_t kMaxSplitKOutputSize = 256 * 256;
  static constexpr double kGrainSize = 4e5;  // multiply-adds
  static constexpr double kMaxConcurrentWork = 4e6;

 public:
  Gemm(int thread_count, Arena& arena)
      : thread_count(thread_count),
        scratch(arena.allocate<T>(thread_count * kScratchSize)),
        partial_sums(arena.allocate<T>((thread_count - 1) * kMaxSplitKOutputSize)) {}

  void operator()(const GemmParams<T>& params) const {
    const int64_t rows = params.out.rows;
    const int64_t columns = params.out.columns;
    const int64_t depth = params.a.columns;
    const int worker_count = get_worker_count(double(rows) * columns * depth, kGrainSize, thread_count);
    // Splitting the longest dimension minimizes redundant packing across workers.
    if (worker_count > 1 && depth > max(rows, columns) && rows * columns <= kMaxSplitKOutputSize) {
      run_split_k(params, worker_count);
    } else if (columns > rows) {
      run_split_columns(params, worker_count);
    } else {
      run_parallel(worker_count,
                   [&](int worker) { multiply_strips(params, worker, worker_count, get_scratch(worker)); });
    }
  }

  // Calls task(index, gemm) for each index below task_count. The tasks must be independent, and consist of GEMMs of
  // about `work` multiply-adds. Small GEMMs run concurrently on one thread each, so that only one thread packs each
  // operand.
  template <class Task>
  void run_tasks(int task_count, double work, Task task) const {
    if (task_count > 1 && work >= kGrainSize && work <= kMaxConcurrentWork) {
      run_parallel_for(task_count, thread_count,
                       [&](int64_t index, int worker) { task(int(index), Gemm(get_scratch(worker))); });
      return;
    }
    for (int index = 0; index < task_count; ++index) {
      task(index, *this);
    }
  }

 private:
  explicit Gemm(T* scratch) : thread_count(1), scratch(scratch), partial_sums(nullptr) {}

  T* get_scratch(int worker) const { return scratch + worker * kScratchSize; }

  void run_split_columns(const GemmParams<T>& params, int worker_count) const {
    const int64_t split_size = round_up(ceil_div(params.out.columns, worker_count), kPanelSize);
    run_parallel(int(ceil_div(params.out.columns, split_size)), [&](int worker) {
      GemmParams<T> split = params;
      split.out = params.out.slice_columns(worker * split_size, split_size);
      split.b = params.b.slice_columns(worker * split_size, split_size);
      multiply_strips(split, 0, 1, get_scratch(worker));
    });
  }

  // Worker 0 writes directly to the output, and the other workers' partial sums are added to it afterwards.
  void run_split_k(const GemmParams<T>& params, int max_workers) const {
    const Matrix<T> out = params.out;
    const int64_t split_size = round_up(ceil_div(params.a.columns, max_workers), Simd<T>::kLanes);
    const int worker_count = int(ceil_div(params.a.columns, split_size));
    auto get_partial_sum = [&](int worker) {
      return Matrix<T>{partial_sums + (worker - 1) * kMaxSplitKOutputSize, out.rows, out.columns};
    };

    run_parallel(worker_count, [&](int worker) {
      GemmParams<T> split = params;
      split.a = params.a.slice_columns(worker * split_size, split_size);
      split.b = params.b.slice_rows(worker * split_size, split_size);
      if (worker > 0) {
        split.out = get_partial_sum(worker);
        split.mode = OutputMode::kOverwrite;
      }
      multiply_strips(split, 0, 1, get_scratch(worker));
    });

    run_parallel(worker_count, [&](int worker) {
      for (int64_t i = out.rows * worker / worker_count; i < out.rows * (worker + 1) / worker_count; ++i) {
        T* __restrict__ total = &out(i, 0);
        const int64_t columns = count_required_columns(params, i + 1);
        for (int other = 1; other < worker_count; ++other) {
          const T* __restrict__ term = &get_partial_sum(other)(i, 0);
          for (int64_t j = 0; j < columns; ++j) {
            total[j] += term[j];
          }
        }
      }
    });
  }

  // Returns the number of leading columns that contain required entries of the rows before `end_row`.
  static int64_t count_required_columns(const GemmParams<T>& params, int64_t end_row) {
    return params.region == OutputRegion::kFull ? params.out.columns : min(end_row, params.out.columns);
  }

  // Computes one worker's strips of the output. Round-robin assignment also balances a triangular output.
  static void multiply_strips(const GemmParams<T>& params, int worker, int worker_count, T* scratch) {
    FlushDenormalsGuard denormals_guard;
    T* panels = scratch;
    T* strip = scratch + kChunkDepth * kChunkColumns;
    for (int64_t first_column = 0; first_column < params.out.columns; first_column += kChunkColumns) {
      for (int64_t first_k = 0; first_k < params.a.columns; first_k += kChunkDepth) {
        const auto a = params.a.slice_columns(first_k, kChunkDepth);
        const auto b = params.b.slice_rows(first_k, kChunkDepth).slice_columns(first_column, kChunkColumns);
        const OutputMode mode = first_k == 0 ? params.mode : OutputMode::kAccumulate;
        pack_panels(b, params.scale, panels);

        for (int64_t first_row = worker * kStripRows; first_row < a.rows; first_row += worker_count * kStripRows) {
          const auto a_rows = pack_strip(a.slice_rows(first_row, kStripRows), strip);
          for (int64_t i = 0; i < a_rows.rows; i += kWideRows) {
            const int64_t required_columns = count_required_columns(params, first_row + i + kWideRows) - first_column;
            const int64_t column_count = min(round_up(required_columns, kPanelSize), b.columns);
            const Matrix<T> out_rows =
                params.out.slice_rows(first_row + i, kWideRows).slice_columns(first_column, column_count);
            for (int64_t j = 0; j < column_count; j += kWideColumns<T>) {
              compute_block(a_rows.slice_rows(i, kWideRows), panels + j * b.rows,
                            out_rows.slice_columns(j, kWideColumns<T>), mode);
            }
          }
        }
      }
    }
  }

  // Returns `a` with contiguous rows, which can be read up to a multiple of kWideRows. That may need a copy in `strip`.
  static Matrix<const T> pack_strip(Matrix<const T> a, T* strip /* (kStripRows, kStripStride) */) {
    if (a.column_stride == 1 && a.rows % kWideRows == 0) {
      return a;
    }
    copy_scaled<T>(a, 1, strip, kStripStride);
    for (int64_t i = a.rows; i < round_up(a.rows, kWideRows); ++i) {
      memset(strip + i * kStripStride, 0, a.columns * sizeof(T));
    }
    return {strip, a.rows, a.columns, kStripStride};
  }

  // Computes one output block. At an edge of the output, `block` is smaller than the microkernel's tile.
  static SDM_INLINE void compute_block(Matrix<const T> a, const T* panels, Matrix<T> block, OutputMode mode) {
    if (block.rows == kWideRows && block.columns % kPanelSize == 0) {
      const auto multiply = mode == OutputMode::kAccumulate ? multiply_wide_block<OutputMode::kAccumulate, 0, T>
                                                            : multiply_wide_block<OutputMode::kOverwrite, 0, T>;
      multiply(a.data, a.row_stride, panels, block.columns, a.columns, block.data, block.row_stride, nullptr);
      return;
    }
    T full_block[kWideRows][kWideColumns<T>];
    multiply_wide_block<OutputMode::kOverwrite>(a.data, a.row_stride, panels, block.columns, a.columns, full_block[0],
                                                kWideColumns<T>);
    for (int64_t i = 0; i < block.rows; ++i) {
      T* row = &block(i, 0);
      for (int64_t j = 0; j < block.columns; ++j) {
        row[j] = mode == OutputMode::kAccumulate ? row[j] + full_block[i][j] : full_block[i][j];
      }
    }
  }

  const int thread_count;
  T* const scratch;       // (thread_count, kScratchSize) each worker's packed panels and strip
  T* const partial_sums;  // (thread_count - 1, kMaxSplitKOutputSize)
};

}  // namespace
}  // namespace sdm
