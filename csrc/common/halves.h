// The two 16-bit float types, with conversions that round to nearest even.
#pragma once

#include <string.h>

#include "chacha20.h"

namespace pk {

template <class To, class From>
PK_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

struct BFloat16 {
  uint16_t bits;
  BFloat16() = default;
  PK_INLINE explicit BFloat16(float x) {
    const auto word = bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
  }
  PK_INLINE operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

// Integer arithmetic and selects only, so that conversion loops vectorise on every target.
struct Float16 {
  uint16_t bits;
  Float16() = default;
  PK_INLINE explicit Float16(float x) {
    const uint32_t word = bit_cast<uint32_t>(x), size = word & 0x7fffffff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    // Adding 1/2 leaves a subnormal's rounded significand in the low bits.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - (126u << 23);
    const uint32_t special = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    const uint32_t finite = size < (113u << 23) ? subnormal : normal;
    bits = ((word >> 16) & 0x8000) | (size >= (143u << 23) ? special : finite);
  }
  PK_INLINE operator float() const {
    const int32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(size * 0x1p-24f), small = -uint32_t(size < 0x400);
    return bit_cast<float>(uint32_t(bits & 0x8000) << 16 | (subnormal & small) | (normal & ~small));
  }
};

}  // namespace pk
