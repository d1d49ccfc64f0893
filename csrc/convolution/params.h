// Parameters of the Winograd convolution kernels. Feature maps are channels-last.
#pragma once
#include <cstdint>

namespace sdm {

constexpr int kWinogradPositions = 36;   // entries of a transformed tile
constexpr int kWinogradPanelWidth = 32;  // output channels per panel of transformed weights

// A 3 x 3 convolution with stride 1 and one pixel of zero padding. Both channel counts are multiples of 16.
struct ConvolutionShape {
  int64_t batch_size;
  int64_t height;
  int64_t width;
  int64_t in_channels;
  int64_t out_channels;
};

struct ConvolutionParams : ConvolutionShape {
  const float* input;    // (batch_size, height, width, in_channels)
  const float* weights;  // (kWinogradPositions, panels, in_channels, kWinogradPanelWidth) transformed, zero-padded
  float* output;         // (batch_size, height, width, out_channels)
};

// out_channels is a multiple of kWinogradPanelWidth.
struct WeightGradientParams : ConvolutionShape {
  const float* input;        // (batch_size, height, width, in_channels)
  const float* grad_output;  // (batch_size, height, width, out_channels)
  float* partial_sums;  // (worker_count, kWinogradPositions, in_channels, out_channels) each worker adds to its own
};

}  // namespace sdm
