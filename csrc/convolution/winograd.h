// 3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), which needs a quarter of the multiplications (Lavin and Gray,
// "Fast Algorithms for Convolutional Neural Networks", CVPR 2016).
//
// A 4 x 4 output tile is Y = A^T [U * V] A, where U = G w G^T for a filter w, V = B^T d B for the 6 x 6 input tile d,
// and * is elementwise. Summed over the input channels, each of the 36 positions is a GEMM. The gradient of U is the
// sum of V * (A dY A^T) over the tiles. sdm_fast/ops/winograd.py applies G.
#pragma once
#include "common/gemm_microkernel.h"
#include "common/parallel.h"
#include "common/workspace.h"
#include "convolution/params.h"

namespace sdm {
namespace {
namespace winograd {

using S = Simd<float>;
using Vector = S::Vector;

constexpr int kOutputSize = 4;
constexpr int kInputSize = 6;
// The tiles in a block: few enough for the L2 cache, but enough to amortize reading the weights.
constexpr int kBlockTiles = 24;
static_assert(kBlockTiles % kBlockRows == 0);
// The interpolation points are 0, +-kA, +-kB and infinity. They round less than the usual +-1 and +-2.
constexpr float kA = 0.625f;
constexpr float kB = 1.5f;

// t = B^T d
SDM_INLINE void transform_input(const Vector (&d)[kInputSize], Vector (&t)[kInputSize]) {
  constexpr float kProduct = kA * kA * kB * kB;
  constexpr float kSum = kA * kA + kB * kB;
  const Vector even_a = d[4] - kB * kB * d[2];
  const Vector odd_a = d[3] - kB * kB * d[1];
  const Vector even_b = d[4] - kA * kA * d[2];
  const Vector odd_b = d[3] - kA * kA * d[1];
  t[0] = kProduct * d[0] + (d[4] - kSum * d[2]);
  t[1] = even_a + kA * odd_a;
  t[2] = even_a - kA * odd_a;
  t[3] = even_b + kB * odd_b;
  t[4] = even_b - kB * odd_b;
  t[5] = kProduct * d[1] + (d[5] - kSum * d[3]);
}

// y = A^T m
SDM_INLINE void transform_output(const Vector (&m)[kInputSize], Vector (&y)[kOutputSize]) {
  const Vector even_a = m[1] + m[2];
  const Vector odd_a = m[1] - m[2];
  const Vector even_b = m[3] + m[4];
  const Vector odd_b = m[3] - m[4];
  y[0] = m[0] + even_a + even_b;
  y[1] = kA * odd_a + kB * odd_b;
  y[2] = kA * kA * even_a + kB * kB * even_b;
  y[3] = m[5] + kA * kA * kA * odd_a + kB * kB * kB * odd_b;
}

// m = A y
SDM_INLINE void transform_output_gradient(const Vector (&y)[kOutputSize], Vector (&m)[kInputSize]) {
  const Vector even_a = y[0] + kA * kA * y[2];
  const Vector odd_a = y[1] + kA * kA * y[3];
  const Vector even_b = y[0] + kB * kB * y[2];
  const Vector odd_b = y[1] + kB * kB * y[3];
  m[0] = y[0];
  m[1] = even_a + kA * odd_a;
  m[2] = even_a - kA * odd_a;
  m[3] = even_b + kB * odd_b;
  m[4] = even_b - kB * odd_b;
  m[5] = y[3];
}

// Applies `transform` along both axes of the tile load(row, column), and calls store(row, column, value).
template <int InSize, int OutSize, void (&transform)(const Vector (&)[InSize], Vector (&)[OutSize]), class Load,
          class Store>
SDM_INLINE void transform_tile(Load load, Store store) {
  Vector transformed_rows[InSize][OutSize];
  Vector in[InSize];
#pragma GCC unroll 6
  for (int row = 0; row < InSize; ++row) {
#pragma GCC unroll 6
    for (int column = 0; column < InSize; ++column) {
      in[column] = load(row, column);
    }
    transform(in, transformed_rows[row]);
  }
#pragma GCC unroll 6
  for (int column = 0; column < OutSize; ++column) {
    Vector out[OutSize];
#pragma GCC unroll 6
    for (int row = 0; row < InSize; ++row) {
      in[row] = transformed_rows[row][column];
    }
    transform(in, out);
#pragma GCC unroll 6
    for (int row = 0; row < OutSize; ++row) {
      store(row, column, out[row]);
    }
  }
}

// A batch of feature maps, divided into tiles in memory order.
template <class T>
class TiledMaps {
 public:
  TiledMaps(T* data, const ConvolutionShape& shape, int64_t channels)
      : data(data),
        height(shape.height),
        width(shape.width),
        channels(channels),
        tiles_per_row(ceil_div(width, kOutputSize)),
        tiles_per_image(ceil_div(height, kOutputSize) * tiles_per_row),
        tile_count(shape.batch_size * tiles_per_image) {}

