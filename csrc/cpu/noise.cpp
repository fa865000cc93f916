// The key stream and Gaussian noise.
#include "noise.h"

#include "kernels.h"
#include "parallel.h"

namespace pk {
namespace {

using Word = SimdLanes::Word;
constexpr int W = kLanes<float>;

// `first` is a multiple of W, so the lanes share the counter's high word.
PK_INLINE void blocks(const Key& key, uint64_t first, Word (&words)[16]) {
  Word counter;
  for (int lane = 0; lane < W; ++lane) counter[lane] = uint32_t(first) + lane;
  chacha20<SimdLanes>(key, counter, uint32_t(first >> 32), words);
}

// Value i's noise is radii[i] * directions[i].
void gaussian_group(const Key& key, uint64_t first_block, float std, float* radii,
                    float* directions) {
  for (int lane = 0; lane < kGroupBlocks; lane += W) {
    Word words[16];
    blocks(key, first_block + lane, words);
    // Short loops, since the processor can overlap only what fits its scheduling window.
    Vec<float> exponents[8];
    Word least = words[0];
    for (int w = 0; w < 16; w += 2) {
      exponents[w / 2] = gaussian_exponent<SimdLanes>(words[w], words[w + 1]);
      least = words[w] < least ? words[w] : least;
    }
    if (__builtin_expect(sum(least >> (32 - kTailBits) == 0), 0)) {
      for (int pair = 0; pair < 8 * W; ++pair) {
        const int w = pair / W * 2, i = pair % W;
        if (in_tail(words[w][i]))
          exponents[w / 2][i] = tail_exponent(key, first_block + lane + i, w);
      }
    }
    for (int w = 0; w < 16; w += 2) {
      Vec<float> radius, first, second;
      gaussian_pair<SimdLanes>(exponents[w / 2], words[w + 1], std, radius, first, second);
      const int at = w * kGroupBlocks + lane;
      store(radii + at, radius), store(radii + at + kGroupBlocks, radius);
      store(directions + at, first), store(directions + at + kGroupBlocks, second);
    }
  }
}

}  // namespace

template <class T>
void add_noise_at(T* values, int64_t count, int64_t position, double std, double scale,
                  const Key& key, const std::vector<Band>& earlier) {
  if (std == 0) {
    for (int64_t i = 0; i < count; ++i) values[i] *= T(scale);
    return;
  }
  const Grid<T> grid(std);
  alignas(64) float radii[kGroupValues], directions[kGroupValues];
  for (int64_t done = 0; done < count;) {
    const uint64_t group = (position + done) / kGroupValues;
    const int64_t skip = (position + done) % kGroupValues;
    const int64_t n = std::min(kGroupValues - skip, count - done);
    T* to = values + done;
    for (int64_t i = 0; i < n; i += 64 / sizeof(T)) __builtin_prefetch(to + i, 1);
    if (!earlier.empty()) {
      alignas(64) float past[kGroupValues] = {};  // apart, so that a large value rounds it once
      for (const Band& band : earlier) {
        gaussian_group(band.key, group * kGroupBlocks, std * band.weight, radii, directions);
        for (int i = 0; i < kGroupValues; ++i) past[i] += radii[i] * directions[i];
      }
      for (int64_t i = 0; i < n; ++i) to[i] += past[skip + i];
    }
    gaussian_group(key, group * kGroupBlocks, std, radii, directions);
    for (int64_t i = 0; i < n; ++i)
      to[i] = grid.noised(to[i], radii[skip + i], directions[skip + i]) * T(scale);
    done += n;
  }
}

template void add_noise_at(float*, int64_t, int64_t, double, double, const Key&,
                           const std::vector<Band>&);
template void add_noise_at(double*, int64_t, int64_t, double, double, const Key&,
                           const std::vector<Band>&);

void add_noise(const Tensors& tensors, double std, double scale, const Key& key, int64_t start,
               const std::vector<Band>& earlier, int threads) {
  const Matrices flat = as_matrices(tensors, 0);
  const Pieces pieces(flat);
  parallel_for(pieces.size, 8.0 * pieces.width * (1 + earlier.size()), threads, [&](int64_t index) {
    const auto piece = pieces[index];
    const Matrix& m = flat[piece.matrix];
    const auto add = [&](auto zero) {
      using T = decltype(zero);
      T buffer[Pieces::kMost];
      T* values = const_cast<T*>(m.read(0, piece.col, piece.count, buffer));
      add_noise_at(values, piece.count, start + piece.position, std, scale, key, earlier);
      m.write(0, piece.col, piece.count, values);
    };
    m.holds<double>() ? add(double{}) : add(float{});
  });
}

void dropout_mask(const Key& key, double p, const Tensor& out, int threads) {
  const Matrix mask(out, 0);
  const int64_t count = mask.cols.size;
  const uint32_t least = uint32_t(std::min(p * 0x1p32, 0x1p32 - 1));
  with_compute_type({out}, [&](auto zero) {
    using T = decltype(zero);
    const T kept = T(1 / (1 - p));
    parallel_for(ceil_div(count, kGroupValues), 4.0 * count, threads, [&](int64_t group) {
      alignas(64) uint32_t draws[kGroupValues];
      for (int lane = 0; lane < kGroupBlocks; lane += W) {
        Word words[16];
        blocks(key, group * kGroupBlocks + lane, words);
        for (int w = 0; w < 16; ++w) store(draws + w * kGroupBlocks + lane, words[w]);
      }
      const int64_t first = group * kGroupValues,
                    n = std::min<int64_t>(kGroupValues, count - first);
      T buffer[kGroupValues];
      T* values = mask.holds<T>() ? mask.at<T>(0, first) : buffer;
      for (int64_t i = 0; i < n; ++i) values[i] = draws[i] >= least ? kept : 0;
      mask.write(0, first, n, values);
    });
  });
}

void keystream(const Key& key, uint64_t first_block, const Tensor& out, int threads) {
  const int64_t count = out.shape[0] / 8, skip = first_block % W;
  parallel_for(ceil_div(skip + count, W), 64.0 * count, threads, [&](int64_t task) {
    Word words[16];
    blocks(key, first_block - skip + task * W, words);
    for (int lane = 0; lane < W; ++lane) {
      const int64_t block = task * W + lane - skip;
      if (block < 0 || block >= count) continue;
      for (int w = 0; w < 16; ++w) out.as<uint32_t>()[16 * block + w] = words[w][lane];
    }
  });
}

}  // namespace pk
