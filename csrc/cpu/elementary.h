// exp and log on vectors.
#pragma once

#include "simd.h"

namespace pk {

// e^x for x <= 0. Results under e^-60 become 0, so that their products never turn subnormal,
// which is slow. NaN stays NaN.
PK_INLINE Vec<float> exp_nonpositive(Vec<float> x) {
  constexpr float kRound = 0x1.8p23f;
  const Vec<float> shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Vec<float> r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  Vec<float> series = splat(1.f / 5040);
  for (float c : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + c;
  const Vec<float> power = SimdLanes::as_float((SimdLanes::as_word(shifted) + 127) << 23);
  return x < -60.f ? Vec<float>{} : series * power;
}

PK_INLINE Vec<double> exp_nonpositive(Vec<double> x) {
  constexpr double kRound = 0x1.8p52;
  const Vec<double> shifted = x * 1.4426950408889634 + kRound, n = shifted - kRound;
  const Vec<double> r = (x - n * 0.693145751953125) - n * 1.4286068203094173e-6;
  Vec<double> series = splat(1.0);
  PK_UNROLL for (int k = 13; k > 0; --k) series = series * (r * (1.0 / k)) + 1.0;
  const auto power = bit_cast<Vec<double>>((bit_cast<Vec<uint64_t>>(shifted) + 1023) << 52);
  return x < -600.0 ? Vec<double>{} : series * power;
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