  // Calls function(pixels), where pixels[row][column] points to a pixel of the Size x Size window that is
  // centered on `tile`, or is `padding` if that pixel is outside the image.
  template <int Size, class Function>
  SDM_INLINE void visit_window(int64_t tile, T* padding, Function function) const {
    constexpr int kMargin = (Size - kOutputSize) / 2;
    const int64_t top = tile % tiles_per_image / tiles_per_row * kOutputSize - kMargin;
    const int64_t left = tile % tiles_per_image % tiles_per_row * kOutputSize - kMargin;
    const int64_t first_pixel = (tile / tiles_per_image * height + top) * width + left;
    T* pixels[Size][Size];
#pragma GCC unroll 6
    for (int row = 0; row < Size; ++row) {
      const bool is_row_inside = uint64_t(top + row) < uint64_t(height);
#pragma GCC unroll 6
      for (int column = 0; column < Size; ++column) {
        const bool is_inside = is_row_inside & (uint64_t(left + column) < uint64_t(width));
        pixels[row][column] = is_inside ? data + (first_pixel + row * width + column) * channels : padding;
      }
    }
    function(pixels);
  }

  T* const data;
  const int64_t height;
  const int64_t width;
  const int64_t channels;
  const int64_t tiles_per_row;
  const int64_t tiles_per_image;
  const int64_t tile_count;
};

// The transformed tiles of one block: a (tiles, channels) matrix for each position.
struct TransformedBlock {
  float* data;
  int64_t tile_stride;
  int64_t position_stride;

