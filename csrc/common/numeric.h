// exp, log, division and L2 norms. On the CPU, exp and log are branch-free and inlined, so that loops over them
// vectorize.
#pragma once
#include <cfloat>

#include "common/thread_group.h"

namespace sdm {
namespace {

// Constants of a floating-point type.
template <class T>
struct FloatTraits;

template <>
struct FloatTraits<float> {
  using Bits = uint32_t;
  static constexpr int kMantissaBits = 23;
  static constexpr int kExponentBias = 127;
  static constexpr float kInfinity = HUGE_VALF;
  static constexpr float kMax = FLT_MAX;
  // A lower bound for masses and divisors, well above the denormal range, and approximately its logarithm.
  static constexpr float kTiny = 1e-34f;
  static constexpr float kMinLog = -80.f;
  // Number of series terms with which exp and log reach the type's precision.
  static constexpr int kExpTerms = 7;
  static constexpr int kLogTerms = 5;
  // ln 2 = kLn2High + kLn2Low (Cody-Waite reduction). The product of kLn2High and an exponent is exact.
  static constexpr float kLn2High = 0.693359375f;
  static constexpr float kLn2Low = -2.12194440e-4f;
};

template <>
struct FloatTraits<double> {
  using Bits = uint64_t;
  static constexpr int kMantissaBits = 52;
  static constexpr int kExponentBias = 1023;
  static constexpr double kInfinity = HUGE_VAL;
  static constexpr double kMax = DBL_MAX;
  static constexpr double kTiny = 1e-299;
  static constexpr double kMinLog = -690.;
  static constexpr int kExpTerms = 13;
  static constexpr int kLogTerms = 11;
  static constexpr double kLn2High = 0.693145751953125;
  static constexpr double kLn2Low = 1.4286068203094173e-6;
};

template <class To, class From>
SDM_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Returns the sum of r^(k - K) / k! for k from K to Last, by Horner's rule. `coefficient` is 1 / K!.
template <int K, int Last, class T>
SDM_INLINE T evaluate_exp_series(T r, T coefficient) {
  if constexpr (K == Last) {
    return coefficient;
  } else {
    return coefficient + r * evaluate_exp_series<K + 1, Last>(r, coefficient / (K + 1));
  }
}

// Returns the sum of s_squared^(k - K) / (2k - 1) for k from K to Last. For K = 1, it approximates atanh(s) / s.
template <int K, int Last, class T>
SDM_INLINE T evaluate_atanh_series(T s_squared) {
  if constexpr (K == Last) {
    return 1 / T(2 * K - 1);
  } else {
    return 1 / T(2 * K - 1) + s_squared * evaluate_atanh_series<K + 1, Last>(s_squared);
  }
}

// Returns exp(x) = 2^k exp(r), where k = round(x / ln 2) and r = x - k ln 2.
//
// x must be below the overflow threshold. For x < kMinLog the CPU version returns 0, which keeps denormals out of the
// kernel matrix.
template <class T>
SDM_INLINE T fast_exp(T x) {
#ifdef __CUDA_ARCH__
  return exp(x);
#else
  using R = FloatTraits<T>;
  using Bits = typename R::Bits;
  constexpr T kInverseLn2 = T(1.4426950408889634);
  // Numbers of this magnitude have no fraction bits, so adding it rounds to an integer and leaves k + kExponentBias in
  // the low bits.
  constexpr T kRoundingBias = T(3) * T(Bits(1) << (R::kMantissaBits - 1)) + R::kExponentBias;

  const T rounded = x * kInverseLn2 + kRoundingBias;
  const T k = rounded - kRoundingBias;
  const T r = x - k * R::kLn2High - k * R::kLn2Low;
  const T two_to_k = bit_cast<T>(Bits(bit_cast<Bits>(rounded) << R::kMantissaBits));
  const T value = evaluate_exp_series<0, R::kExpTerms>(r, T(1)) * two_to_k;
  return x < R::kMinLog ? T(0) : value;
#endif
}

// Returns log(x) = k ln 2 + 2 atanh(s), where x = 2^k f with sqrt(1/2) <= f < sqrt(2), and s = (f - 1) / (f + 1).
//
// x must be a positive normal number, or zero, which gives -infinity.
template <class T>
SDM_INLINE T fast_log(T x) {
#ifdef __CUDA_ARCH__
  return sizeof(T) == 4 ? T(__logf(float(x))) : T(log(x));
#else
  using R = FloatTraits<T>;
  using Bits = typename R::Bits;
  constexpr Bits kMantissaMask = (Bits(1) << R::kMantissaBits) - 1;
  // An integer OR-ed into the mantissa of this number is added to its value, which converts the integer to T.
  constexpr T kConversionBias = T(Bits(1) << R::kMantissaBits);
  const Bits sqrt_half = bit_cast<Bits>(T(0.7071067811865476));
  const Bits one = bit_cast<Bits>(T(1));

  // The offset makes the exponent field increment at sqrt(2) instead of at 2.
  const Bits bits = bit_cast<Bits>(x) + (one - sqrt_half);
  const Bits biased_k = bits >> R::kMantissaBits;
  const T k = bit_cast<T>(Bits(biased_k | bit_cast<Bits>(kConversionBias))) - (kConversionBias + R::kExponentBias);
  const T f = bit_cast<T>(Bits((bits & kMantissaMask) + sqrt_half));
  const T s = (f - 1) / (f + 1);
  const T value = k * R::kLn2High + (k * R::kLn2Low + 2 * s * evaluate_atanh_series<1, R::kLogTerms>(s * s));
  return x == 0 ? -R::kInfinity : value;
#endif
}

// Returns p / q for a normal q below 2^126. The CUDA float32 version is branch-free and accurate to 2 ULP.
template <class T>
SDM_INLINE T fast_divide(T p, T q) {
#ifdef __CUDA_ARCH__
  return sizeof(T) == 4 ? T(__fdividef(float(p), float(q))) : p / q;
#else
  return p / q;
#endif
}

// Returns 1 / |row| for a row of d entries: 0 for a zero row, and NaN if an entry is not finite.
template <class ThreadGroup, class T>
SDM_INLINE T compute_inverse_norm(const ThreadGroup& group, const T* row, int64_t d) {
  // Fast path for a single thread: the unscaled sum. Lanes of a warp would diverge on this branch.
  if constexpr (ThreadGroup::size == 1) {
    // Within these bounds no square has overflowed, and no significant one has underflowed.
    constexpr T kMinSafeSum = T(1e-24);
    constexpr T kMaxSafeSum = T(1e24);
    const T unscaled_sum = group.sum_squares(row, d);
    if (unscaled_sum > kMinSafeSum && unscaled_sum < kMaxSafeSum) {
      return 1 / std::sqrt(unscaled_sum);
    }
  }

  // Scaling by the largest absolute value keeps the squares in range.
  T max_abs = 0;
  SDM_SIMD(reduction(max : max_abs))
  for (int64_t k = group.rank; k < d; k += group.size) {
    max_abs = max(max_abs, abs(row[k]));
  }
  const T scale = 1 / max(group.max(max_abs), T(FloatTraits<T>::kTiny));

  T scaled_sum = 0;
  SDM_SIMD(reduction(+ : scaled_sum))
  for (int64_t k = group.rank; k < d; k += group.size) {
    const T scaled = row[k] * scale;
    scaled_sum += scaled * scaled;
  }
  scaled_sum = group.sum(scaled_sum);
  return scaled_sum == 0 ? T(0) : scale / T(sqrt(scaled_sum));
}

}  // namespace
}  // namespace sdm
