// Box-Muller on ChaCha20 words, without branches or library calls.
//
// `Lanes` supplies the types Word and Float, and to_float (signed), as_float, as_word and sqrt.
#pragma once

#include "chacha20.h"

namespace pk {

// Sixteen blocks make a group of 256 values: value 16 * w + b comes from word w of block b.
// Every SIMD width can store that order without a transpose.
constexpr int kGroupBlocks = 16;
constexpr int kGroupValues = 256;

// A float32 sample would leave the low bits of a float64 value unmasked, so float64 noise adds two
// more samples, each this much smaller than the last. The block counter's top bits tell them apart.
constexpr int kFloat64Layers = 3;
constexpr double kLayerScale = 0x1p-22;
constexpr int kLayerShift = 62;

// ln(x) for normal positive x: x = 2^e m with m within sqrt(2) of 1, then the atanh series.
template <class Lanes, class Float>
PK_INLINE Float log_positive(Float x) {
  constexpr uint32_t kOne = 0x3f800000, kHalfRootTwo = 0x3f3504f3;
  const auto bits = Lanes::as_word(x) + (kOne - kHalfRootTwo);
  const Float exponent = Lanes::to_float((bits >> 23) - 127);
  const Float m = Lanes::as_float((bits & 0x007fffff) + kHalfRootTwo);
  const Float s = (m - 1.0f) / (m + 1.0f), q = s * s;
  const Float series = 2.0f + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9))));
  return exponent * 0.69314718f + s * series;
}

// Two words give two independent N(0, 1) values. The radius takes 40 of their bits, which carries
// the tails to 7.5 standard deviations; the angle takes 22 for a quarter turn and one for each
// sign. This half is -ln u.
template <class Lanes, class Word>
PK_INLINE auto gaussian_exponent(Word a, Word b) {
  const auto fine = Lanes::to_float(((a & 0xff) << 8) | (b & 0xff)) + 0.5f;
  return 0.0f - log_positive<Lanes>(Lanes::to_float(a >> 8) * 0x1p-24f + fine * 0x1p-40f);
}

template <class Lanes, class Word, class Float>
PK_INLINE void gaussian_pair(Float exponent, Word b, Float& first, Float& second) {
  const Float radius = Lanes::sqrt(exponent);  // the rotation by 45 degrees brings the sqrt(2)
  const Float t =
      (Lanes::to_float((b >> 8) & 0x3fffff) - (0x1p21f - 0.5f)) * (1.5707963f / 0x1p22f);
  const Float q = t * t;
  const Float sin =
      t + t * q * (-1.f / 6 + q * (1.f / 120 + q * (-1.f / 5040 + q * (1.f / 362880))));
  const Float cos = 1.f + q * (-1.f / 2 + q * (1.f / 24 + q * (-1.f / 720 + q * (1.f / 40320))));
  first = Lanes::as_float(Lanes::as_word(radius * (cos - sin)) ^ (b & 0x80000000));
  second = Lanes::as_float(Lanes::as_word(radius * (cos + sin)) ^ ((b << 1) & 0x80000000));
}

}  // namespace pk