  float* get_matrix(int position) const { return data + position * position_stride; }
};

// One cache line of padding avoids cache set conflicts between the positions.
constexpr int64_t get_position_stride(int64_t channels) {
  return kBlockTiles * channels + kCacheLineBytes / sizeof(float);
}

// Transforms the windows of `count` tiles, from first_tile on, into `block`.
template <int Size, void (&transform)(const Vector (&)[Size], Vector (&)[kInputSize])>
__attribute__((noinline, flatten)) void transform_block(const TiledMaps<const float> maps, int64_t first_tile,
                                                        int64_t count, const float* zeros, TransformedBlock block) {
  for (int64_t index = 0; index < count; ++index) {
    maps.visit_window<Size>(first_tile + index, zeros, [&](const auto& pixels) {
      for (int64_t channel = 0; channel < maps.channels; channel += S::kLanes) {
        float* out = block.data + index * block.tile_stride + channel;
        transform_tile<Size, kInputSize, transform>(
            [&](int row, int column) { return S::at(pixels[row][column] + channel); },
            [&](int row, int column, Vector value) {
              S::at(out + (row * kInputSize + column) * block.position_stride) = value;
            });
      }
    });
  }
}

// The inverse of transform_block. Pixels outside the image are written to `discarded`.
__attribute__((noinline, flatten)) inline void write_output_tiles(const TiledMaps<float> maps, int64_t first_tile,
                                                                  int64_t count, float* discarded,
                                                                  TransformedBlock block) {
  for (int64_t index = 0; index < count; ++index) {
    maps.visit_window<kOutputSize>(first_tile + index, discarded, [&](const auto& pixels) {
      for (int64_t channel = 0; channel < maps.channels; channel += S::kLanes) {
        const float* in = block.data + index * block.tile_stride + channel;
        transform_tile<kInputSize, kOutputSize, transform_output>(
            [&](int row, int column) { return S::at(in + (row * kInputSize + column) * block.position_stride); },
            [&](int row, int column, Vector value) { S::at(pixels[row][column] + channel) = value; });
      }
    });
  }
}

// Divides `tile_count` tiles into blocks, and calls function(first_tile, count, worker, scratch) for each. A worker's
// scratch memory has scratch_size floats, and is initially zero.
template <class Function>
void for_each_block(int64_t tile_count, int64_t scratch_size, int thread_count, Function function) {
  const int64_t block_count = ceil_div(tile_count, kBlockTiles);
  const int worker_count = int(min<int64_t>(thread_count, block_count));
  Workspace workspace(worker_count * scratch_size * sizeof(float));
  run_parallel_for(worker_count, worker_count, [&](int64_t, int worker) {
    float* scratch = static_cast<float*>(workspace.data) + worker * scratch_size;
    memset(scratch, 0, scratch_size * sizeof(float));
    for (int64_t block = block_count * worker / worker_count; block < block_count * (worker + 1) / worker_count;
         ++block) {
      function(block * kBlockTiles, min<int64_t>(kBlockTiles, tile_count - block * kBlockTiles), worker, scratch);
    }
  });
}

// Not inlined, so that the microkernel has all registers available. Each row of `tiles` has Stride floats, so that
// the addresses of a row block are constant offsets.
template <int Stride>
__attribute__((noinline, flatten)) void multiply_by_weights(const float* tiles, int64_t count, const float* weights,
                                                            int64_t in_channels, int64_t out_channels, float* out) {
  for (int64_t column = 0; column < out_channels; column += kPanelColumns<float>) {
    const float* panel =
        weights + column / kWinogradPanelWidth * in_channels * kWinogradPanelWidth + column % kWinogradPanelWidth;
    for (int64_t row = 0; row < count; row += kBlockRows) {
      run_microkernel<OutputMode::kOverwrite>(tiles + row * Stride, Stride, 1, panel, kWinogradPanelWidth, in_channels,
                                              out + row * Stride + column, Stride);
    }
  }
}

template <int Stride>
void convolve_with_stride(const ConvolutionParams& params, int thread_count) {
  const TiledMaps<const float> input(params.input, params, params.in_channels);
  const TiledMaps<float> output(params.output, params, params.out_channels);
  const int64_t position_stride = get_position_stride(Stride);
  const int64_t weight_stride = params.in_channels * round_up(params.out_channels, kWinogradPanelWidth);
  const int64_t scratch_size = 2 * Stride + (kWinogradPositions + 1) * position_stride;

  for_each_block(
      input.tile_count, scratch_size, thread_count, [&](int64_t first_tile, int64_t count, int, float* scratch) {
        // Each position's products overwrite the previous position's inputs, which halves the cache footprint.
        const TransformedBlock products{scratch + 2 * Stride, Stride, position_stride};
        const TransformedBlock inputs{products.get_matrix(1), Stride, position_stride};
        transform_block<kInputSize, transform_input>(input, first_tile, count, scratch, inputs);
        for (int position = 0; position < kWinogradPositions; ++position) {
          multiply_by_weights<Stride>(inputs.get_matrix(position), count, params.weights + position * weight_stride,
                                      params.in_channels, params.out_channels, products.get_matrix(position));
        }
        write_output_tiles(output, first_tile, count, scratch + Stride, products);
      });
}

// sums += inputs^T @ gradients, over `count` tiles.
__attribute__((noinline, flatten)) inline void accumulate_outer_products(const float* inputs, const float* gradients,
                                                                         int64_t count, int64_t in_channels,
                                                                         int64_t out_channels, float* sums) {
  constexpr int kRows = 2 * kBlockRows / 3;  // divides in_channels
  for (int64_t row = 0; row < in_channels; row += kRows) {
    for (int64_t column = 0; column < out_channels; column += kPanelColumns<float>) {
      run_microkernel<OutputMode::kAccumulate, kRows>(inputs + row, 1, in_channels, gradients + column, out_channels,
                                                      count, sums + row * out_channels + column, out_channels);
    }
  }
}

}  // namespace winograd

// Neither channel count may exceed 128.
inline void convolve_winograd(const ConvolutionParams& params, int thread_count) {
  const int64_t channels = max(params.in_channels, params.out_channels);
  const auto convolve = channels <= 32   ? winograd::convolve_with_stride<32>
                        : channels <= 64 ? winograd::convolve_with_stride<64>
                                         : winograd::convolve_with_stride<128>;
  convolve(params, thread_count);
}

inline void accumulate_winograd_weight_gradient(const WeightGradientParams& params, int worker_count) {
  using namespace winograd;
  const TiledMaps<const float> input(params.input, params, params.in_channels);
  const TiledMaps<const float> grad_output(params.grad_output, params, params.out_channels);
  const int64_t input_stride = get_position_stride(params.in_channels);
  const int64_t gradient_stride = get_position_stride(params.out_channels);
  const int64_t zero_count = max(params.in_channels, params.out_channels);
  const int64_t scratch_size = zero_count + kWinogradPositions * (input_stride + gradient_stride);
  const int64_t weight_count = params.in_channels * params.out_channels;

  for_each_block(
      input.tile_count, scratch_size, worker_count, [&](int64_t first_tile, int64_t count, int worker, float* scratch) {
        const TransformedBlock inputs{scratch + zero_count, params.in_channels, input_stride};
        const TransformedBlock gradients{inputs.get_matrix(kWinogradPositions), params.out_channels, gradient_stride};
        transform_block<kInputSize, transform_input>(input, first_tile, count, scratch, inputs);
        transform_block<kOutputSize, transform_output_gradient>(grad_output, first_tile, count, scratch, gradients);
        for (int position = 0; position < kWinogradPositions; ++position) {
          accumulate_outer_products(inputs.get_matrix(position), gradients.get_matrix(position), count,
                                    params.in_channels, params.out_channels,
                                    params.partial_sums + (worker * kWinogradPositions + position) * weight_count);
        }
      });
}

}  // namespace
}  // namespace sdm
