// The int8 dot product of each instruction set. A 32-bit lane holds four consecutive int8 entries, or an accumulator.
#pragma once
#ifdef __aarch64__
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#include "common/simd.h"
#include "common/thread_group.h"

namespace sdm {
namespace {

using Floats = Simd<float>;
using Ints = Simd<int32_t>;
using FloatVector = Floats::Vector;
using IntVector = Ints::Vector;
constexpr int kLanes = Floats::kLanes;

#if SDM_VECTOR_BYTES == 64
#define SDM_X86_OP(name, ...) _mm512_##name(__VA_ARGS__)
using Register = __m512i;
#elif SDM_VECTOR_BYTES == 32
#define SDM_X86_OP(name, ...) _mm256_##name(__VA_ARGS__)
using Register = __m256i;
#endif

// accumulate_products returns `sums` plus the products of activations and weights, in a representation that
// negate_sums preserves and widen_sums converts to int32. On x86, activations are unsigned, with a zero point. Those
// versions are inline assembly, because with intrinsics GCC copies and spills the accumulators in the innermost loop.
#if defined(__aarch64__)
constexpr int kZeroPoint = 0;
SDM_INLINE IntVector accumulate_products(IntVector sums, IntVector activations, IntVector weights) {
  return IntVector(vdotq_s32(int32x4_t(sums), int8x16_t(activations), int8x16_t(weights)));
}
#elif defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr int kZeroPoint = 128;
SDM_INLINE IntVector accumulate_products(IntVector sums, IntVector activations, IntVector weights) {
#ifdef __AVX512VNNI__
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(activations), "v"(weights));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(activations), "x"(weights));
#endif
  return sums;
}
#else
// Without VNNI, a lane holds two int16 sums. They may wrap around, as long as their final values fit.
#define SDM_INT16_SUMS
constexpr int kZeroPoint = 128;
SDM_INLINE IntVector accumulate_products(IntVector sums, IntVector activations, IntVector weights) {
  IntVector products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(activations), "v"(weights));
  return sums;
}
#endif

#ifdef SDM_INT16_SUMS
SDM_INLINE IntVector negate_sums(IntVector sums) {
  return IntVector(SDM_X86_OP(sub_epi16, Register{}, Register(sums)));
}
SDM_INLINE IntVector widen_sums(IntVector sums) {
  return IntVector(SDM_X86_OP(madd_epi16, Register(sums), SDM_X86_OP(set1_epi16, 1)));
}
#else
SDM_INLINE IntVector negate_sums(IntVector sums) { return -sums; }
SDM_INLINE IntVector widen_sums(IntVector sums) { return sums; }
#endif

// Rounds four vectors of values from -127 to 127 to the nearest integers, and returns them as consecutive bytes.
SDM_INLINE IntVector round_to_int8(FloatVector p, FloatVector q, FloatVector r, FloatVector s) {
#ifdef __aarch64__
  const auto narrow = [](FloatVector low, FloatVector high) {
    return vmovn_s16(vcombine_s16(vmovn_s32(vcvtnq_s32_f32(low)), vmovn_s32(vcvtnq_s32_f32(high))));
  };
  return IntVector(vcombine_s8(narrow(p, q), narrow(r, s)));
#else
  const auto narrow = [](FloatVector low, FloatVector high) {
    return SDM_X86_OP(packs_epi32, SDM_X86_OP(cvtps_epi32, low), SDM_X86_OP(cvtps_epi32, high));
  };
  // The pack instructions work within 128-bit lanes, so their result needs a permutation.
  const Register bytes = SDM_X86_OP(packs_epi16, narrow(p, q), narrow(r, s));
#if SDM_VECTOR_BYTES == 64
  const IntVector order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return IntVector(_mm512_permutexvar_epi32(Register(order), bytes));
#else
  return IntVector(_mm256_permutevar8x32_epi32(bytes, Register(IntVector{0, 4, 1, 5, 2, 6, 3, 7})));
#endif
#endif
}

}  // namespace
}  // namespace sdm
