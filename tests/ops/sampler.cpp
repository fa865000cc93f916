// csrc/common/gaussian.h on chosen words, for test_sampler.py.
#include "../../csrc/common/chacha20.h"

namespace pk {

// The block counter's low word picks a row of `chosen`, and its high word a level in that row.
const uint32_t (*chosen)[32][2];

template <class Lanes>
void chosen_block(const Key&, uint32_t low, uint32_t high, uint32_t (&out)[16]) {
  for (int w = 0; w < 16; ++w) out[w] = chosen[low][high >> 27][w % 2];
}

}  // namespace pk

#define chacha20 chosen_block
#include "../../csrc/common/gaussian.h"

using namespace pk;

// out[i] = the radius and the two directions from words[i], with no deeper level.
extern "C" void pairs(int count, const uint32_t (*words)[2], float std, float (*out)[3]) {
  for (int i = 0; i < count; ++i) {
    const float exponent = gaussian_exponent<ScalarLanes>(words[i][0], words[i][1]);
    gaussian_pair<ScalarLanes>(exponent, words[i][1], std, out[i][0], out[i][1], out[i][2]);
  }
}

// The same for pairs in the tail, from their words at every level.
extern "C" void tails(int count, const uint32_t (*words)[32][2], float std, float (*out)[3]) {
  chosen = words;
  for (int i = 0; i < count; ++i) {
    const float exponent = tail_exponent(Key{}, i, 0);
    gaussian_pair<ScalarLanes>(exponent, words[i][0][1], std, out[i][0], out[i][1], out[i][2]);
  }
}

extern "C" float noised(float value, float radius, float direction, double std) {
  return Grid<float>(std).noised(value, radius, direction);
}
