// The ChaCha20 block function (RFC 8439), for one block or one block per SIMD lane.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PK_INLINE __host__ __device__ __forceinline__
#define PK_RARE inline __host__ __device__ __noinline__
#else
#define PK_INLINE inline __attribute__((always_inline))
#define PK_RARE inline __attribute__((noinline))
#endif

namespace pk {

// One draw from a stream. State words 12-13 count blocks and words 14-15 hold the nonce.
struct Key {
  uint32_t words[8];
  uint32_t nonce[2];
};

// An earlier step's draw, which correlated noise makes again and adds with this weight.
struct Band {
  Key key;
  double weight;
};

// `Lanes` supplies the type Word and rotate_left<bits>(Word).
template <class Lanes, class Word>
PK_INLINE void quarter_round(Word& a, Word& b, Word& c, Word& d) {
  a += b, d = Lanes::template rotate_left<16>(d ^ a);
  c += d, b = Lanes::template rotate_left<12>(b ^ c);
  a += b, d = Lanes::template rotate_left<8>(d ^ a);
  c += d, b = Lanes::template rotate_left<7>(b ^ c);
}

template <class Lanes, class Word>
PK_INLINE void chacha20(const Key& key, Word block_low, uint32_t block_high, Word (&out)[16]) {
  const uint32_t* k = key.words;
  const uint32_t start[16] = {0x61707865, 0x3320646e, 0x79622d32,   0x6b206574,  k[0], k[1],
                              k[2],       k[3],       k[4],         k[5],        k[6], k[7],
                              0,          block_high, key.nonce[0], key.nonce[1]};
  Word x[16];
  for (int i = 0; i < 16; ++i) x[i] = Word{} + start[i];
  x[12] = block_low;
  for (int round = 0; round < 10; ++round) {
    quarter_round<Lanes>(x[0], x[4], x[8], x[12]);
    quarter_round<Lanes>(x[1], x[5], x[9], x[13]);
    quarter_round<Lanes>(x[2], x[6], x[10], x[14]);
    quarter_round<Lanes>(x[3], x[7], x[11], x[15]);
    quarter_round<Lanes>(x[0], x[5], x[10], x[15]);
    quarter_round<Lanes>(x[1], x[6], x[11], x[12]);
    quarter_round<Lanes>(x[2], x[7], x[8], x[13]);
    quarter_round<Lanes>(x[3], x[4], x[9], x[14]);
  }
  for (int i = 0; i < 16; ++i) out[i] = x[i] + start[i];
  out[12] += block_low;
}

}  // namespace pk
