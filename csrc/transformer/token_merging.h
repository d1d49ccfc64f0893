// Token merging (Bolya et al., "Token Merging: Your ViT but Faster", ICLR 2023), with a greedy choice of the tokens.
//
// Removing a token costs its cosine distance to the nearest remaining token, times its weight: the geometric mean of
// its size and the attention that the class token pays to it. A small subject is both distinct and attended to, so it
// keeps its tokens. Each removed token is then averaged into its nearest remaining one. The class token takes no part.
#pragma once
#include "common/gemm.h"
#include "common/numeric.h"
#include "common/workspace.h"
#include "transformer/params.h"

namespace sdm {
namespace {

// Merges one image at a time. Its indices count the patch tokens, which follow the class token.
class TokenMerger {
 public:
  TokenMerger(const MergeParams& params, Arena& arena)
      : params(params),
        patch_count(params.token_count - 1),
        gemm(1, arena),
        distances{arena.allocate<float>(patch_count * patch_count), patch_count, patch_count},
        inverse_norms(arena.allocate<float>(patch_count)),
        weights(arena.allocate<float>(patch_count)),
        nearest(arena.allocate<int64_t>(patch_count)),
        kept(arena.allocate<int64_t>(patch_count)) {}

  void run(int64_t image) {
    const float* tokens = params.tokens + image * params.token_count * params.width;
    const float* sizes = params.sizes + image * params.token_count;
    compute_distances({tokens + params.width, patch_count, params.width});
    compute_weights(image, sizes + 1);
    select_kept_tokens();

    float* out = params.merged_tokens + image * params.merged_count * params.width;
    float* out_sizes = params.merged_sizes + image * params.merged_count;
    memcpy(out, tokens, params.width * sizeof(float));
    out_sizes[0] = sizes[0];
    for (int64_t index = 0; index < kept_count; ++index) {
      out_sizes[1 + index] =
          average_cluster(kept[index], tokens + params.width, sizes + 1, out + (1 + index) * params.width);
    }
  }

 private:
  void compute_distances(Matrix<const float> patches) const {
    gemm({distances, patches, patches.transpose(), 1, OutputMode::kOverwrite, OutputRegion::kLowerTriangle});
    mirror_lower_triangle(distances);
    for (int64_t i = 0; i < patch_count; ++i) {
      inverse_norms[i] = 1 / std::sqrt(distances(i, i) + FloatTraits<float>::kTiny);
    }
    for (int64_t i = 0; i < patch_count; ++i) {
      float* row = &distances(i, 0);
      for (int64_t j = 0; j < patch_count; ++j) {
        row[j] = max(1 - row[j] * inverse_norms[i] * inverse_norms[j], 0.f);
      }
    }
  }

  void compute_weights(int64_t image, const float* sizes) const {
    for (int64_t i = 0; i < patch_count; ++i) {
      float attention = 0;
      for (int64_t head = 0; head < params.width / kGroupSize; ++head) {
        attention += params.class_attention[(head * params.image_count + image) * params.token_count + 1 + i];
      }
      weights[i] = std::sqrt(attention * sizes[i]);
    }
  }

  // Returns the remaining token, other than `token`, that is nearest to it. One must exist.
  int64_t find_nearest(int64_t token) const {
    int64_t best = kept[0] == token ? kept[1] : kept[0];
    float best_distance = distances(token, best);
    for (int64_t index = 0; index < kept_count; ++index) {
      if (distances(token, kept[index]) < best_distance && kept[index] != token) {
        best = kept[index];
        best_distance = distances(token, best);
      }
    }
    return best;
  }

  // Fills `kept` in ascending order, and points `nearest` to each token's destination.
  void select_kept_tokens() {
    kept_count = patch_count;
    for (int64_t i = 0; i < patch_count; ++i) {
      kept[i] = i;
    }
    for (int64_t i = 0; i < patch_count; ++i) {
      nearest[i] = find_nearest(i);
    }
    const auto get_cost = [&](int64_t token) { return weights[token] * distances(token, nearest[token]); };
    while (kept_count > params.merged_count - 1) {
      int64_t cheapest = 0;
      for (int64_t index = 1; index < kept_count; ++index) {
        cheapest = get_cost(kept[index]) < get_cost(kept[cheapest]) ? index : cheapest;
      }
      const int64_t removed = kept[cheapest];
      weights[nearest[removed]] += weights[removed];
      memmove(kept + cheapest, kept + cheapest + 1, (--kept_count - cheapest) * sizeof(int64_t));
      for (int64_t i = 0; i < patch_count; ++i) {
        nearest[i] = nearest[i] == removed ? find_nearest(i) : nearest[i];
      }
    }
    for (int64_t index = 0; index < kept_count; ++index) {
      nearest[kept[index]] = kept[index];
    }
  }

  // Writes the size-weighted mean of the tokens whose destination is `destination`, and returns their total size.
  float average_cluster(int64_t destination, const float* patches, const float* sizes, float* __restrict__ out) const {
    const int64_t width = params.width;
    float total_size = 0;
    for (int64_t i = 0; i < patch_count; ++i) {
      total_size += nearest[i] == destination ? sizes[i] : 0;
    }
    memset(out, 0, width * sizeof(float));
    for (int64_t i = 0; i < patch_count; ++i) {
      if (nearest[i] == destination) {
        const float fraction = sizes[i] / total_size;
        for (int64_t k = 0; k < width; ++k) {
          out[k] += fraction * patches[i * width + k];
        }
      }
    }
    return total_size;
  }

  const MergeParams& params;
  const int64_t patch_count;
  const Gemm<float> gemm;
  const Matrix<float> distances;  // (patch_count, patch_count)
  float* const inverse_norms;     // (patch_count)
  float* const weights;           // (patch_count)
  int64_t* const nearest;         // (patch_count)
  int64_t* const kept;            // (kept_count) the remaining tokens
  int64_t kept_count = 0;
};

void merge_tokens(const MergeParams& params, int thread_count) {
  Arena size_probe{nullptr};
  TokenMerger(params, size_probe);
  Workspace workspace(size_probe.used_bytes * min<int64_t>(thread_count, params.image_count));
  run_parallel_for(params.image_count, thread_count, [&](int64_t image, int worker) {
    Arena arena{static_cast<char*>(workspace.data) + worker * size_probe.used_bytes};
    TokenMerger(params, arena).run(image);
  });
}

}  // namespace
}  // namespace sdm
