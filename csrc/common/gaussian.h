// Box-Muller on ChaCha20 words, and the grid that noised values are rounded to. docs/noise.md has
// the mathematics.
//
// `Lanes` supplies the types Word and Float, and to_float (signed), as_float, as_word and sqrt.
#pragma once

#include <math.h>

#include <type_traits>

#include "halves.h"

namespace pk {

// Sixteen blocks make a group of 256 values: value 16 * w + b comes from word w of block b.
// Every SIMD width can store that order without a transpose.
constexpr int kGroupBlocks = 16;
constexpr int kGroupValues = 256;

// A pair whose uniform starts with kTailBits zeros takes its radius from the next level of the
// stream, which the block counter's top bits name. Positions below 2^63 leave those bits free.
constexpr int kTailBits = 16, kLevels = 32, kLevelShift = 59;

// The grid is the greatest power of two within std / 2^kGridBits.
constexpr int kGridBits = 10;

struct ScalarLanes {
  template <int Bits>
  static PK_INLINE uint32_t rotate_left(uint32_t x) {
    return (x << Bits) | (x >> (32 - Bits));
  }
  static PK_INLINE float to_float(uint32_t x) { return float(int32_t(x)); }
  static PK_INLINE float as_float(uint32_t x) { return bit_cast<float>(x); }
  static PK_INLINE uint32_t as_word(float x) { return bit_cast<uint32_t>(x); }
  static PK_INLINE float sqrt(float x) { return sqrtf(x); }
};

constexpr uint32_t kOne = 0x3f800000, kHalfRootTwo = 0x3f3504f3;
constexpr float kLn2 = 0.69314718f;

// ln(2^exponent m) for m within sqrt(2) of 1, by the atanh series in s = (m - 1) / (m + 1).
template <class Float>
PK_INLINE Float log_series(Float exponent, Float s) {
  const Float q = s * s;
  const Float series = 2.0f + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9))));
  return exponent * kLn2 + s * series;
}

// ln(x) for normal positive x.
template <class Lanes, class Float>
PK_INLINE Float log_positive(Float x) {
  const auto bits = Lanes::as_word(x) + (kOne - kHalfRootTwo);
  const Float m = Lanes::as_float((bits & 0x007fffff) + kHalfRootTwo);
  return log_series(Lanes::to_float((bits >> 23) - 127), (m - 1.0f) / (m + 1.0f));
}

// Two words give two independent N(0, 1) values. The radius takes 40 of their bits, as a uniform u;
// the angle takes 22 for a quarter turn and one for each sign. This is -ln u.
template <class Lanes, class Word>
PK_INLINE auto gaussian_exponent(Word a, Word b) {
  const auto high = Lanes::to_float(a >> 8);  // high + low = 2^24 u
  const auto low = Lanes::to_float(((a & 0xff) << 8) | (b & 0xff)) * 0x1p-16f + 0x1p-17f;
  const Word biased = (Lanes::as_word(high + low) + (kOne - kHalfRootTwo)) >> 23;
  const auto unit = Lanes::as_float((254 - biased) << 23);
  // m - 1 from both parts. From their rounded sum, radii near zero would lie a grid step apart.
  const auto excess = (high * unit - 1.0f) + low * unit;
  return log_series(Lanes::to_float(127 + 24 - biased), excess / (-2.0f - excess));
}

PK_INLINE bool in_tail(uint32_t a) { return a >> (32 - kTailBits) == 0; }

// -ln u for the pair at word w of a block, if it is in the tail. Given u < 2^-16, 2^16 u is uniform
// again, so each level has the precision of the first.
PK_RARE float tail_exponent(const Key& key, uint64_t block, int w) {
  for (int level = 1;; ++level) {
    const uint64_t deeper = block | uint64_t(level) << kLevelShift;
    uint32_t words[16];
    chacha20<ScalarLanes>(key, uint32_t(deeper), uint32_t(deeper >> 32), words);
    if (!in_tail(words[w]) || level == kLevels - 1)
      return level * kTailBits * kLn2 + gaussian_exponent<ScalarLanes>(words[w], words[w + 1]);
  }
}

// The pair's noise is radius * first and radius * second. The rotation by 45 degrees gives those
// the factor sqrt(2) that the radius lacks.
template <class Lanes, class Word, class Float>
PK_INLINE void gaussian_pair(Float exponent, Word b, float std, Float& radius, Float& first,
                             Float& second) {
  radius = Lanes::sqrt(exponent) * std;
  const Float t =
      (Lanes::to_float((b >> 8) & 0x3fffff) - (0x1p21f - 0.5f)) * (1.57079633f / 0x1p22f);
  const Float q = t * t;
  const Float sin =
      t + t * q * (-1.f / 6 + q * (1.f / 120 + q * (-1.f / 5040 + q * (1.f / 362880))));
  const Float cos = 1.f + q * (-1.f / 2 + q * (1.f / 24 + q * (-1.f / 720 + q * (1.f / 40320))));
  first = Lanes::as_float(Lanes::as_word(cos - sin) ^ (b & 0x80000000));
  second = Lanes::as_float(Lanes::as_word(cos + sin) ^ ((b << 1) & 0x80000000));
}

// Adds noise and rounds to the grid. Python keeps std between 2^-100 and 2^100, where all of this
// stays within float32's range.
template <class T>
class Grid {
 public:
  PK_INLINE explicit Grid(double std)
      : whole_(T(bit_cast<double>(bit_cast<uint64_t>(std) >> 52 << 52) / (1 << kGridBits) *
                 (std::is_same_v<T, float> ? 0x1p23 : 0x1p52))) {}

  PK_INLINE T noised(T value, float radius, float direction) const {
    const T sum = add_product(value, radius, direction);
    const T shift = fabs(sum) < whole_ ? copysign(whole_, sum) : 0;
    return (sum + shift) - shift;  // never -0, which would tell the halves of a cell apart
  }

 private:
  // The product is exact, so that each rounding is a public function of value + noise. Noise that
  // was rounded by itself would lie on a lattice, and the value would shift it against the grid.
  static PK_INLINE T add_product(T value, float a, float b) {
#if defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__CUDA_ARCH__)
    if constexpr (std::is_same_v<T, float>) return fmaf(a, b, value);
#endif
    return T(value + double(a) * b);
  }

  T whole_;  // from here to twice this, neighbouring values of T are one step apart
};

}  // namespace pk
