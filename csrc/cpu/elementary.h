// exp and log on vectors.
#pragma once

#include "simd.h"

namespace pk {

// Probabilities under this become 0, so that a product of two is never subnormal, which is slow.
template <class T>
constexpr T kNegligible = std::is_same_v<T, double> ? 0x1p-510 : 0x1p-62;

PK_INLINE constexpr double inverse_factorial(int k) {
  double result = 1;
  PK_UNROLL for (int i = 2; i <= k; ++i) result /= i;
  return result;
}

// x = e^x for x <= 0. Negligible results become 0, and NaN stays NaN. One vector's steps wait on
// each other, so several advance together.
template <class V, int N>
PK_INLINE void exp_nonpositive(V (&x)[N]) {
  using T = Element<V>;
  constexpr bool kWide = std::is_same_v<T, double>;
  using Bits = Vec<std::conditional_t<kWide, uint64_t, uint32_t>>;
  constexpr T kRound = kWide ? 0x1.8p52 : 0x1.8p23;
  // ln 2 in two parts, the first short enough that its multiples are exact.
  constexpr T kLn2High = 0.693145751953125, kLn2Low = 1.4286068203094173e-6;
  constexpr int kDegree = kWide ? 13 : 6;
  V shifted[N], r[N], series[N];
  PK_UNROLL for (int i = 0; i < N; ++i) shifted[i] = x[i] * T(1.4426950408889634) + kRound;
  PK_UNROLL for (int i = 0; i < N; ++i) r[i] = x[i] - (shifted[i] - kRound) * kLn2High;
  PK_UNROLL for (int i = 0; i < N; ++i) r[i] -= (shifted[i] - kRound) * kLn2Low;
  PK_UNROLL for (int i = 0; i < N; ++i) series[i] = splat(T(inverse_factorial(kDegree)));
  PK_UNROLL for (int k = kDegree - 1; k >= 0; --k) {
    PK_UNROLL for (int i = 0; i < N; ++i) series[i] = series[i] * r[i] + T(inverse_factorial(k));
  }
  PK_UNROLL for (int i = 0; i < N; ++i) {
    const Bits power = (bit_cast<Bits>(shifted[i]) + (kWide ? 1023 : 127)) << (kWide ? 52 : 23);
    x[i] = x[i] < T(kWide ? -353 : -42.9) ? V{} : series[i] * bit_cast<V>(power);
  }
}

// ln(x), with x raised to the smallest normal number first.
PK_INLINE Vec<float> log_clamped(Vec<float> x) {
  const Vec<float> least = splat(std::numeric_limits<float>::min());
  return log_positive<SimdLanes>(x < least ? least : x);
}

PK_INLINE Vec<double> log_clamped(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) {
    x[i] = std::log(std::max<double>(x[i], std::numeric_limits<double>::min()));
  }
  return x;
}

}  // namespace pk
